"""Puts a server under load: decides when each request is sent."""

import asyncio
import resource
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import uvloop
from tqdm import tqdm

from jaxllm.bench.load_bodies import Post
from jaxllm.bench.openai_client import Reply, RequestFailed, Server, connect, send
from jaxllm.errors import ConfigError


@dataclass(frozen=True)
class Run:
    replies: list[Reply]
    failures: Counter[str]  # by cause
    seconds: float
    cpu_seconds: float  # of this client


def run(
    server: Server,
    warmups: Sequence[Post],
    posts: Sequence[Post],
    num_clients: int,
    arrivals: Sequence[float] | None,
) -> Run:
    """Runs a load test, in which a free client takes the next request. With `arrivals`, in seconds
    from the start, it sends no sooner than that, and the latency counts from then even if no client
    was free."""
    with suppress(ValueError, OSError):  # each client holds a socket
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    uvloop.run(_warm_up(server, warmups))
    with tqdm(total=len(posts), unit="request", leave=False, disable=None) as progress:
        return uvloop.run(_measure(server, posts, num_clients, arrivals, progress))


async def _warm_up(server: Server, posts: Sequence[Post]) -> None:
    async with connect(server) as session:
        for post in posts:
            try:
                await send(session, server, post, time.perf_counter())
            except RequestFailed as error:
                where = f"{server.url}/{post.route}"
                raise ConfigError(f"the warm-up request to {where} failed: {error}") from error


async def _measure(
    server: Server,
    posts: Sequence[Post],
    num_clients: int,
    arrivals: Sequence[float] | None,
    progress: tqdm,
) -> Run:
    queue, replies, failures = enumerate(posts), list[Reply](), Counter[str]()

    async def client() -> None:
        for index, post in queue:
            due = time.perf_counter() if arrivals is None else started + arrivals[index]
            if (wait := due - time.perf_counter()) > 0:
                await asyncio.sleep(wait)
                due = min(due, time.perf_counter())  # timers round to a millisecond
            try:
                replies.append(await send(session, server, post, due))
            except RequestFailed as error:
                failures[str(error)] += 1
                progress.set_postfix(failed=failures.total(), refresh=False)
            progress.update()

    async with connect(server) as session:
        started, cpu_started = time.perf_counter(), time.process_time()
        async with asyncio.TaskGroup() as clients:
            for _ in range(min(num_clients, len(posts))):
                clients.create_task(client())
        seconds = time.perf_counter() - started
        return Run(replies, failures, seconds, time.process_time() - cpu_started)
