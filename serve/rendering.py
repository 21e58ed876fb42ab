"""Serves the `/render` routes, from which a router learns a request's tokens before placing it."""

from typing import NoReturn

from fastapi import FastAPI, Request, Response

from jaxllm.checks import Checks
from jaxllm.errors import RequestError, renamed
from jaxllm.inputs.chat.template import ChatTemplate
from jaxllm.sampling_params import prompt_limit
from serve.http.bodies import json_response
from serve.openai import chat, completions
from serve.openai.parsed_request import ParsedRequest
from serve.responses.request import translate
from serve.service import Service

_check = Checks(RequestError)


def add_routes(app: FastAPI, service: Service, template: ChatTemplate | None) -> None:
    @app.post("/v1/completions/render")
    def render_completion(request: Request) -> Response:
        parsed = completions.parse_request(service, request.state.body)
        return json_response(_prompts(service, parsed))

    @app.post("/v1/chat/completions/render")
    def render_chat_completion(request: Request) -> Response:
        parsed = chat.parse_request(service, template, request.state.body)
        return json_response(_prompts(service, parsed)[0])

    @app.post("/v1/responses/render")
    def render_response(request: Request) -> Response:
        builder = translate(service, template, request.state.body, _refuse_stored).chat
        with builder.own_names():
            parsed, _ = chat.read_request(service, builder.template, builder.build())
            return json_response(_prompts(service, parsed)[0])


def _prompts(service: Service, parsed: ParsedRequest) -> list[dict[str, list[int]]]:
    """Returns the tokens that the engine would get for each prompt."""
    if any(prompt.get("images") for prompt in parsed.prompts):
        raise RequestError.about("messages:", "the tokens of an image are counted only in usage")
    model = service.model
    start = -(prompt_limit(parsed.params, model.max_model_len) or 0)
    kept = [prompt["prompt_token_ids"][start:] for prompt in parsed.prompts]
    with renamed(parsed.names):
        service.check_fits("prompt", max(map(len, kept)))
    return [{"token_ids": _check.token_ids("prompt", ids, model.vocab_size)} for ids in kept]


def _refuse_stored(response_id: str) -> NoReturn:
    raise RequestError.about("previous_response_id:", "a stored conversation is not rendered")
