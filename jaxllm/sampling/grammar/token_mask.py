"""Masks of allowed tokens: one bit for each, lowest first, in whole 32-bit words.

They are `bytes`, which cache their hash. So one object can serve all outputs that have the same
mask, and the runner finds it on the device by a lookup.
"""

from collections.abc import Collection
from functools import cache

import numpy as np


@cache
def first_ids(count: int, vocab_size: int) -> bytes:
    """Returns the mask that allows the ids below `count`."""
    return ((1 << count) - 1).to_bytes(-(-vocab_size // 32) * 4, "little")


def allows(mask: bytes, token_id: int) -> int:
    return mask[token_id >> 3] >> (token_id & 7) & 1


def allows_any(mask: bytes) -> bool:
    return mask != bytes(len(mask))


def both(mask: bytes, other: bytes) -> bytes:
    """Returns what both allow. `other` may have any length, and allows nothing past its end."""
    words = other[: len(mask)].ljust(len(mask), b"\0")
    return (np.frombuffer(mask, np.int32) & np.frombuffer(words, np.int32)).tobytes()


def without(mask: bytes, token_ids: Collection[int]) -> bytes:
    """Returns the same object if it allows none of these."""
    bits = None
    for token_id in token_ids:
        if mask[token_id >> 3] >> (token_id & 7) & 1:
            bits = bits or bytearray(mask)
            bits[token_id >> 3] &= ~(1 << (token_id & 7))
    return bytes(bits) if bits else mask
