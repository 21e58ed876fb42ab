"""The routes under `/v2`."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

from serve.errors import ApiError
from serve.http.bodies import EventStream, event, json_response
from serve.service import Service
from serve.triton import http_bodies as bodies
from serve.triton.handler import ActiveRequests, RequestHandler
from serve.triton.models import REPOSITORY, SERVER_METADATA, Model, find_model
from serve.triton.request import InferRequest, Tensors


def error_body(error: ApiError) -> dict[str, Any]:
    return {"error": error.message}


def add_routes(app: FastAPI, service: Service) -> None:
    active: ActiveRequests = {}

    def model_route(method: str, tail: str) -> Callable[[Callable[..., Any]], None]:
        def add(endpoint: Callable[..., Any]) -> None:
            for path in "/v2/models/{model}", "/v2/models/{model}/versions/{version}":
                app.add_api_route(path + tail, endpoint, methods=[method])

        return add

    async def start(request: Request, inference: InferRequest, can_stream: bool) -> RequestHandler:
        # A `stop` comes on another connection than its request, so the address has to do.
        address = request.client and request.client.host
        sender = address, request.headers.get("x-forwarded-for")
        handler = RequestHandler(
            service, request.state.request_context, active, sender, inference.id
        )
        await handler.start(inference, can_stream)
        return handler

    async def read_generate(request: Request) -> InferRequest:
        arguments = _model(request), request.state.body, service.model.hidden_size
        return await asyncio.to_thread(bodies.read_generate, *arguments, service.field_limits)

    @app.get("/v2")
    async def server_metadata() -> Response:
        return json_response(SERVER_METADATA)

    @app.get("/v2/health/live")
    async def server_live() -> Response:
        return _answer(service.engine.is_healthy)

    @app.get("/v2/health/ready")
    async def server_ready() -> Response:
        return _answer(service.is_ready)

    @app.post("/v2/repository/index")
    async def repository_index() -> Response:
        return json_response(REPOSITORY)

    @model_route("GET", "/ready")
    async def model_ready(request: Request) -> Response:
        _model(request)
        return _answer(service.is_ready)

    @model_route("GET", "")
    async def model_metadata(request: Request) -> Response:
        return json_response(_model(request).metadata())

    @model_route("GET", "/config")
    async def model_config(request: Request) -> Response:
        return json_response(_model(request).config())

    @model_route("POST", "/infer")
    async def infer(request: Request) -> Response:
        arguments = _model(request), request.state.body, request.headers.get(bodies.JSON_LENGTH)
        inference, binary = await asyncio.to_thread(
            bodies.read_infer, *arguments, service.field_limits
        )
        handler = await start(request, inference, can_stream=False)
        body, json_length = await handler.response(partial(bodies.write_infer, inference, binary))
        if json_length is None:
            return Response(body, media_type="application/json")
        headers = {bodies.JSON_LENGTH: str(json_length)}
        return Response(body, headers=headers, media_type="application/octet-stream")

    @model_route("POST", "/generate")
    async def generate(request: Request) -> Response:
        inference = await read_generate(request)
        handler = await start(request, inference, can_stream=False)
        return await handler.response(lambda t: json_response(bodies.write_generate(inference, t)))

    @model_route("POST", "/generate_stream")
    async def generate_stream(request: Request) -> Response:
        inference = await read_generate(request)
        handler = await start(request, inference, can_stream=True)
        return EventStream(_events(inference, handler), request.state.request_context, error_body)


def _model(request: Request) -> Model:
    return find_model(request.path_params["model"], request.path_params.get("version", ""))


def _answer(is_so: bool) -> Response:
    return Response(status_code=200 if is_so else 400)


async def _events(inference: InferRequest, handler: RequestHandler) -> AsyncGenerator[bytes]:
    def write(results: list[Tensors]) -> bytes:
        return b"".join(event(bodies.write_generate(inference, result)) for result in results)

    async for results, _ in handler.responses():
        has_logits = any(name.endswith("logits") for result in results for name in result)
        yield await asyncio.to_thread(write, results) if has_logits else write(results)
