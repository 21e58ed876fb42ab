"""Small integers in 32-bit words, the first in the lowest bits."""

import numpy as np


def num_words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """[rows, words] to a new [rows, count] uint8 array. `bits` is 4 or 8."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets[:, :count].copy()
    pairs = octets.astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return np.ascontiguousarray(pairs.view(np.uint8)[:, :count])


def pack_words(values: np.ndarray) -> np.ndarray:
    """[rows, count] uint8 to [rows, words] int32."""
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % 8)))
    return np.ascontiguousarray(padded[:, ::2] | padded[:, 1::2] << 4).view("<i4")


def to_signed(values: np.ndarray) -> np.ndarray:
    """Takes 128 from each uint8, in place."""
    values ^= 0x80
    return values.view(np.int8)
