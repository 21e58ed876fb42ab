"""The sizes to which an engine pads a step's tokens and rows. Each costs a compilation."""

from unittest import mock

from jaxllm.runner import programs

FEW_BUCKETS = {"_CPU_TOKENS": (16, 128, 1024), "_ROWS": (4, 16, 64)}
USUAL_BUCKETS = {name: getattr(programs, name) for name in FEW_BUCKETS}


def using(buckets):
    """An engine keeps the buckets that were in use when it started."""
    return mock.patch.multiple(programs, **buckets)
