"""Runs the command line in this process."""

import io
import logging
import sys
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

import pytest

from jaxllm.cli.main import main


def run(*arguments, status=0, stdout=None):
    """Returns what the command wrote, as `.out` and `.err`."""
    out, err, logger = io.StringIO(), io.StringIO(), logging.getLogger("jaxllm")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ("handlers", []), ("level", logger.level), ("propagate", True):
            patch.setattr(logger, name, value)
        patch.setattr("jaxllm.cli.running._CLOSING_SECONDS", 600)  # or it could end this process
        patch.setattr("jaxllm.cli.running.os", SimpleNamespace(_exit=_exit_at_once))
        patch.setattr(sys, "argv", ["jaxllm", *map(str, arguments)])
        with redirect_stdout(stdout or out), redirect_stderr(err), pytest.raises(SystemExit) as end:
            main()
    assert (end.value.code or 0) == status, err.getvalue()
    return SimpleNamespace(out=out.getvalue(), err=err.getvalue())


def _exit_at_once(status):
    print("(left at once)", file=sys.stderr)
    sys.exit(status)
