"""Keeps Python's garbage collector out of the way of large batches."""

import gc

_OBJECTS_A_SEQUENCE = 16  # about twice what two steps in flight hold


def make_room(num_sequences: int) -> None:
    """If the collector ran many times within a step, it would take the step's objects for old
    ones, and walk the whole heap every few steps."""
    young, *older = gc.get_threshold()
    if young:  # 0 has turned it off
        gc.set_threshold(max(young, _OBJECTS_A_SEQUENCE * num_sequences), *older)
