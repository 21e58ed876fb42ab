"""The decoder's building blocks.

They are built abstract: each parameter is a shape, a type and a sharding until a checkpoint
fills it.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllm.layers.sharding import sharding, spec
from pallas_kernels.epilogue import Fp8Quant, Norm
from pallas_kernels.epilogue.reference import normed
from pallas_kernels.matmul import MatmulInput, MatmulWeight, SplitKOutput, matmul
from pallas_kernels.target import Target


@dataclass(frozen=True)
class Placement:
    """The type of a model's parameters, and the devices that hold them."""

    dtype: DTypeLike
    mesh: Mesh
    # With fewer KV heads than devices, the engine gives each device a copy of the head it needs.
    # A model that is trained holds each head once, since an optimiser would count every copy.
    repeats_kv_heads: bool = True

    @classmethod
    def of(cls, param: nnx.Param[Any]) -> "Placement":
        return cls(param.dtype, param.get_value().sharding.mesh)

    @property
    def target(self) -> Target:
        return Target.of(self.mesh.local_devices[0])

    def param(self, **axes: int) -> nnx.Param[Any]:
        """A parameter with these logical axes and sizes."""
        shape, layout = tuple(axes.values()), sharding(self.mesh, *axes)
        return nnx.Param(jax.ShapeDtypeStruct(shape, self.dtype, sharding=layout))


def einsum(subscripts: str, a: jax.Array, b: jax.Array, out: DTypeLike | None = None) -> jax.Array:
    """`einsum` in which float32 means float32: by default a GPU would round it to TF32."""
    precision = jax.lax.Precision.HIGHEST if b.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=out)


def project(rows: jax.Array, table: jax.Array) -> jax.Array:
    """`[..., rows, hidden]` and `[..., vocab, hidden]` to float32 logits `[..., rows, vocab]`."""
    count = rows.shape[-2]
    if count == 1 and rows.dtype != jnp.float32:
        # For a single row with a float32 result, XLA would convert the whole table.
        rows = jax.lax.optimization_barrier(jnp.repeat(rows, 8, axis=-2))
    return einsum("...th,...vh->...tv", rows, table, jnp.float32)[..., :count, :]


def dense_matmul(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`[..., input]` and `[*outputs, input]` to `[..., *outputs]`."""
    tokens, outputs = x.reshape(-1, x.shape[-1]), "abc"[: weight.ndim - 1]
    # Given the weight second, XLA's CPU back end transposes all of it on every call.
    return jax.lax.platform_dependent(
        cpu=lambda: jnp.moveaxis(einsum(f"{outputs}i,ti->{outputs}t", weight, tokens), -1, 0),
        default=lambda: einsum(f"ti,{outputs}i->t{outputs}", tokens, weight),
    ).reshape(*x.shape[:-1], *weight.shape[:-1])


class Linear(nnx.Module):
    """The weight is `[*outputs, input]`, as in Hugging Face checkpoints."""

    def __init__(
        self, outputs: dict[str, int], inputs: dict[str, int], bias: bool, placement: Placement
    ) -> None:
        self.output_axes, [self.input_axis] = tuple(outputs), inputs
        self.weight = placement.param(**outputs, **inputs)
        self.bias = placement.param(**outputs) if bias else nnx.data(None)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.add_bias(dense_matmul(x, self.weight[...]))

    def operands(self) -> tuple[Any, Any]:
        """What `local_product` takes, and its specs for `shard_map`."""
        return self.weight[...], spec(*self.output_axes, self.input_axis)

    def local_product(self, x: jax.Array, operands: Any) -> jax.Array:
        """One device's share, with no bias. `x` is `[tokens, input]`."""
        return dense_matmul(x, operands)

    def quant(self, num_tokens: int) -> Fp8Quant | None:
        """Of the rows that the product takes."""
        return None

    def sums(self, rows: MatmulInput, dtype: DTypeLike, target: Target) -> SplitKOutput:
        """The whole product on one GPU, unfinished."""
        outputs, sums = self.weight.shape[:-1], self.flat_sums(rows, dtype, target)
        return replace(
            sums,
            parts=sums.parts.reshape(*sums.parts.shape[:2], *outputs),
            output_scale=None if sums.output_scale is None else sums.output_scale.reshape(outputs),
            bias=None if self.bias is None else self.bias[...],
        )

    def flat_sums(self, rows: MatmulInput, dtype: DTypeLike, target: Target) -> SplitKOutput:
        weight = self.weight[...]
        return matmul(rows, MatmulWeight(weight.reshape(-1, weight.shape[-1])), dtype, target)

    def add_bias(self, y: jax.Array) -> jax.Array:
        return y if self.bias is None else y + jnp.broadcast_to(self.bias[...], y.shape)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float, placement: Placement) -> None:
        self.weight = placement.param(features=size)
        self.eps = eps

    @property
    def step(self) -> Norm:
        return Norm(self.weight[...], self.eps)

    def __call__(self, x: jax.Array) -> jax.Array:
        return normed(x, self.step)
