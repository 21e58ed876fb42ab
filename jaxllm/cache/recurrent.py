"""The recurrent layers' states on the devices. `state_manager.py` decides who holds which.

A *state* is all that those layers keep of a sequence: each head's matrix, and the convolution's
last inputs, its *tail*. A row updates its sequence's own state in place. Where a page ends, it may
also store a *snapshot* for the prefix cache.

Some decodes are *deferred*: a draft tree, and a row that its grammar may yet withdraw. Those only
log their updates. After sampling, `commit` applies the accepted path.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxllm.layers.delta_net import DeltaNetConfig
from jaxllm.layers.sharding import Placement, sharding
from jaxllm.scheduler.plan import StateColumn
from pallas_kernels import delta_rule as kernels
from pallas_kernels.causal_conv import Conv, ConvCache, causal_conv
from pallas_kernels.delta_rule import NO_STATE, Commits, StatePlan, Updates
from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.paged_attention import RaggedBatch
from pallas_kernels.target import Target


class StatePool(NamedTuple):
    matrices: jax.Array  # [layers, states, key heads, group, value size, key size] float32
    log: Updates
    conv: ConvCache

    @classmethod
    def shapes(
        cls, config: DeltaNetConfig, num_states: int, num_logged: int, placement: Placement
    ) -> Self:
        def like(count: int, *shape: int, dtype: DTypeLike = jnp.float32) -> jax.ShapeDtypeStruct:
            layout = sharding(placement.mesh, "layers", "states", "heads")
            shape = len(config.layers), count, config.num_key_heads, *shape
            return jax.ShapeDtypeStruct(shape, dtype, sharding=layout)

        group, channels = config.group, sum(config.widths)
        logged = (config.key_size,), (group, config.value_size), (group,)
        return cls._make(
            [
                like(num_states, group, config.value_size, config.key_size),
                Updates._make(like(num_logged, *shape) for shape in logged),
                ConvCache._make(
                    [
                        like(num_states, config.conv_size - 1, channels, dtype=placement.dtype),
                        like(num_logged, channels, dtype=placement.dtype),
                    ]
                ),
            ]
        )

    def commit(self, commits: Commits, target: Target) -> Self:
        """A path has at least its root, unless its row is unused."""
        tails, logged = self.conv
        size, levels = tails.shape[3], commits.tokens.shape[1]
        new = logged[:, commits.tokens].swapaxes(2, 3)
        joined = lax.optimization_barrier(jnp.concatenate([tails[:, commits.state], new], 3))
        is_last = jnp.arange(1, levels + 1)[None] == (commits.tokens >= 0).sum(1, keepdims=True)
        own = jnp.where(is_last, commits.state[:, None], NO_STATE)
        for level in range(levels):
            for places in own, commits.snapshots:
                tail = joined[:, :, :, level + 1 :][:, :, :, :size]
                tails = tails.at[:, self.conv.or_nowhere(places[:, level])].set(tail, mode="drop")
        matrices = kernels.commit(self.matrices, self.log, commits, target)
        return self._replace(matrices=matrices, conv=ConvCache(tails, logged))


def snapshots_after(
    table: jax.Array, slot: jax.Array, position: jax.Array, is_real: jax.Array, page_size: int
) -> jax.Array:
    """Returns where a snapshot of the state after each of these tokens goes."""
    ends_page = is_real & ((position + 1) % page_size == 0)
    return jnp.where(
        ends_page, table[slot, StateColumn.SNAPSHOTS + position // page_size], NO_STATE
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RecurrentCache:
    """One device's shard of the pool during a step."""

    pool: StatePool
    plan: StatePlan
    earlier: jax.Array  # see `causal_conv`

    @classmethod
    def of(
        cls,
        pool: StatePool,
        table: jax.Array,
        batch: RaggedBatch,
        located: tuple[jax.Array, ...],
        nodes: jax.Array,
        page_size: int,
        only_decodes: bool,
    ) -> Self:
        """`located` has each token's row, its offset in that, and whether it is real. For a token
        of a tree, `nodes` has its ancestors from the root on, itself, and then -1."""
        row, offset, is_real = located
        slot, count, past = batch.slot[row], batch.num_tokens[row], batch.past[row]
        is_node, first = (
            is_real & batch.is_tree[row],
            jnp.arange(len(row), dtype=row.dtype) - offset,
        )
        paths = jnp.where(is_node[:, None] & (nodes >= 0), first[:, None] + nodes, -1)

        is_deferred = is_node & ((count > 1) | (table[slot, StateColumn.DEFERS] != 0))
        stores = is_real & ~is_deferred
        own = jnp.where(stores & (offset == count - 1), table[slot, StateColumn.OWN], NO_STATE)
        source = table[slot, jnp.where(is_node, StateColumn.OWN, StateColumn.SOURCE)]
        starts = jnp.cumsum(batch.num_tokens) - batch.num_tokens
        plan = StatePlan(
            source=jnp.where(is_real, source, NO_STATE),
            destinations=jnp.stack(
                [own, snapshots_after(table, slot, past + offset, stores, page_size)]
            ),
            paths=paths[: pool.conv.logged.shape[1]],
            num_decode_tokens=is_node.sum(dtype=jnp.int32, keepdims=True),
            rows=jnp.stack([starts, batch.num_tokens, batch.past]),
            chunk_rows=jnp.stack([batch.is_tree, batch.num_tokens > 0]).sum(1, dtype=jnp.int32),
            page_size=page_size,
            only_decodes=only_decodes,
        )

        depth = jnp.where(is_node, (nodes >= 0).sum(1) - 1, offset)
        level = depth[:, None] + jnp.arange(-pool.conv.tails.shape[3], 0)[None]
        ancestors = jnp.take_along_axis(paths, level, axis=1, mode="clip")
        in_row = jnp.where(is_node[:, None], ancestors, first[:, None] + level)
        return cls(pool, plan, jnp.where(level >= 0, in_row, level))

    def run(
        self, qkv: SplitKOutput, gates: SplitKOutput, conv: Conv, layer: jax.Array, target: Target
    ) -> tuple[jax.Array, Self]:
        """Runs the convolution and the recurrence of the recurrent layer with this number."""
        pool, plan = self.pool, self.plan
        inputs, kept = causal_conv(qkv, gates, conv, pool.conv, layer, plan, self.earlier, target)
        y, matrices, log = kernels.delta_rule(inputs, pool.matrices, pool.log, layer, plan, target)
        return y, replace(self, pool=StatePool(matrices, log, kept))
