"""Every HTTP request passes here: its origin, key, body and errors, and any hang-up."""

import asyncio
import re
import zlib
from collections.abc import Callable
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serve.errors import ApiError, as_api_error
from serve.http.bodies import json_response
from serve.http.origins import check_origin
from serve.limits import REQUEST_BYTES
from serve.service import HUNG_UP, RequestContext, Service

_KEYLESS = re.compile(r"/health|/metrics|/v2/health/(live|ready)")
TRAINER_PREFIX = "/trainer/"
UPLOAD_ROUTE = f"{TRAINER_PREFIX}update_weights"  # reads its own body, which may take gigabytes
_BUFFER_BYTES = 2**16
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class RequestMiddleware:
    """Routes find the `request_context` and the whole `body` in their request's state."""

    def __init__(
        self, app: ASGIApp, service: Service, error_body: Callable[[str, ApiError], object]
    ) -> None:
        self._app, self._service, self._error_body = app, service, error_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = HUNG_UP

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            is_last = "body" in message and not message.get("more_body")
            if is_last and len(message["body"]) > _BUFFER_BYTES:
                # A further send waits until this is read, and so the request stays open.
                await send({**message, "more_body": True})
                message = {**message, "body": b""}
            if is_last and request_context.status == HUNG_UP:
                request_context.status = status
            await send(message)

        with self._service.request_context() as request_context:
            try:
                await self._serve(scope, receive, send_noting_status, request_context)
            except Exception as cause:
                error = as_api_error(cause)
                response = json_response(self._error_body(scope["path"], error), error.status)
                response.headers.update(_HEADERS.get(error.status, {}))
                await response(scope, receive, send_noting_status)
            finally:
                request_context.route = getattr(scope.get("route"), "name", request_context.route)

    async def _serve(
        self, scope: Scope, receive: Receive, send: Send, request_context: RequestContext
    ) -> None:
        headers, body = Headers(scope=scope), b""
        check_origin(scope, self._service.settings.allowed_origins, self._service.settings.host)
        if self._service.settings.trainer_key and scope["path"].startswith(TRAINER_PREFIX):
            self._service.authorize_trainer(headers.get("authorization"))
            request_context.is_trainers = True
            if scope["path"] == UPLOAD_ROUTE:
                await self._app(scope, receive, send)
                return
        elif scope["method"] != "GET" or not _KEYLESS.fullmatch(scope["path"]):
            request_context.key_index = self._service.authorize(_authorization(headers))
        if scope["method"] == "POST":
            if (read := await self._read(headers, receive, request_context)) is None:
                return
            body = read
        scope.setdefault("state", {}).update(request_context=request_context, body=body)
        work = asyncio.ensure_future(self._app(scope, receive, send))
        watch = asyncio.create_task(_hang_up(receive))
        try:
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
        finally:
            watch.cancel()
            work.cancel()
        with suppress(asyncio.CancelledError):
            await work

    async def _read(
        self, headers: Headers, receive: Receive, request_context: RequestContext
    ) -> bytes | None:
        """Returns the body, or `None` if the client has hung up."""
        settings, body, has_more = self._service.settings, bytearray(), True
        self._check_size(int(headers.get("content-length", 0)))
        self._service.hold(request_context, REQUEST_BYTES)
        deadline = asyncio.get_running_loop().time() + settings.client_timeout
        while has_more:
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                limit = f"{settings.client_timeout:g} s (--client-timeout)"
                raise ApiError(408, f"the body has not arrived within {limit}") from None
            if message["type"] == "http.disconnect":
                return None
            self._check_size(len(body) + len(message["body"]))
            self._service.hold(request_context, len(message["body"]))
            body += message["body"]
            has_more = message["more_body"]
        if (encoding := headers.get("content-encoding", "identity").lower()) == "identity":
            return bytes(body)
        inflated = await asyncio.to_thread(_inflate, encoding, body, settings.max_body_bytes + 1)
        self._check_size(len(inflated))
        self._service.hold(request_context, len(inflated))
        return inflated

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > (most := self._service.settings.max_body_bytes):
            raise ApiError(413, f"the body is larger than the limit of {most} bytes")


def has_key(service: Service, headers: Headers) -> bool:
    """Whether a request to an open route would also be let into the others."""
    try:
        service.authorize(_authorization(headers))
    except ApiError:
        return False
    return True


def _authorization(headers: Headers) -> str:
    """Anthropic's clients send their key in a header of its own."""
    return headers.get("authorization") or f"Bearer {headers.get('x-api-key', '')}"


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _inflate(encoding: str, body: bytearray, max_bytes: int) -> bytes:
    if encoding not in ("gzip", "deflate"):
        raise ApiError(415, f"Content-Encoding must be gzip or deflate, not {encoding:.50}")
    try:
        return zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(body, max_bytes)  # either header
    except zlib.error as error:
        raise ApiError(400, f"the body is not valid {encoding}: {error}") from error
