"""An engine for the length of a command."""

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


def _leave() -> None:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(INTERRUPTED)
