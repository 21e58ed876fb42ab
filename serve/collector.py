"""Tunes Python's garbage collector in the server's process and in the engine's."""

import asyncio
import gc

_YOUNG_OBJECTS = 20_000  # several steps' worth, so that most have died before they are looked at
_GARBAGE_BYTES = 2**27


def settle() -> None:
    """Freezes all loaded objects. A full collection would otherwise walk JAX, and stall a step."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(max(_YOUNG_OBJECTS, gc.get_threshold()[0]))


class Sweeper:
    """Collects garbage once failed requests hold much memory. An exception ties its request into
    a reference cycle, and Python counts those, but not their size."""

    def __init__(self) -> None:
        self._num_bytes = 0

    def note(self, num_bytes: int) -> None:
        self._num_bytes += num_bytes
        if self._num_bytes > _GARBAGE_BYTES:
            self._num_bytes = 0
            asyncio.get_running_loop().call_soon(gc.collect)
