"""The paged KV cache on the devices.

One array, the pool, holds every layer: `[layers, pages * page_size, kv_heads, 2, head_dim]`. It is
sharded by head. An *entry* is an index on its second axis.
"""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllm.layers.sharding import sharding, stored_kv_heads
from jaxllm.models.config import ModelConfig
from jaxllm.quantization.kv_cache import scale_for_normed_keys
from jaxllm.scheduler.plan import NULL_PAGE
from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.paged_attention import AttentionPlan, paged_attention
from pallas_kernels.rope_and_cache import QKNorm, Rotation, rope_and_cache


def pool_shape(
    config: ModelConfig, num_entries: int, dtype: DTypeLike, mesh: Mesh
) -> jax.ShapeDtypeStruct:
    heads = stored_kv_heads(config.num_kv_heads, mesh)
    shape = config.num_layers, num_entries, heads, 2, config.head_dim
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, "layers", "entries", "heads"))


def slot_mapping(
    page_table: jax.Array, slot: jax.Array, index: jax.Array, is_real: jax.Array, page_size: int
) -> jax.Array:
    """Returns the entry that holds each sequence's KV of this index. Padding gets the null page."""
    page = jnp.where(is_real, page_table[slot, index // page_size], NULL_PAGE)
    return page * page_size + index % page_size


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedKVCache:
    """One device's shard of the pool during a step."""

    pool: jax.Array
    slot_mapping: jax.Array  # [tokens] their entries, which repeat only within the null page
    plan: AttentionPlan
    rope_amplitude: float = field(metadata={"static": True})

    # The first layer is often traced apart from the others, and then still shares this with them.
    @partial(jax.jit, static_argnames=("window", "scale", "softcap"))
    def attend(
        self,
        qkv: SplitKOutput,
        rotation: Rotation,
        layer: jax.Array,
        qk_norm: QKNorm | None,
        kv_scale: jax.Array | None,
        *,
        window: int | None,
        scale: float | None,
        softcap: float | None,
    ) -> tuple[jax.Array, jax.Array]:
        """Writes the new keys and values, attends to all, and returns the result and the pool.

        `kv_scale` has the checkpoint's two scales for an FP8 pool. They cancel in the result.
        """
        divisors = kv_scale
        if divisors is None and qk_norm is not None and self.pool.dtype == jnp.uint8:
            divisors = scale_for_normed_keys(
                qk_norm.k.gain + qk_norm.k.adds_one, self.rope_amplitude
            )
        factor = 1.0 if scale is None else scale * qkv.parts.shape[-1] ** 0.5
        q, pool = rope_and_cache(
            qkv,
            rotation,
            self.pool,
            layer,
            self.slot_mapping,
            self.plan.target,
            qk_norm,
            divisors,
            factor,
        )
        attended = paged_attention(q, pool, layer, self.plan, window, softcap)
        return attended if kv_scale is None else attended * kv_scale[1], pool
