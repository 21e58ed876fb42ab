"""What can happen to a product's sums before the next product takes them."""

from typing import NamedTuple

import jax

SMALLEST_PEAK = 1e-20  # so that a row of zeros has a scale too


class Norm(NamedTuple):
    gain: jax.Array  # [width]
    eps: float


class Fp8Quant(NamedTuple):
    """To FP8."""

    scale: jax.Array | None = None  # [1] float32. If there is none, each token gets its own


class Epilogue(NamedTuple):
    """In the order in which they are taken."""

    is_gated: bool = False  # `[..., 2, width]` becomes SiLU of the first half times the second
    residual: jax.Array | None = None  # is added
    norm: Norm | None = None
    quant: Fp8Quant | None = None

    @property
    def are_none(self) -> bool:
        return not self.is_gated and all(step is None for step in self[1:])
