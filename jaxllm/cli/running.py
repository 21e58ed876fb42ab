"""An engine for the length of a command, and a quick end after Ctrl-C."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import jaxllm
from jaxllm.cli.flags import Given

if TYPE_CHECKING:
    from jaxllm.llm import LLM

INTERRUPTED = 130  # the exit status after Ctrl-C
_CLOSING_SECONDS = 1.0


@contextmanager
def running(model: str, engine: Given) -> Iterator["LLM"]:
    """Closing waits for the compiler, which nothing interrupts. After Ctrl-C, nobody should."""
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


@contextmanager
def leaving_when_interrupted() -> Iterator[None]:
    """For work on the device outside an engine. Waiting for it would be slow, and JAX aborts if
    it ends while the interpreter exits."""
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
