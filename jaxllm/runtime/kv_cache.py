"""The KV pool on the devices: `[layers, pages * page_size, kv_heads, 2, head_dim]`.

One array holds every layer and is sharded by head. An *entry* is an index on its second axis.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllm.models.sharding import sharding, spec, stored_kv_heads
from jaxllm.types.model_config import ModelConfig
from jaxllm.types.plan import NULL_PAGE
from pallas_kernels import float8
from pallas_kernels.kv_compaction import compact_kv
from pallas_kernels.paged_attention import AttentionPlan, paged_attention
from pallas_kernels.target import Target

_POOL_AXES = ("layers", "entries", "heads")
_POOL, _BY_HEAD, _WHOLE = spec(*_POOL_AXES), spec("tokens", "heads"), spec()


def pool_shape(
    config: ModelConfig, num_entries: int, dtype: DTypeLike, mesh: Mesh
) -> jax.ShapeDtypeStruct:
    shape = (config.num_layers, num_entries, stored_kv_heads(config, mesh), 2, config.head_dim)
    dtype = jnp.uint8 if config.has_fp8_kv else dtype
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, *_POOL_AXES))


def entries(
    page_table: jax.Array, slot: jax.Array, index: jax.Array, is_real: jax.Array, page_size: int
) -> jax.Array:
    """Where a slot's KV of this index lives. What is not real goes to the null page."""
    page = jnp.where(is_real, page_table[slot, index // page_size], NULL_PAGE)
    return page * page_size + index % page_size


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedAttention:
    """The decoder's attention during a step: store the new KV, then read it with the old."""

    pool: jax.Array
    new_entries: jax.Array  # [tokens]
    plan: AttentionPlan
    mesh: Mesh = field(metadata={"static": True})

    def __call__(
        self, q: jax.Array, kv: jax.Array, layer: jax.Array, window: int | None
    ) -> tuple[jax.Array, Self]:
        out, pool = jax.shard_map(
            partial(_store_and_attend, window=window),
            mesh=self.mesh,
            in_specs=(_BY_HEAD, _BY_HEAD, _POOL, _WHOLE, _WHOLE, _WHOLE),
            out_specs=(_BY_HEAD, _POOL),
            check_vma=False,
        )(q, kv, self.pool, layer, self.new_entries, self.plan)
        return out, replace(self, pool=pool)


def compact(
    pool: jax.Array, source: jax.Array, destination: jax.Array, mesh: Mesh, target: Target
) -> jax.Array:
    return jax.shard_map(
        partial(compact_kv, target=target),
        mesh=mesh,
        in_specs=(_POOL, _WHOLE, _WHOLE),
        out_specs=_POOL,
        check_vma=False,
    )(pool, source, destination)


def _store_and_attend(
    q: jax.Array,
    kv: jax.Array,
    pool: jax.Array,
    layer: jax.Array,
    new_entries: jax.Array,
    plan: AttentionPlan,
    window: int | None,
) -> tuple[jax.Array, jax.Array]:
    # A value that has overflowed would spoil the queries that must not see it too, as 0 * inf is
    # NaN, and through the prefix cache other requests. In a key, the mask keeps it from them.
    k, v = kv[:, :, :1], kv[:, :, 1:]
    is_finite = jnp.isfinite(v)
    kv = jnp.concatenate([jnp.where(is_finite, k, jnp.nan), jnp.where(is_finite, v, 0)], axis=2)
    kv = float8.to_bits(kv) if pool.dtype == jnp.uint8 else kv
    if len(new_entries) == 1:  # for a scatter of one entry, XLA would spend a second kernel
        pool = jax.lax.dynamic_update_slice(pool, kv[None], (layer, new_entries[0], 0, 0, 0))
    else:  # indices repeat only within the null page, where it does not matter which write wins
        pool = pool.at[layer, new_entries].set(kv, unique_indices=True, mode="promise_in_bounds")
    return paged_attention(q, pool, layer, plan, window), pool
