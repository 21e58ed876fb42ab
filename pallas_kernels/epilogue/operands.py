"""The element-wise steps that can lie between two matmuls."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax

SMALLEST_PEAK = 1e-20  # so that a row of zeros has a scale too

type Gate = Literal["silu", "gelu_tanh"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    gain: jax.Array  # [width]
    eps: float = field(metadata={"static": True})
    # Gemma stores its gains less one. That is added in float32, where it loses no digit.
    adds_one: bool = field(default=False, metadata={"static": True})


class Fp8Quant(NamedTuple):
    """Quantises activations to FP8."""

    scale: jax.Array | None = None  # [1] float32. If there is none, each token gets its own


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Epilogue:
    """The steps of a fused epilogue, in the order in which they run."""

    # `[..., 2, width]` becomes this activation of the first half times the second.
    gate: Gate | None = field(default=None, metadata={"static": True})
    post_norm: Norm | None = None  # of a sublayer's output
    factor: float = field(default=1.0, metadata={"static": True})
    residual: jax.Array | None = None  # is added
    stream_scale: jax.Array | None = None  # [1]; multiplies that sum
    norm: Norm | None = None
    quant: Fp8Quant | None = None

    @property
    def is_empty(self) -> bool:
        steps = self.gate, self.post_norm, self.residual, self.norm, self.quant
        return self.factor == 1 and all(step is None for step in steps)
