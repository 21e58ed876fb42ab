"""The routes under `/v1/responses`."""

import asyncio
from functools import partial

from fastapi import FastAPI, Request, Response

from jaxllm.errors import RequestError
from jaxllm.inputs.chat.template import ChatTemplate
from serve.http.bodies import dumps, json_response
from serve.responses.request import translate
from serve.responses.store import ResponseStore, Stored
from serve.responses.writer import ResponseWriter
from serve.service import Service
from serve.translation.answer import Answer, respond
from serve.translation.request import Json


def add_routes(app: FastAPI, service: Service, template: ChatTemplate | None) -> None:
    store = ResponseStore(num_keys=len(service.settings.api_keys) or 1)

    @app.post("/v1/responses")
    async def response(request: Request) -> Response:
        request_context = request.state.request_context
        service.check_room(request_context)
        find = partial(store.get, request_context.key_index, field="previous_response_id")
        chat, echoed, history, num_bytes = await asyncio.to_thread(
            translate, service, template, request.state.body, find
        )
        service.hold(request_context, num_bytes)

        def keep(body: Json) -> bool:
            return history is not None and store.put(
                request_context.key_index, body["id"], Stored(history, dumps(body))
            )

        answer = await Answer.start(service, request_context, chat)
        return await respond(answer, ResponseWriter(answer, echoed, keep), request_context)

    @app.get("/v1/responses/{response_id}")
    async def stored_response(request: Request, response_id: str) -> Response:
        if request.query_params.get("stream", "false") != "false":
            raise RequestError.about("stream:", "a stored response cannot be streamed again")
        request_context = request.state.request_context
        body = store.get(request_context.key_index, response_id).response
        service.hold(request_context, len(body))
        return Response(body, media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(request: Request, response_id: str) -> Response:
        store.delete(request.state.request_context.key_index, response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})
