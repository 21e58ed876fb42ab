"""The routes under `/v1`, with `/tokenize` and `/detokenize`."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

from jaxllm.inputs.chat.template import ChatTemplate
from serve.errors import ApiError
from serve.http.bodies import EventStream, json_response
from serve.openai import chat, completions, tokenizing
from serve.openai.parsed_request import ParsedRequest, find_adapter
from serve.openai.response import ResponseBuilder
from serve.service import Service

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


def error_body(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": error.message,
            "type": _ERROR_TYPES.get(error.status, kind),
            "param": error.field,
            "code": error.code,
        }
    }


def add_routes(app: FastAPI, service: Service, template: ChatTemplate | None) -> None:
    settings = service.settings

    async def generate(
        request: Request, parse_request: Callable[[bytes], ParsedRequest]
    ) -> Response:
        request_context = request.state.request_context
        service.check_room(request_context)
        parsed = await asyncio.to_thread(parse_request, request.state.body)
        builder = ResponseBuilder(parsed, await parsed.submit(service, request_context))
        if parsed.options.stream:
            return EventStream(builder.events(), request_context, error_body)
        return Response(await builder.body(), media_type="application/json")

    @app.post("/v1/completions")
    async def completion(request: Request) -> Response:
        return await generate(request, partial(completions.parse_request, service))

    @app.post("/v1/chat/completions")
    async def chat_completion(request: Request) -> Response:
        return await generate(request, partial(chat.parse_request, service, template))

    @app.post("/tokenize")
    def tokenize(request: Request) -> Response:
        return json_response(tokenizing.tokenize(service, template, request.state.body))

    @app.post("/detokenize")
    def detokenize(request: Request) -> Response:
        return json_response(tokenizing.detokenize(service, request.state.body))

    @app.get("/v1/models")
    async def models() -> Response:
        cards = [_model_card(service, name) for name in (*settings.names, *settings.adapters)]
        return json_response({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(_model_card(service, name))


def _model_card(service: Service, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "jaxllm",
        "parent": service.settings.names[0] if find_adapter(service, name) else None,
        "max_model_len": service.model.max_model_len,
    }
