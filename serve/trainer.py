"""The routes by which a trainer in another process controls the engine.

The middleware has checked the trainer's key. Weights come as tensors in the body, never as a path.
"""

import asyncio
from collections.abc import Callable
from typing import IO, Any

from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from jaxllm.checks import Checks
from jaxllm.config import MODES
from jaxllm.errors import RequestError
from jaxllm.inputs.openai_request import Fields
from serve.errors import ApiError
from serve.http.bodies import json_response, parse_unchecked
from serve.http.middleware import TRAINER_PREFIX, UPLOAD_ROUTE
from serve.service import HUNG_UP, Service

# The methods of `LLM` that take JSON, and their arguments.
_METHODS = {
    "pause": ("mode", "clear_cache"),
    "resume": (),
    "sleep": ("level", "mode"),
    "wake_up": ("tags",),
    "reset_prefix_cache": ("reset_running_requests",),
    "abort": ("request_id",),
    "abort_all": (),
}
# Twice float32, which leaves room for a vision tower or a tied `lm_head`, and some for the header.
_BYTES_PER_WEIGHT, _HEADER_BYTES = 8, 2**20
_check = Checks(RequestError)


def add_routes(app: FastAPI, service: Service) -> None:
    engine, uploads = service.engine, _Uploads(service)

    def state() -> Response:
        names = "weight_version", "is_paused", "is_sleeping"
        return json_response({name: getattr(engine.status, name) for name in names})

    def route_of(method: str) -> Callable[[Request], Any]:
        async def control(request: Request) -> Response:
            _refuse_query(request)
            arguments = await asyncio.to_thread(_arguments, method, request.state.body)
            await engine.control(method, **arguments)
            return state()

        return control

    for method in _METHODS:
        app.post(TRAINER_PREFIX + method, name=f"trainer_{method}")(route_of(method))

    @app.get(f"{TRAINER_PREFIX}state")
    async def trainer_state() -> Response:
        await engine.refresh()
        return state()

    @app.post(UPLOAD_ROUTE)
    async def trainer_update_weights(request: Request) -> Response:
        _refuse_query(request, but_for="mode")
        mode = _check.choice("mode", request.query_params.get("mode", "wait"), MODES)
        await uploads.update(request, mode)
        return state()


def _refuse_query(request: Request, but_for: str = "") -> None:
    for name in request.query_params:
        if name != but_for:
            raise RequestError(f"the query has {name!r:.100}, which this route does not read there")


def _arguments(method: str, body: bytes) -> dict[str, Any]:
    with Fields("", parse_unchecked(body or b"{}")) as fields:
        given = {name: fields.take(name) for name in _METHODS[method]}
    if method == "abort":
        ids = (
            given["request_id"] if isinstance(given["request_id"], list) else [given["request_id"]]
        )
        if not all(isinstance(each, str) and each for each in ids):
            _check.refuse("request_id", "a string that is not empty, or a list of them", ids)
    return {name: value for name, value in given.items() if value is not None}


class _Uploads:
    """Takes one body at a time into the file that the engine's process reads."""

    def __init__(self, service: Service) -> None:
        assert service.engine.upload is not None
        self._service, self._file = service, service.engine.upload
        self._most_bytes = _BYTES_PER_WEIGHT * service.model.num_weights + _HEADER_BYTES
        self._is_busy = False

    async def update(self, request: Request, mode: str) -> None:
        if self._is_busy:
            raise ApiError(409, "another update of the weights is under way")
        if "content-encoding" in request.headers:
            raise ApiError(415, "the weights must be sent with no Content-Encoding")
        self._check_size(int(request.headers.get("content-length", 0)))
        self._is_busy = True
        try:
            await self._receive(request)
            await self._service.engine.control("update_weights", mode=mode)
        finally:
            self._file.seek(0)
            self._file.truncate()
            self._is_busy = False

    async def _receive(self, request: Request) -> None:
        chunks, size, seconds = request.stream(), 0, self._service.settings.client_timeout
        try:
            while chunk := await asyncio.wait_for(anext(chunks), seconds):
                self._check_size(size := size + len(chunk))
                await asyncio.to_thread(_write, self._file, chunk)
        except TimeoutError:
            raise ApiError(
                408, f"the body has stalled for {seconds:g} s (--client-timeout)"
            ) from None
        except ClientDisconnect:
            raise ApiError(HUNG_UP, "the client has gone") from None
        except OSError as error:
            raise ApiError(507, f"$TMPDIR cannot hold the body: {error.strerror}") from None

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > self._most_bytes:
            raise ApiError(
                413, f"the body is larger than {self._most_bytes} bytes, the limit for this model"
            )


def _write(file: IO[bytes], data: bytes) -> None:
    while data:
        data = data[file.write(data) :]
