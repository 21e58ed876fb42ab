"""Python's garbage collector, in the two processes that the server has to itself."""

import gc

_YOUNG_OBJECTS = 20_000  # several steps' worth, so that most have died before they are looked at


def settle() -> None:
    """Call when all is loaded. A full collection would otherwise walk JAX, and stall a step."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
