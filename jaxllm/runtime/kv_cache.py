"""The KV pool on the devices: `[layers, pages * page_size, kv_heads, 2, head_dim]`.

One array holds every layer and is sharded by head. An *entry* is an index on its second axis.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllm.models.sharding import sharding, spec, stored_kv_heads
from jaxllm.types.model_config import ModelConfig
from jaxllm.types.plan import NULL_PAGE
from pallas_kernels.kv_compaction import compact_kv
from pallas_kernels.kv_store import Rotation, store_kv
from pallas_kernels.paged_attention import AttentionPlan, paged_attention
from pallas_kernels.product import Sums
from pallas_kernels.target import Target

_POOL_AXES = ("layers", "entries", "heads")
_POOL, _WHOLE = spec(*_POOL_AXES), spec()
_QKV: tuple[Any, ...] = spec("splits", "tokens", "heads"), _WHOLE, spec("heads"), spec("heads")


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
    new_entries: jax.Array  # [tokens]; they repeat only within the null page
    plan: AttentionPlan
    mesh: Mesh = field(metadata={"static": True})

    def __call__(
        self, qkv: Sums, rotation: Rotation, layer: jax.Array, window: int | None
    ) -> tuple[jax.Array, Self]:
        def on_each_device(
            qkv: Sums, pool: jax.Array, whole: tuple[Rotation, jax.Array, jax.Array, AttentionPlan]
        ) -> tuple[jax.Array, jax.Array]:
            rotation, layer, new_entries, plan = whole
            q, pool = store_kv(qkv, rotation, pool, layer, new_entries, plan.target)
            return paged_attention(q, pool, layer, plan, window), pool

        out, pool = jax.shard_map(
            on_each_device,
            mesh=self.mesh,
            in_specs=(Sums(qkv.dtype, *_QKV), _POOL, _WHOLE),
            out_specs=(spec("tokens", "heads"), _POOL),
            check_vma=False,
        )(qkv, self.pool, (rotation, layer, self.new_entries, self.plan))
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
