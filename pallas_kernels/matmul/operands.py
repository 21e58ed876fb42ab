"""What a matmul takes and returns."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

RUN = 32  # 4-bit weights are packed in runs of this many inputs
FP4_VALUES = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
LARGEST_FP4_EXPONENT = 192  # as stored. The kernel has no room for scales above 2**65


class MatmulInput(NamedTuple):
    values: jax.Array  # [tokens, inputs]
    scale: jax.Array | None = None  # [tokens] float32, if the values are FP8


class MatmulWeight(NamedTuple):
    """A weight as the device holds it. If it is quantised, it stands for `(values - zero) * scale`,
    with a scale for each group of consecutive inputs. In MXFP4, which only experts have, values
    are indices into `FP4_VALUES`, and a scale is the uint8 exponent field of a float32."""

    # [*outputs, inputs] floats, int8, or FP8's bits as uint8. In 4 bits, from `pack_nibbles`
    # or `pack_mxfp4`.
    values: jax.Array
    scale: jax.Array | None = None  # [*outputs, groups] float32
    zero: jax.Array | None = None  # [*outputs, groups] uint8

    @property
    def bits(self) -> int:
        is_mxfp4 = self.scale is not None and self.scale.dtype == jnp.uint8
        return 4 if self.zero is not None or is_mxfp4 else 8 * self.values.itemsize

    def group_size(self, num_inputs: int) -> int:
        return num_inputs // (1 if self.scale is None else self.scale.shape[-1])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SplitKOutput:
    """A matmul's result before its last steps, which the next kernel takes as it reads.

    The result is `sum(parts) * token_scale * output_scale + lora + bias`.
    """

    dtype: DTypeLike = field(metadata={"static": True})  # of the result
    parts: jax.Array  # [splits, tokens, *outputs], each from a share of the inputs, or an expert
    token_scale: jax.Array | None = None  # [tokens] float32
    output_scale: jax.Array | None = None  # [*outputs] float32
    lora: jax.Array | None = None  # [tokens, *outputs]; also what shared experts add
    bias: jax.Array | None = None  # [*outputs]

    @classmethod
    def of(cls, y: jax.Array) -> "SplitKOutput":
        return cls(y.dtype, y[None])

    @property
    def arrays(self) -> tuple[jax.Array | None, ...]:
        """The arguments of `triton_split_k.load_total`."""
        return self.parts, self.token_scale, self.output_scale, self.lora, self.bias

    @property
    def is_finished(self) -> bool:
        return len(self.parts) == 1 and all(array is None for array in self.arrays[1:])

    def with_outputs(self, shape: tuple[int, ...]) -> "SplitKOutput":
        """Gives a flat matmul's outputs their axes back."""
        scale = None if self.output_scale is None else self.output_scale.reshape(shape)
        parts = self.parts.reshape(*self.parts.shape[:2], *shape)
        return replace(self, parts=parts, output_scale=scale)

    def total(self) -> jax.Array:
        y = self.parts[0] if len(self.parts) == 1 else self.parts.sum(0)
        if self.token_scale is not None:
            y = y.astype(jnp.float32) * self.token_scale.reshape(-1, *[1] * (y.ndim - 1))
        if self.output_scale is not None:
            y = y.astype(jnp.float32) * self.output_scale[None]
        y = y.astype(self.dtype)
        y = y if self.lora is None else y + self.lora
        return y if self.bias is None else y + self.bias[None]


def run_length(group_size: int) -> int:
    return math.gcd(group_size, RUN)


def pack_nibbles(values: np.ndarray, group_size: int) -> np.ndarray:
    """Packs `[outputs, inputs]` into `[outputs, inputs / 2]`. The low nibbles hold the first half
    of a run and the high ones its second, so a byte has one scale and each half reads `x` in one
    piece."""
    runs = values.reshape(len(values), -1, 2, run_length(group_size) // 2)
    return (runs[:, :, 0] | runs[:, :, 1] << 4).reshape(len(values), -1)


def pack_mxfp4(published: np.ndarray) -> np.ndarray:
    """Reorders `[..., 16]` bytes that each hold two neighbours, the first in the low nibble.

    Input `8 * i + j` of a run moves to nibble `4 * j + i`. A 32-bit word then holds just the eight
    inputs that one thread gives the tensor cores, and each pair of them lies 16 bits apart.
    """
    words = np.ascontiguousarray(published).view("<u4").reshape(-1, 2, 2)
    first, second = words[..., 0], words[..., 1]
    even = first & 0x0F0F0F0F | (second & 0x0F0F0F0F) << 4
    odd = first >> 4 & 0x0F0F0F0F | second & 0xF0F0F0F0
    columns = [half[:, i].copy().view(np.uint8) for half in (even, odd) for i in range(2)]
    return np.stack(columns, axis=-1).reshape(published.shape)
