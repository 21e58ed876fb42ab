"""What a product takes and gives, besides its weight."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


class Rows(NamedTuple):
    values: jax.Array  # [..., inputs]
    scale: jax.Array | None = None  # [tokens] float32, if the values are FP8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sums:
    """A product whose last steps are left to the kernel that reads it next."""

    dtype: DTypeLike = field(metadata={"static": True})  # of the total
    parts: jax.Array  # [splits, ..., *outputs], each from a share of the inputs
    token_scale: jax.Array | None = None  # [tokens] float32
    output_scale: jax.Array | None = None  # [*outputs] float32
    bias: jax.Array | None = None  # [*outputs]

    @classmethod
    def of(cls, y: jax.Array) -> "Sums":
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
