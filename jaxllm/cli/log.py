"""Where a command's log goes."""

import logging
import sys
from typing import Any, TextIO

from tqdm import tqdm


class _AboveBars(logging.StreamHandler[TextIO]):
    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(self.stream, nolock=True):
            super().emit(record)


def log_to_stderr() -> None:
    logger = logging.getLogger("jaxllm")
    logger.addHandler(_AboveBars())
    logger.setLevel(logging.INFO)
    logger.propagate = False


def pace(stays: bool = True) -> dict[str, Any]:
    """Returns options for `tqdm`. A log gets progress too, but rarely.

    Unless the bar `stays`, a terminal erases it at the end. In a log it always ends its line.
    """
    return {"leave": stays} if sys.stderr.isatty() else {"delay": 5, "mininterval": 5}
