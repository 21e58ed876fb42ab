"""Bounds on a parser's work that do not depend on the machine's speed."""

import sys
import tracemalloc
from contextlib import contextmanager

import pytest


@contextmanager
def at_most(lines, megabytes):
    """Fails once the block has run more lines of Python, or if it held more memory."""
    count, tracer = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        if (count := count + 1) > lines:
            pytest.fail(f"more than {lines} lines ran")
        return trace

    tracemalloc.start()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(tracer)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak <= megabytes * 2**20
