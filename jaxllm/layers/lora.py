"""The LoRA factors that a trainable model's linear layers hold. The engine's lie in its bank."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

if TYPE_CHECKING:
    from jaxllm.layers.linear import Linear


class LoraFactors(nnx.Module):
    """Adds `alpha / rank * b @ a` to one of a checkpoint's weights. The shapes are PEFT's:
    `a` is `[rank, inputs]`, and `b` is `[outputs, rank]`."""

    def __init__(
        self,
        a: Any,
        b: Any,
        *,
        alpha: float,
        name: str,
        projections: tuple[int, ...],
        base_model: str | None,
    ) -> None:
        self.a, self.b, self.alpha = nnx.LoRAParam(a), nnx.LoRAParam(b), alpha
        self.name = name  # within its layer, such as `self_attn.q_proj`
        self.projections = projections  # those of the linear layer that the weight holds, in order
        self.base_model = base_model  # a hub id or a folder

    @property
    def rank(self) -> int:
        return int(self.a.shape[0])

    def scaled_b(self, linear: "Linear") -> jax.Array:
        """Returns float32 `[rank, *outputs]`, which is zero for the layer's other projections."""
        rest = self.b[...].astype(jnp.float32).T * (self.alpha / self.rank)
        spread = jnp.zeros((self.rank, *linear.output_shape), jnp.float32)
        for projection in (linear.projections[index] for index in self.projections):
            size, place = math.prod(projection.shape), (slice(None), *projection.place)
            own, rest = rest[:, :size].reshape(self.rank, *projection.shape), rest[:, size:]
            copies = spread[place].shape[1] // own.shape[1]  # of a KV head
            spread = spread.at[place].set(own.repeat(copies, axis=1))
        return spread


def fused_factors(
    factors: Iterable[LoraFactors], linear: "Linear", dtype: DTypeLike
) -> tuple[jax.Array, jax.Array]:
    """Joins a layer's factors into one A, `[ranks, inputs]`, and one B, `[ranks, *outputs]`."""
    a, b = zip(*((own.a[...], own.scaled_b(linear)) for own in factors), strict=True)
    return jnp.concatenate(a).astype(dtype), jnp.concatenate(b).astype(dtype)


def factors_of(model: nnx.Module) -> list[tuple[Any, LoraFactors]]:
    """Lists a model's factors, each with the path of its linear layer."""
    modules = nnx.iter_modules(model)
    return [(path[:-2], module) for path, module in modules if isinstance(module, LoraFactors)]
