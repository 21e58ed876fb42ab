"""Runs an engine for the length of a command, and exits quickly after Ctrl-C."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import typer

import jaxllm
from jaxllm.cli.flags import Given
from jaxllm.config import EngineOptions
from jaxllm.distributed.cluster import Cluster

if TYPE_CHECKING:
    from jaxllm.llm import LLM

_log = logging.getLogger(__name__)
INTERRUPTED = 130  # the exit status after Ctrl-C
_CLOSING_SECONDS = 1.0


@contextmanager
def running(model: str, engine: Given) -> Iterator["LLM"]:
    """Yields an `LLM`. Closing it waits for the compiler, which nothing interrupts, so after
    Ctrl-C the process exits if that takes long."""
    deadline = threading.Timer(_CLOSING_SECONDS, _leave)
    try:
        with jaxllm.LLM(model, **engine) as llm:
            try:
                yield llm
            except KeyboardInterrupt:
                deadline.start()
                raise
    except KeyboardInterrupt as interrupt:
        if isinstance(interrupt.__context__, KeyboardInterrupt):  # a second one, while closing
            _leave()
        raise
    finally:
        deadline.cancel()


def run_worker_unless_first(model: str, engine: Given, seconds_to_stop: int = 0) -> None:
    """Returns at once in process 0. Any other runs as a worker, and exits when the engine closes.

    A supervisor signals all processes together, and process 0 may need `seconds_to_stop`.
    """
    cluster = Cluster.of(EngineOptions(**engine))
    if cluster is None or cluster.rank == 0:
        return

    def stop_later(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # a second one ends it now
        signal.alarm(seconds_to_stop)

    with jaxllm.LLM(model, **engine):
        for number in (signal.SIGTERM, signal.SIGINT) if seconds_to_stop else ():
            signal.signal(number, stop_later)
        _log.info("Running as a worker of process 0")
    raise typer.Exit


@contextmanager
def leaving_when_interrupted() -> Iterator[None]:
    """Exits at once on Ctrl-C, for device work outside an engine. Waiting for that would be slow,
    and JAX aborts if it ends while the interpreter exits."""
    try:
        yield
    except KeyboardInterrupt:
        _leave()


def leave_cluster(status: int) -> None:
    """Ends the process now if it shares a model with others. A normal exit would wait for its
    devices and for those processes, which may be lost."""
    if (jax := sys.modules.get("jax")) and jax.distributed.is_initialized():
        _leave(status)


def _leave(status: int = INTERRUPTED) -> None:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)
