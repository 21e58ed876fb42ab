"""Medusa heads. Where the model predicts the next token, head i predicts i + 1 places further."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.layers.context import Context
from jaxllm.layers.linear import Linear
from jaxllm.layers.sharding import Placement, padded_vocab_size
from jaxllm.models.model import Model
from jaxllm.quantization.config import Scheme
from jaxllm.quantization.linear import QuantizedLinear
from pallas_kernels.matmul.reference import einsum, matmul_to_float32


@dataclass(frozen=True)
class HeadsShape:
    num_heads: int
    num_blocks: int  # in each head
    num_projections: int  # 0: they use the model's; 1: they share one; otherwise one for each
    vocab_size: int  # less than the model's if they draft only some tokens
    scheme: Scheme | None = None  # of all their weights


class Block(nnx.Module):
    """x + SiLU(Wx + b), for all heads at once."""

    def __init__(self, num_heads: int, size: int, placement: Placement) -> None:
        self.weight = placement.param(medusa_head=num_heads, output=size, hidden=size)
        self.bias = placement.param(medusa_head=num_heads, output=size)

    def __call__(self, x: jax.Array) -> jax.Array:
        # A trainer keeps the parameters in float32 whatever the model's type.
        weight, bias = self.weight[...].astype(x.dtype), self.bias[...].astype(x.dtype)
        return x + jax.nn.silu(einsum("hoi,hti->hot", weight, x).swapaxes(1, 2) + bias[:, None])


class Heads(nnx.Module):
    def __init__(self, shape: HeadsShape, hidden_size: int, placement: Placement) -> None:
        self.shape = shape
        self.blocks = nnx.List(
            [Block(shape.num_heads, hidden_size, placement) for _ in range(shape.num_blocks)]
        )
        table = {"vocab": padded_vocab_size(shape.vocab_size, placement.mesh)}
        self.projection = (
            placement.param(medusa_head=shape.num_projections, **table, hidden=hidden_size)
            if shape.num_projections
            else nnx.data(None)
        )

    def __call__(self, hidden: jax.Array, model: Model, ctx: Context) -> jax.Array:
        """Maps normed `[rows, hidden]` to float32 logits `[heads, rows, vocab]`."""
        x = jnp.broadcast_to(hidden, (self.shape.num_heads, *hidden.shape))
        for block in self.blocks:
            x = block(x)
        if self.projection is None:
            return model.logits(x, ctx)
        projections = self.projection[...].astype(x.dtype)
        logits = ctx.all_gather(
            matmul_to_float32(x.reshape(len(projections), -1, x.shape[-1]), projections)
        )
        return logits.reshape(*x.shape[:-1], -1)[..., : self.shape.vocab_size]


class QuantizedHeads(nnx.Module):
    """`Heads` with a projection each, whose weights stay quantised."""

    def __init__(
        self, shape: HeadsShape, hidden_size: int, placement: Placement, scheme: Scheme
    ) -> None:
        def for_each_head(bias: bool, **outputs: int) -> nnx.List[QuantizedLinear]:
            plain = Linear(outputs, {"hidden": hidden_size}, bias, placement)
            return nnx.List(
                [QuantizedLinear(plain, scheme, placement) for _ in range(shape.num_heads)]
            )

        self.shape = shape
        blocks = [for_each_head(True, output=hidden_size) for _ in range(shape.num_blocks)]
        self.blocks = nnx.List(blocks)
        vocab = padded_vocab_size(shape.vocab_size, placement.mesh)
        self.projection = for_each_head(False, vocab=vocab)

    def __call__(self, hidden: jax.Array, model: Model, ctx: Context) -> jax.Array:
        logits = []
        for *blocks, projection in zip(*self.blocks, self.projection, strict=True):
            x = hidden
            for block in blocks:
                x = x + jax.nn.silu(jnp.asarray(block(x, ctx)))
            logits.append(
                ctx.all_gather(jnp.asarray(projection(x, ctx)))[:, : self.shape.vocab_size]
            )
        return jnp.stack(logits).astype(jnp.float32)


def make_heads(shape: HeadsShape, hidden_size: int, placement: Placement) -> Heads | QuantizedHeads:
    if shape.scheme is None:
        return Heads(shape, hidden_size, placement)
    return QuantizedHeads(shape, hidden_size, placement, shape.scheme)
