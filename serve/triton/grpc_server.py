"""`GRPCInferenceService`. The methods that are not here answer UNIMPLEMENTED."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

import grpc
from google.protobuf.json_format import ParseDict
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc import service_pb2_grpc as stubs

from jaxllm.types.errors import ConfigError
from serve.errors import ApiError, as_api_error
from serve.limits import REQUEST_BYTES
from serve.service import Service, Visit
from serve.settings import Settings
from serve.triton.exchange import Exchange, Peers
from serve.triton.grpc_messages import read_request, write_response
from serve.triton.inference import WANTS_EMPTY_FINAL
from serve.triton.models import MODELS, REPOSITORY, SERVER_METADATA, VERSION, find_model

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_MAX_DETAILS = 1000  # characters; they travel in a header


class GrpcServer:
    def __init__(self, address: str, settings: Settings) -> None:
        options = {
            "grpc.max_receive_message_length": settings.max_body_bytes,
            "grpc.so_reuseport": 0,  # or a second server would silently share the port
        }
        self._server = grpc.aio.server(options=list(options.items()))
        try:
            self.port: int = self._server.add_insecure_port(address)
        except RuntimeError as error:
            raise ConfigError(f"--grpc-port: cannot listen on {address}") from error

    async def start(self, service: Service) -> None:
        stubs.add_GRPCInferenceServiceServicer_to_server(_Servicer(service), self._server)
        await self._server.start()

    async def stop(self, grace_seconds: float) -> None:
        await self._server.stop(grace_seconds)


class _Servicer(stubs.GRPCInferenceServiceServicer):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._peers: Peers = {}  # a stream has its own

    async def ServerLive(self, request: Any, context: Any) -> Any:
        return messages.ServerLiveResponse(live=self._service.engine.is_healthy)

    async def ServerReady(self, request: Any, context: Any) -> Any:
        return messages.ServerReadyResponse(ready=self._service.is_ready)

    async def ModelReady(self, request: Any, context: Any) -> Any:
        async with self._guarded(context):
            exists = request.name in MODELS and request.version in ("", VERSION)
            return messages.ModelReadyResponse(ready=exists and self._service.is_ready)

    async def ServerMetadata(self, request: Any, context: Any) -> Any:
        async with self._guarded(context):
            return messages.ServerMetadataResponse(**SERVER_METADATA)

    async def RepositoryIndex(self, request: Any, context: Any) -> Any:
        async with self._guarded(context):
            return messages.RepositoryIndexResponse(models=REPOSITORY)

    async def ModelMetadata(self, request: Any, context: Any) -> Any:
        async with self._guarded(context):
            model = find_model(request.name, request.version)
            return messages.ModelMetadataResponse(**model.metadata())

    async def ModelConfig(self, request: Any, context: Any) -> Any:
        async with self._guarded(context):
            config = find_model(request.name, request.version).config()
            return ParseDict({"config": config}, messages.ModelConfigResponse())

    async def ModelInfer(self, request: Any, context: Any) -> Any:
        async with self._guarded(context), _visit(self._service, "grpc_infer") as visit:
            exchange = await _start(self._service, visit, self._peers, request, can_stream=False)
            return await exchange.whole(partial(write_response, request))

    async def ModelStreamInfer(self, requests: Any, context: Any) -> None:
        async with self._guarded(context):
            await _Stream(self._service, context).serve(requests)

    @asynccontextmanager
    async def _guarded(self, context: Any) -> AsyncIterator[None]:
        try:
            self._service.authorize(_header(context, "authorization"))
            yield
        except Exception as cause:
            error = as_api_error(cause)
            code = _CODES.get(error.status, grpc.StatusCode.INTERNAL)
            await context.abort(code, error.message[:_MAX_DETAILS])


class _Stream:
    """Its requests run side by side. An error ends only the request that it belongs to."""

    def __init__(self, service: Service, context: Any) -> None:
        self._service, self._context = service, context
        self._peers: Peers = {}
        self._writing = asyncio.Lock()
        self._ends_on_error = _header(context, "triton_grpc_error") == "true"

    async def serve(self, requests: Any) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                async for request in requests:
                    tasks.create_task(self._answer(request))
                    async with self._writing:  # one who does not read must not pile up errors
                        await asyncio.sleep(0)
        except* ApiError as errors:
            raise errors.exceptions[0] from None

    async def _answer(self, request: Any) -> None:
        try:
            async with _visit(self._service, "grpc_stream") as visit:
                await self._respond(request, visit)
        except Exception as cause:
            if (error := as_api_error(cause)).status == 408 or self._ends_on_error:
                raise error from None
            await self._write(write_response(request, {}, is_final=True), error.message)

    async def _respond(self, request: Any, visit: Visit) -> None:
        exchange = await _start(self._service, visit, self._peers, request, can_stream=True)
        asked = request.parameters
        ends_empty = WANTS_EMPTY_FINAL in asked and asked[WANTS_EMPTY_FINAL].bool_param
        async with aclosing(exchange.responses()) as responses:
            async for results, is_last in responses:
                results += [{}] if is_last and ends_empty and results != [{}] else []
                for count, result in enumerate(results, 1):
                    is_final = is_last and count == len(results)
                    await self._write(write_response(request, result, is_final))

    async def _write(self, response: Any, error: str = "") -> None:
        message = messages.ModelStreamInferResponse(infer_response=response, error_message=error)
        try:
            async with self._writing, asyncio.timeout(self._service.settings.client_timeout):
                await self._context.write(message)
        except (TimeoutError, grpc.aio.BaseError, asyncio.InvalidStateError):
            raise ApiError(408, "the client has stopped reading") from None


@asynccontextmanager
async def _visit(service: Service, route: str) -> AsyncIterator[Visit]:
    with service.visit() as visit:
        visit.route = route
        try:
            yield visit
        except Exception as cause:
            error = as_api_error(cause)
            visit.status = error.status
            raise error from None
        visit.status = 200


async def _start(
    service: Service, visit: Visit, peers: Peers, request: Any, can_stream: bool
) -> Exchange:
    service.hold(visit, REQUEST_BYTES + request.ByteSize())
    exchange = Exchange(service, visit, peers, request.id)  # at once, for a `stop` that follows
    await exchange.start(await asyncio.to_thread(read_request, request), can_stream)
    return exchange


def _header(context: Any, name: str) -> str | None:
    return next((value for key, value in context.invocation_metadata() if key == name), None)
