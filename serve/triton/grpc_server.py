"""`GRPCInferenceService`. The methods that are not here answer UNIMPLEMENTED."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict
from tritonclient.grpc import service_pb2 as messages

from jaxllm.errors import ConfigError
from serve.errors import ApiError, as_api_error
from serve.limits import MIN_READ_RATE, REQUEST_BYTES
from serve.service import RequestContext, Service
from serve.settings import Settings
from serve.triton.grpc_messages import check_sizes, parse_message, read_request, write_response
from serve.triton.handler import ActiveRequests, RequestHandler
from serve.triton.models import MODELS, REPOSITORY, SERVER_METADATA, VERSION, find_model
from serve.triton.request import WANTS_EMPTY_FINAL

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_SERVICE = messages.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_KEYLESS = ("ServerLive", "ServerReady")
_QUICK_BYTES = 2**12  # a larger message is parsed off the event loop


class GrpcServer:
    def __init__(self, address: str, settings: Settings) -> None:
        options = {
            "grpc.max_receive_message_length": settings.max_body_bytes,
            "grpc.so_reuseport": 0,  # or a second server would silently share the port
            "grpc.server_handshake_timeout_ms": int(min(settings.client_timeout, 2**20) * 1000),
        }
        self._server = grpc.aio.server(options=list(options.items()))
        try:
            self.port: int = self._server.add_insecure_port(address)
        except RuntimeError as error:
            raise ConfigError(f"--grpc-port: cannot listen on {address}") from error

    async def start(self, service: Service) -> None:
        # On the wire, every method is a stream in each direction. Served as one, a call's key, time
        # and size can be checked before gRPC would have waited for its message and parsed it.
        servicer = _Servicer(service)
        handlers = {
            method.name: grpc.stream_stream_rpc_method_handler(partial(servicer.serve, method))
            for method in _SERVICE.methods
            if hasattr(servicer, method.name)
        }
        handler = grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)
        self._server.add_generic_rpc_handlers([handler])
        await self._server.start()

    async def stop(self, grace_seconds: float) -> None:
        await self._server.stop(grace_seconds)


class _Call:
    """Reads and writes the messages of one call."""

    def __init__(self, service: Service, method: Any, context: Any) -> None:
        self.service, self.context = service, context
        self.key_index = 0
        if method.name not in _KEYLESS:
            self.key_index = service.authorize(self.header("authorization"))
        self._kind = getattr(messages, method.input_type.name)

    def header(self, name: str) -> str | None:
        return next((v for key, v in self.context.invocation_metadata() if key == name), None)

    async def read_one(self) -> Any:
        seconds = self.service.settings.client_timeout
        try:
            async with asyncio.timeout(seconds):
                data = await self.context.read()
        except TimeoutError:
            message = f"the message has not arrived within {seconds:g} s (--client-timeout)"
            raise ApiError(408, message) from None
        if data is grpc.aio.EOF:
            raise ApiError(400, "the call has no message")
        return await self.parse(data)

    async def parse(self, data: bytes) -> Any:
        def parse() -> Any:
            request = parse_message(self._kind, data)
            check_sizes(request, self.service.field_limits)
            return request

        return parse() if len(data) < _QUICK_BYTES else await asyncio.to_thread(parse)

    async def write(self, message: Any) -> None:
        data = message.SerializeToString()
        seconds = self.service.settings.client_timeout + len(data) / MIN_READ_RATE
        try:
            async with asyncio.timeout(seconds):
                await self.context.write(data)
        except (TimeoutError, grpc.aio.BaseError, asyncio.InvalidStateError):
            raise ApiError(408, "the client has stopped reading") from None

    @asynccontextmanager
    async def request_context(self, route: str) -> AsyncIterator[RequestContext]:
        with self.service.request_context() as request_context:
            request_context.route, request_context.key_index = route, self.key_index
            try:
                yield request_context
            except Exception as cause:
                error = as_api_error(cause)
                request_context.status = error.status
                raise error from None
            request_context.status = 200

    async def start(
        self, context: RequestContext, active: ActiveRequests, request: Any, can_stream: bool
    ) -> RequestHandler:
        service = self.service
        service.hold(context, REQUEST_BYTES + request.ByteSize())
        # This is registered before any `await`, so a `stop` that follows at once finds it.
        handler = RequestHandler(service, context, active, self.context.peer(), request.id)
        inference = await asyncio.to_thread(read_request, request, service.field_limits)
        await handler.start(inference, can_stream)
        return handler


class _Servicer:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._active: ActiveRequests = {}  # a stream has its own

    async def serve(self, method: Any, _: object, context: Any) -> None:
        try:
            await getattr(self, method.name)(_Call(self._service, method, context))
        except Exception as cause:
            error = as_api_error(cause)
            await context.abort(_CODES.get(error.status, grpc.StatusCode.INTERNAL), error.message)

    async def ServerLive(self, call: _Call) -> None:
        await call.write(messages.ServerLiveResponse(live=self._service.engine.is_healthy))

    async def ServerReady(self, call: _Call) -> None:
        await call.write(messages.ServerReadyResponse(ready=self._service.is_ready))

    async def ModelReady(self, call: _Call) -> None:
        request = await call.read_one()
        exists = request.name in MODELS and request.version in ("", VERSION)
        await call.write(messages.ModelReadyResponse(ready=exists and self._service.is_ready))

    async def ServerMetadata(self, call: _Call) -> None:
        await call.write(messages.ServerMetadataResponse(**SERVER_METADATA))

    async def RepositoryIndex(self, call: _Call) -> None:
        await call.write(messages.RepositoryIndexResponse(models=REPOSITORY))

    async def ModelMetadata(self, call: _Call) -> None:
        request = await call.read_one()
        model = find_model(request.name, request.version)
        await call.write(messages.ModelMetadataResponse(**model.metadata()))

    async def ModelConfig(self, call: _Call) -> None:
        request = await call.read_one()
        config = find_model(request.name, request.version).config()
        await call.write(ParseDict({"config": config}, messages.ModelConfigResponse()))

    async def ModelInfer(self, call: _Call) -> None:
        async with call.request_context("grpc_infer") as request_context:
            request = await call.read_one()
            handler = await call.start(request_context, self._active, request, can_stream=False)
            await call.write(await handler.response(partial(write_response, request)))

    async def ModelStreamInfer(self, call: _Call) -> None:
        await _Stream(call).serve()


class _Stream:
    """Serves one `ModelStreamInfer` call. Its requests run concurrently, and fail one by one."""

    def __init__(self, call: _Call) -> None:
        self._call = call
        self._active: ActiveRequests = {}
        self._parsing, self._writing = asyncio.Lock(), asyncio.Lock()
        self._ends_on_error = call.header("triton_grpc_error") == "true"

    async def serve(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                while (data := await self._call.context.read()) is not grpc.aio.EOF:
                    tasks.create_task(self._answer(data))
                    await asyncio.sleep(0)
                    # Neither unparsed messages nor unread errors may pile up.
                    async with self._parsing, self._writing:
                        pass
        except* ApiError as errors:
            raise errors.exceptions[0] from None

    async def _answer(self, data: bytes) -> None:
        request = messages.ModelInferRequest()  # one that is refused unparsed has no id
        try:
            async with self._call.request_context("grpc_stream") as request_context:
                async with self._parsing:
                    request = await self._call.parse(data)
                del data
                await self._respond(request, request_context)
        except Exception as cause:
            if (error := as_api_error(cause)).status == 408 or self._ends_on_error:
                raise error from None
            await self._write(write_response(request, {}, is_final=True), error.message)

    async def _respond(self, request: Any, request_context: RequestContext) -> None:
        handler = await self._call.start(request_context, self._active, request, can_stream=True)
        asked = request.parameters
        ends_empty = WANTS_EMPTY_FINAL in asked and asked[WANTS_EMPTY_FINAL].bool_param
        async with aclosing(handler.responses()) as responses:
            async for results, is_last in responses:
                results += [{}] if is_last and ends_empty and results != [{}] else []
                for count, result in enumerate(results, 1):
                    is_final = is_last and count == len(results)
                    await self._write(write_response(request, result, is_final))

    async def _write(self, response: Any, error: str = "") -> None:
        message = messages.ModelStreamInferResponse(infer_response=response, error_message=error)
        async with self._writing:
            await self._call.write(message)
