"""Python's garbage collector, in the two processes that the server has to itself."""

import asyncio
import gc

_YOUNG_OBJECTS = 20_000  # several steps' worth, so that most have died before they are looked at
_GARBAGE_BYTES = 2**27


def settle() -> None:
    """Call when all is loaded. A full collection would otherwise walk JAX, and stall a step."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(max(_YOUNG_OBJECTS, gc.get_threshold()[0]))


class Sweeper:
    """An exception ties its request into a cycle. Python counts those, but not their size."""

    def __init__(self) -> None:
        self._num_bytes = 0

    def note(self, num_bytes: int) -> None:
        self._num_bytes += num_bytes
        if self._num_bytes > _GARBAGE_BYTES:
            self._num_bytes = 0
            asyncio.get_running_loop().call_soon(gc.collect)
