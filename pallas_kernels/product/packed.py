"""The layout of a weight on the device."""

import math
from typing import NamedTuple

import jax
import numpy as np

RUN = 32  # inputs


class Packed(NamedTuple):
    """The weight is `(values - zero) * scale`, with equal groups of consecutive inputs."""

    # [outputs, inputs] floats, int8, or FP8's bits as uint8. With `zero`, from `pack_nibbles`.
    values: jax.Array
    scale: jax.Array | None = None  # [outputs, groups] float32
    zero: jax.Array | None = None  # [outputs, groups] uint8


def run_length(group_size: int) -> int:
    return math.gcd(group_size, RUN)


def pack_nibbles(values: np.ndarray, group_size: int) -> np.ndarray:
    """`[outputs, inputs]` to `[outputs, inputs / 2]`. The low nibbles hold the first half of a run,
    and the high ones its second, so a byte has one scale and each half reads `x` in one piece."""
    runs = values.reshape(len(values), -1, 2, run_length(group_size) // 2)
    return (runs[:, :, 0] | runs[:, :, 1] << 4).reshape(len(values), -1)
