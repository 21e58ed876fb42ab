"""Runs the frozen model over a batch, and the engine's own drafter over all its anchors at once.

In subscripts, `r` counts rows, `a` anchors, `q` and `s` a block's slots, `k` a row's tokens, `h` KV
heads, and `g` the query heads of one KV head.
"""

from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from convert.dspark.batches import Batch
from jaxllm.layers.context import QKNorm, TrainingContext
from jaxllm.layers.lazy import Activation
from jaxllm.layers.packing import text_starts
from jaxllm.layers.rope import Rotation
from jaxllm.models.model import Model
from jaxllm.speculative.networks.dflash import DFlash
from pallas_kernels.matmul.reference import einsum
from pallas_kernels.rope_and_cache.reference import split_and_rotate


class Slots(NamedTuple):
    """What each slot of each block has to predict, as `[rows, anchors, block]`."""

    columns: jax.Array  # where the model predicts the same token
    previous: jax.Array  # the token there
    labels: jax.Array
    is_labelled: jax.Array  # not past its text's end, nor padding

    @classmethod
    def of(cls, batch: Batch, block_size: int) -> "Slots":
        slot, ids = jnp.arange(block_size), batch.token_ids
        columns = jnp.minimum(batch.anchors[..., None] + slot, ids.shape[1] - 2)
        is_labelled = slot < batch.num_after[..., None]
        return cls(columns, at_columns(ids, columns), at_columns(ids, columns + 1), is_labelled)


def at_columns(x: Any, columns: Any) -> jax.Array:
    """Indexes the second axis of `x`, with each row's own columns."""
    return jax.vmap(lambda row, own: row[own])(x, columns)


def model_states(
    model: Model, batch: Batch, taps: tuple[int, ...]
) -> tuple[list[jax.Array], jax.Array]:
    """Returns the inputs of the layers `taps`, and the final hidden state."""
    ids = jnp.asarray(batch.token_ids)
    ctx = _TappingContext(
        jnp.asarray(batch.positions),
        text_starts(jnp.asarray(batch.segment_ids)),
        ids,
        model.config.layer_kvs,
        reuses_traces=model.is_built_in(),
    )
    hidden = jnp.asarray(model.norm(model.forward(model.embed(ids, ctx), ctx)))
    return [ctx.layer_inputs[tap] for tap in taps], hidden


def block_states(network: DFlash, model: Model, batch: Batch, taps: list[jax.Array]) -> jax.Array:
    """Returns `[rows, anchors, block, hidden]`, the input of `draft_logits`."""
    ctx = _BlockContext(jnp.asarray(batch.positions))
    network.extend(None, network.features(taps, ctx), ctx)

    ids = network.block_ids(at_columns(batch.token_ids, batch.anchors))
    first = at_columns(batch.positions, batch.anchors)[..., None]
    distance = batch.anchors[..., None] - jnp.arange(batch.token_ids.shape[1])
    ctx = replace(
        ctx,
        positions=first + jnp.arange(ids.shape[-1]),
        visible=(distance > 0) & (distance <= first),
    )
    return network.forward(network.embed(model, ids, ctx), ctx)


def draft_logits(network: DFlash, model: Model, hidden: jax.Array, previous: Any) -> jax.Array:
    ctx = TrainingContext()
    return network.with_markov_head(network.logits(model, hidden, ctx), previous, ctx)


@dataclass(frozen=True)
class _TappingContext(TrainingContext):
    layer_inputs: dict[int, jax.Array] = field(default_factory=dict)

    def run_layer(self, index: int, layer: Any, x: Activation, *shared: Any) -> Activation:
        self.layer_inputs[index] = jnp.asarray(x)
        # Given the inputs so far, every layer would be traced anew.
        plain = TrainingContext(**{f.name: getattr(self, f.name) for f in fields(TrainingContext)})
        return plain.run_layer(index, layer, x, *shared)


@dataclass(frozen=True)
class _BlockContext(TrainingContext):
    """Without `visible`, it keeps each layer's keys and values. With it, blocks attend to those."""

    visible: jax.Array | None = None  # [rows, anchors, width]
    kept: dict[int, tuple[jax.Array, jax.Array]] = field(default_factory=dict)
    layer_index: int = 0

    def run_layer(self, index: int, layer: Any, x: Activation, *shared: Any) -> Activation:
        return layer(x, *shared, replace(self, layer_index=index))

    def attention(
        self,
        qkv: Activation,
        rotation: Rotation | None = None,
        *,
        qk_norm: QKNorm | None = None,
        **unused: Any,
    ) -> jax.Array:
        assert rotation is not None
        q, k, v = split_and_rotate(jnp.asarray(qkv), rotation, qk_norm, 1.0)
        own = k[..., 0, :], v[..., 0, :]
        if self.visible is None:
            self.kept[self.layer_index] = own
            return q  # which `extend` drops
        attended = _attend(q, *own, *self.kept[self.layer_index], self.visible)
        return attended.reshape(*q.shape[:3], -1)


@jax.checkpoint  # so that only one layer's scores exist at a time
def _attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    context_k: jax.Array,
    context_v: jax.Array,
    visible: jax.Array,
) -> jax.Array:
    """Takes one softmax over a block's visible context and all of the block itself."""
    scale = q.shape[-1] ** -0.5
    far = einsum("raqhgd,rkhd->rhaqgk", q, context_k, jnp.float32) * scale
    far = jnp.where(visible[:, None, :, None, None], far, -jnp.inf)
    near = einsum("raqhgd,rashd->rhaqgs", q, k, jnp.float32) * scale
    peak = jax.lax.stop_gradient(jnp.maximum(far.max(-1), near.max(-1)))[..., None]
    far, near = jnp.exp(far - peak), jnp.exp(near - peak)
    total = (far.sum(-1) + near.sum(-1))[..., None]
    from_context = einsum("rhaqgk,rkhd->raqhgd", (far / total).astype(q.dtype), context_v)
    return from_context + einsum("rhaqgs,rashd->raqhgd", (near / total).astype(q.dtype), v)
