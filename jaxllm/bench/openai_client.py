"""Sends one streamed request to an OpenAI-compatible server, and notes when its chunks arrive."""

import asyncio
import json
import time
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp

from jaxllm.bench.load_bodies import Post
from jaxllm.bench.sse import EventParser

_DONE = b"[DONE]"
_MAX_MESSAGE_CHARS = 300


@dataclass(frozen=True)
class Server:
    url: str  # ends in /v1
    api_key: str | None
    timeout_seconds: float  # for a whole request


@dataclass(frozen=True)
class Reply:
    """The timing of one reply, in seconds from the request's start."""

    chunk_times: Sequence[float]  # of the chunks that carry tokens; at least one
    end_time: float
    usage: tuple[int, int] | None  # input and output tokens
    num_choices: int = 1


class RequestFailed(Exception):
    """A request failed. Failures are counted by their message, which gives the cause."""


def connect(server: Server) -> aiohttp.ClientSession:
    key = {"Authorization": f"Bearer {server.api_key}"} if server.api_key else {}
    return aiohttp.ClientSession(
        # Idle connections are dropped early: a request sent as the server closes one would fail.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        headers={"Content-Type": "application/json", "Accept-Encoding": "identity", **key},
        timeout=aiohttp.ClientTimeout(),
    )


async def send(session: aiohttp.ClientSession, server: Server, post: Post, started: float) -> Reply:
    """Times a request from the `perf_counter` value `started`, or raises `RequestFailed`."""
    url = f"{server.url}/{post.route}"
    try:
        async with (
            asyncio.timeout(server.timeout_seconds) as deadline,
            session.post(url, data=post.body, allow_redirects=False) as response,
        ):
            if response.status != 200:
                message = _message(await response.read()) or response.reason
                raise RequestFailed(f"HTTP {response.status}: {message}")
            if response.content_type != "text/event-stream":
                raise RequestFailed(f"not an event stream: {response.content_type}")
            reply = await _read(response.content, started)
            deadline.reschedule(None)
            with suppress(TimeoutError, aiohttp.ClientError):
                async with asyncio.timeout(1):  # only a connection read to its end is used again
                    await response.content.read()
            return reply
    except TimeoutError as error:
        raise RequestFailed(f"timeout: not finished in {server.timeout_seconds:g} s") from error
    except aiohttp.ClientPayloadError as error:
        raise RequestFailed("connection: lost in mid-stream") from error
    except (aiohttp.ClientError, OSError, UnicodeError) as error:
        raise RequestFailed(f"connection: {_one_line(str(error) or repr(error))}") from error


async def _read(stream: aiohttp.StreamReader, started: float) -> Reply:
    parser, times, usage = EventParser(), array("d"), None
    finished: set[int | None] = set()  # indices of choices
    while True:
        read = await stream.readany()
        now = time.perf_counter() - started
        for event in parser.feed(read or b"\n\n"):  # a server may leave its last event open
            if event == _DONE:
                if not finished:
                    raise RequestFailed("incomplete stream: no finish reason")
                return Reply(times, now, usage, len(finished))
            try:
                chunk = json.loads(event.decode(errors="replace"))
                if chunk.get("error") is not None or chunk.get("object") == "error":
                    raise RequestFailed(f"error event: {_message(event)}")
                if (counts := chunk.get("usage")) and counts.get("completion_tokens") is not None:
                    usage = int(counts.get("prompt_tokens") or 0), int(counts["completion_tokens"])
                for choice in chunk.get("choices") or ():
                    if reason := choice.get("finish_reason"):
                        if reason in ("abort", "error"):
                            raise RequestFailed(f"incomplete stream: finish reason {reason}")
                        finished.add(choice.get("index"))
                    if reason or not _is_only_role(choice.get("delta")):
                        times.append(now)
            except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
                if read:
                    raise RequestFailed(f"malformed event: {_message(event)}") from error
        if not read:
            raise RequestFailed("incomplete stream: no [DONE]")


def _is_only_role(delta: Any) -> bool:
    """Whether a delta has only a role. Servers send one before the first token exists."""
    return bool(delta and delta.get("role")) and sum(map(bool, delta.values())) == 1


def _message(body: bytes) -> str:
    """Extracts an error's message from the shapes that OpenAI, vLLM and FastAPI give it."""
    value: Any = body.decode(errors="replace")
    with suppress(ValueError, RecursionError):
        value = json.loads(value)
    for key in "error", "message", "detail":
        if isinstance(value, dict):
            value = value.get(key) or value
    return _one_line(str(value))


def _one_line(text: str) -> str:
    printable = "".join(c if c.isprintable() else " " for c in text[:_MAX_MESSAGE_CHARS])
    return " ".join(printable.split())
