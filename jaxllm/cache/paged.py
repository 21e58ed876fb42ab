"""The paged KV cache on the devices.

One array, the pool, holds every layer, as `layout.py` arranges them. Each device has its own heads.
"""

from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllm.cache.layout import CacheLayout
from jaxllm.layers.layer_kv import LayerKV
from jaxllm.layers.sharding import sharding, tensor_parallel_size
from jaxllm.quantization.kv_cache import scale_for_normed_keys
from jaxllm.scheduler.plan import NULL_PAGE
from pallas_kernels import float8
from pallas_kernels.epilogue.reference import scaled
from pallas_kernels.kv_pool import CacheLayer, write_kv
from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.paged_attention import AttentionPlan, paged_attention
from pallas_kernels.rope_and_cache import QKNorm, Rotation, rope_and_cache
from pallas_kernels.target import Target


def pool_shape(
    layout: CacheLayout, num_entries: int, dtype: DTypeLike, mesh: Mesh
) -> jax.ShapeDtypeStruct:
    runs = layout.width // (2 * layout.run_size) * tensor_parallel_size(mesh)
    shape = layout.num_planes, num_entries, runs, 2, layout.run_size
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, "planes", "entries", "heads"))


def slot_mapping(
    page_table: jax.Array, slot: jax.Array, index: jax.Array, is_real: jax.Array, page_size: int
) -> jax.Array:
    """Returns the entries `[tables, ...]` of each sequence's KV at this index. Padding gets the
    null page."""
    page = jnp.where(is_real[None], page_table[:, slot, index // page_size], NULL_PAGE)
    return page * page_size + index[None] % page_size


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedKVCache:
    """One device's shard of the pool during a step."""

    pool: jax.Array
    slot_mapping: jax.Array  # [tables, tokens] entries, which repeat only within the null page
    # By `LayerKV.tile_shape`. With none, layers only write their KV, and attention gives zeros.
    plans: dict[tuple[int, int], AttentionPlan]
    rope_amplitude: float = field(metadata={"static": True})
    target: Target = field(metadata={"static": True})

    # The first layer is often traced apart from the others, and then still shares this with them.
    @partial(jax.jit, static_argnames=("kv", "scale", "softcap"))
    def attend(
        self,
        qkv: SplitKOutput,
        rotation: Rotation,
        layer: CacheLayer,
        qk_norm: QKNorm | None,
        kv_scale: jax.Array | None,
        sinks: jax.Array | None,
        *,
        kv: LayerKV,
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
        num_pieces, head_dim = qkv.parts.shape[-2:]
        factor = 1.0 if scale is None else scale * head_dim**0.5
        q, pool = rope_and_cache(
            qkv,
            rotation,
            self.pool,
            layer,
            self.slot_mapping,
            self.target,
            qk_norm,
            divisors,
            factor,
            kv.num_projections,
        )
        if not self.plans:
            return jnp.zeros_like(q), pool
        plan = self.plans[num_pieces - kv.num_projections, head_dim]
        attended = paged_attention(q, pool, layer, plan, kv.window, softcap, sinks, mask=kv.mask)
        return attended if kv_scale is None else attended * kv_scale[1], pool

    @partial(jax.jit, static_argnames=("kv", "scale"))
    def attend_to_latents(
        self, q: jax.Array, key: jax.Array, layer: CacheLayer, *, kv: LayerKV, scale: float
    ) -> tuple[jax.Array, jax.Array]:
        """Like `attend`, for `Context.latent_attention`. As in `rope_and_cache`, a value that has
        overflowed is stored as zero, and the rest of its key as NaN."""
        (num_tokens, num_heads, size), (latent, rest) = q.shape, jnp.split(key, [kv.latent_size], 1)
        is_finite = jnp.isfinite(latent).all(1, keepdims=True)
        key = jnp.hstack([jnp.where(is_finite, latent, 0), jnp.where(is_finite, rest, jnp.nan)])
        key = float8.to_bits(key) if self.pool.dtype == jnp.uint8 else key
        entries = self.slot_mapping[layer.table]
        pool = write_kv(self.pool, layer, entries, key.reshape(num_tokens, 1, 2, -1))
        if not self.plans:
            return jnp.zeros((num_tokens, num_heads, kv.latent_size), q.dtype), pool
        group, _ = shape = kv.tile_shape(num_heads, 1)
        q = scaled(q, scale * size**0.5).reshape(num_tokens, -1, group, size)
        plan, size = self.plans[shape], kv.latent_size
        attended = paged_attention(q, pool, layer, plan, kv.window, latent_size=size, mask=kv.mask)
        return attended.reshape(num_tokens, num_heads, -1), pool
