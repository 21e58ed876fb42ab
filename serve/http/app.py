"""The FastAPI application: each protocol's routes, and those for operations."""

from typing import Any, NoReturn

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from serve import pooling, rendering, trainer
from serve.anthropic import routes as anthropic_routes
from serve.anthropic import writer as anthropic_writer
from serve.errors import ApiError
from serve.http.middleware import RequestMiddleware, has_key
from serve.openai import routes as openai_routes
from serve.openai.messages import chat_template
from serve.responses import routes as responses_routes
from serve.service import Service
from serve.triton import routes as triton_routes
from serve.triton.http_bodies import JSON_LENGTH


def make_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(RequestMiddleware, service=service, error_body=_error_body)
    if origins := service.settings.allowed_origins:
        # This wraps our middleware: a preflight has no key, and a page must be able to read errors.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Retry-After", JSON_LENGTH],
        )
    app.add_exception_handler(HTTPException, _no_such_route)
    template = chat_template(service)
    for routes in openai_routes, responses_routes, anthropic_routes, rendering, pooling:
        routes.add_routes(app, service, template)
    triton_routes.add_routes(app, service)
    if service.settings.trainer_key:
        trainer.add_routes(app, service)

    @app.get("/health")
    async def health() -> Response:
        if service.is_ready:
            return Response()
        failure, is_draining = service.engine.failure, service.is_draining
        reason = "the server is shutting down" if is_draining else "the engine is not advancing"
        raise ApiError(503, failure.message if failure else reason)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        await service.engine.refresh()
        # Like `/v1/models`, it tells the adapters' names only to a client.
        text = service.metrics.exposition(names_adapters=has_key(service, request.headers))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return app


def _error_body(path: str, error: ApiError) -> object:
    if path.startswith(anthropic_routes.PREFIX):
        return anthropic_writer.error_body(error)
    return (triton_routes if path.startswith("/v2") else openai_routes).error_body(error)


async def _no_such_route(request: Request, error: Any) -> NoReturn:
    raise ApiError(error.status_code, f"there is no {request.method} {request.scope['path']:.200}")
