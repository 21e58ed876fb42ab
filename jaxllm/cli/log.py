"""Where a command's log goes."""

import logging
import sys
from typing import Any, TextIO

from tqdm import tqdm


class _AboveBars(logging.StreamHandler[TextIO]):
    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(self.stream, nolock=True):
            super().emit(record)


class _WholeLines:
    """Ends each state of a bar with a line break, since results may go to the same file."""

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)


def log_to_stderr() -> None:
    logger = logging.getLogger("jaxllm")
    logger.addHandler(_AboveBars())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def pace(stays: bool = True) -> dict[str, Any]:
    """Returns options for `tqdm`. A log gets progress too, but rarely.

    Unless the bar `stays`, a terminal erases it at the end.
    """
    if sys.stderr.isatty():
        return {"leave": stays}
    return {"delay": 5, "mininterval": 5, "file": _WholeLines()}
