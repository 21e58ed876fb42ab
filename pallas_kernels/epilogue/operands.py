"""The element-wise steps that can lie between two matmuls."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax

SMALLEST_PEAK = 1e-20  # so that a row of zeros has a scale too


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    gain: jax.Array  # [width]
    eps: float = field(metadata={"static": True})


class Fp8Quant(NamedTuple):
    """Quantises activations to FP8."""

    scale: jax.Array | None = None  # [1] float32. If there is none, each token gets its own


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Epilogue:
    """The steps of a fused epilogue, in the order in which they run."""

    # `[..., 2, width]` becomes SiLU of the first half times the second.
    is_gated: bool = field(default=False, metadata={"static": True})
    residual: jax.Array | None = None  # is added
    norm: Norm | None = None
    quant: Fp8Quant | None = None

    @property
    def is_empty(self) -> bool:
        steps = self.residual, self.norm, self.quant
        return not self.is_gated and all(step is None for step in steps)
