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

from jaxllm.layers.sharding import sharding, spec, stored_kv_heads
from jaxllm.models.config import ModelConfig
from jaxllm.scheduler.plan import NULL_PAGE
from pallas_kernels.kv_compaction import compact_kv
from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.paged_attention import AttentionPlan, paged_attention
from pallas_kernels.rope_and_cache import Rotation, rope_and_cache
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


def slot_mapping(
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
    slot_mapping: jax.Array  # [tokens]; they repeat only within the null page
    plan: AttentionPlan
    mesh: Mesh = field(metadata={"static": True})

    def __call__(
        self, qkv: SplitKOutput, rotation: Rotation, layer: jax.Array, window: int | None
    ) -> tuple[jax.Array, Self]:
        def on_each_device(
            qkv: SplitKOutput,
            pool: jax.Array,
            whole: tuple[Rotation, jax.Array, jax.Array, AttentionPlan],
        ) -> tuple[jax.Array, jax.Array]:
            rotation, layer, slot_mapping, plan = whole
            q, pool = rope_and_cache(qkv, rotation, pool, layer, slot_mapping, plan.target)
            return paged_attention(q, pool, layer, plan, window), pool

        out, pool = jax.shard_map(
            on_each_device,
            mesh=self.mesh,
            in_specs=(SplitKOutput(qkv.dtype, *_QKV), _POOL, _WHOLE),
            out_specs=(spec("tokens", "heads"), _POOL),
            check_vma=False,
        )(qkv, self.pool, (rotation, layer, self.slot_mapping, self.plan))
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
