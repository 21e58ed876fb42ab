"""What a product takes and gives, besides its weight."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


class MatmulInput(NamedTuple):
    values: jax.Array  # [..., inputs]
    scale: jax.Array | None = None  # [tokens] float32, if the values are FP8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SplitKOutput:
    """A product whose last steps are left to the kernel that reads it next."""

    dtype: DTypeLike = field(metadata={"static": True})  # of the total
    parts: jax.Array  # [splits, ..., *outputs], each from a share of the inputs
    token_scale: jax.Array | None = None  # [tokens] float32
    output_scale: jax.Array | None = None  # [*outputs] float32
    bias: jax.Array | None = None  # [*outputs]

    @classmethod
    def of(cls, y: jax.Array) -> "SplitKOutput":
        return cls(y.dtype, y[None])

    @property
    def arrays(self) -> tuple[jax.Array | None, ...]:
        """For `triton_sums.load_total`."""
        return self.parts, self.token_scale, self.output_scale, self.bias

    def total(self) -> jax.Array:
        y = self.parts[0] if len(self.parts) == 1 else self.parts.sum(0)
        if self.token_scale is not None:
            y = y.astype(jnp.float32) * self.token_scale.reshape(-1, *[1] * (y.ndim - 1))
        if self.output_scale is not None:
            y = y.astype(jnp.float32) * self.output_scale[None]
        y = y.astype(self.dtype)
        return y if self.bias is None else y + self.bias[None]


RUN = 32  # inputs


class MatmulWeight(NamedTuple):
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
