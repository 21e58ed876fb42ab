"""The routes under `/v1/messages`."""

import asyncio

from fastapi import FastAPI, Request, Response

from jaxllm.inputs.chat.template import ChatTemplate
from jaxllm.inputs.openai_request import Fields
from serve.anthropic.request import translate
from serve.anthropic.writer import MessageWriter
from serve.http.bodies import json_response
from serve.openai import tokenizing
from serve.openai.parsed_request import find_adapter
from serve.service import Service
from serve.translation.answer import Answer, respond
from serve.translation.request import ChatBuilder

PREFIX = "/v1/messages"


def add_routes(app: FastAPI, service: Service, template: ChatTemplate | None) -> None:
    @app.post(PREFIX)
    async def message(request: Request) -> Response:
        request_context = request.state.request_context
        service.check_room(request_context)
        chat, shows_thinking = await asyncio.to_thread(
            translate, service, template, request.state.body
        )
        answer = await Answer.start(service, request_context, chat)
        writer = MessageWriter(answer, shows_thinking=shows_thinking)
        return await respond(answer, writer, request_context)

    @app.post(f"{PREFIX}/count_tokens")
    async def count_tokens(request: Request) -> Response:
        chat, _ = await asyncio.to_thread(translate, service, template, request.state.body)
        if not chat.has_images:
            return json_response({"input_tokens": await asyncio.to_thread(_count, service, chat)})
        # Only the engine knows how many tokens an image takes.
        answer = await Answer.start(service, request.state.request_context, chat, max_tokens=0)
        async for _change in answer.changes():
            pass
        return json_response({"input_tokens": answer.usage.prompt})


def _count(service: Service, chat: ChatBuilder) -> int:
    with chat.own_names():
        body = Fields("", chat.build())  # the sampling fields are left in it
        find_adapter(service, body.text("model", service.settings.names[0]))
        return len(tokenizing.render(service, chat.template, body).token_ids)
