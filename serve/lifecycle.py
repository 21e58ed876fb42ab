"""Starts the server's parts, and ends them in order on a signal or when the engine stops."""

import asyncio
import logging
import resource
import signal
import socket
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import partial

import uvicorn

from jaxllm.errors import ConfigError
from jaxllm.sampling_params import SamplingParams
from serve import collector
from serve.engine.process import EngineProcess
from serve.errors import ApiError
from serve.http.app import make_app
from serve.http.connection import Connection
from serve.service import Service
from serve.settings import Settings

_log = logging.getLogger("jaxllm.serve")
_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, so that they close first
_LINGER_SECONDS = 1  # for errors to reach their clients, and health checks to see the end
_FLUSH_SECONDS = 5


class _HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


async def run(settings: Settings) -> None:
    """Returns after a signal. Raises `EngineError` if the engine stops."""
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    _allow_many_connections()
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(settings.host, settings.port))
        host, port = listener.getsockname()[:2]
        host = f"[{host}]" if ":" in host else host
        engine = EngineProcess(settings)
        stack.push_async_callback(engine.close)
        rpc = None
        if settings.grpc_port is not None:
            from serve.triton.grpc_server import GrpcServer

            rpc = GrpcServer(f"{host}:{settings.grpc_port}", settings)
            stack.push_async_callback(rpc.stop, _FLUSH_SECONDS)

        told_to_stop = asyncio.create_task(signals.get())
        starting = asyncio.create_task(engine.start())
        if not await _ends_before(starting, told_to_stop):
            starting.cancel()
            return
        service, watching = Service(settings, engine), asyncio.create_task(engine.watch())
        stack.callback(watching.cancel)
        if rpc:
            await rpc.start(service)
            _log.info("Serving gRPC on %s:%d", host, rpc.port)
        server = _http_server(service)
        serving = asyncio.create_task(server.serve([listener]))
        collector.settle()
        _log.info("Defaults of the OpenAI routes: %s", _describe_defaults(service.model.defaults))
        _log.info("Serving %s on http://%s:%d", settings.names[0], host, port)

        await asyncio.wait([told_to_stop, watching, serving], return_when=asyncio.FIRST_COMPLETED)
        await _drain(service, signals)
        server.should_exit = True
        await serving
        if watching.done():
            watching.result()


async def _ends_before(work: asyncio.Task[None], other: asyncio.Task[None]) -> bool:
    await asyncio.wait([work, other], return_when=asyncio.FIRST_COMPLETED)
    if work.done():
        work.result()
    return work.done()


async def _drain(service: Service, signals: asyncio.Queue[None]) -> None:
    """Open requests may finish, until the time is up or there is a second signal."""
    service.is_draining, engine = True, service.engine
    if service.num_open_requests and not engine.failure:
        _log.info(
            "Waiting for %d open requests; a second signal ends them", service.num_open_requests
        )
    with suppress(TimeoutError):
        async with asyncio.timeout(service.settings.drain_timeout):
            while service.num_open_requests and signals.empty() and not engine.failure:
                await asyncio.sleep(0.05)
    if service.num_open_requests or engine.failure:
        engine.fail(ApiError(503, "the server is shutting down"))
        await asyncio.sleep(_LINGER_SECONDS)


def _describe_defaults(params: SamplingParams) -> str:
    neutral = vars(SamplingParams())
    set_apart = (
        f"{name}={value!r}" for name, value in vars(params).items() if value != neutral[name]
    )
    return ", ".join(set_apart) or "all neutral"


def _http_server(service: Service) -> uvicorn.Server:
    config = uvicorn.Config(
        make_app(service),
        http=partial(Connection, service.settings.client_timeout),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
    )
    return _HttpServer(config)


def _listen(host: str, port: int) -> socket.socket:
    """Opens the port before the model loads, so that one in use is refused at once."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot listen on --host {host} --port {port}: {error}") from error


def _allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
