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

from jaxllm.layers.context import Context
from jaxllm.layers.delta_net import DeltaNetConfig, GatedDeltaNet
from jaxllm.layers.sharding import Placement, sharding
from jaxllm.scheduler.plan import StateColumn
from pallas_kernels import delta_rule as kernels
from pallas_kernels.delta_rule import NO_STATE, Commits, StatePlan, Updates
from pallas_kernels.paged_attention import RaggedBatch
from pallas_kernels.target import Target


class StatePool(NamedTuple):
    matrices: jax.Array  # [layers, states, key heads, group, key size, value size] float32
    tails: jax.Array  # [layers, states, key heads, tokens, channels], oldest first
    log: Updates
    logged_inputs: jax.Array  # [layers, decode tokens, key heads, channels] of the convolution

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
                like(num_states, group, config.key_size, config.value_size),
                like(num_states, config.conv_size - 1, channels, dtype=placement.dtype),
                Updates._make(like(num_logged, *shape) for shape in logged),
                like(num_logged, channels, dtype=placement.dtype),
            ]
        )

    def commit(self, commits: Commits, target: Target) -> Self:
        """A path has at least its root, unless its row is unused."""
        size, levels = self.tails.shape[3], commits.tokens.shape[1]
        new = self.logged_inputs[:, commits.tokens].swapaxes(2, 3)
        joined = lax.optimization_barrier(jnp.concatenate([self.tails[:, commits.state], new], 3))
        is_last = jnp.arange(1, levels + 1)[None] == (commits.tokens >= 0).sum(1, keepdims=True)
        own, tails = jnp.where(is_last, commits.state[:, None], NO_STATE), self.tails
        for level in range(levels):
            for places in own, commits.snapshots:
                tail = joined[:, :, :, level + 1 :][:, :, :, :size]
                tails = tails.at[:, self.or_nowhere(places[:, level])].set(tail, mode="drop")
        matrices = kernels.commit(self.matrices, self.log, commits, target)
        return self._replace(matrices=matrices, tails=tails)

    def or_nowhere(self, places: jax.Array) -> jax.Array:
        """Turns `NO_STATE` into an index that a scatter drops."""
        return jnp.where(places == NO_STATE, self.tails.shape[1], places)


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
    # [tokens, tail] each one's predecessors, oldest first. Negative ones count from its tail's end.
    earlier: jax.Array

    @classmethod
    def of(
        cls,
        pool: StatePool,
        table: jax.Array,
        batch: RaggedBatch,
        located: tuple[jax.Array, ...],
        tree_paths: jax.Array,
        page_size: int,
    ) -> Self:
        """`located` has each token's row, its offset in that, and whether it is real. `tree_paths`
        has each node's ancestors from the root on, itself, and then -1."""
        row, offset, is_real = located
        slot, count, past = batch.slot[row], batch.num_tokens[row], batch.past[row]
        is_node, first = is_real & batch.is_tree[row], jnp.arange(len(row)) - offset
        nodes = tree_paths[jnp.where(is_node, offset, 0)]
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
            paths=paths[: pool.logged_inputs.shape[1]],
            num_decode_tokens=is_node.sum(dtype=jnp.int32, keepdims=True),
            rows=jnp.stack([starts, batch.num_tokens, batch.past]),
            chunk_rows=jnp.stack([batch.is_tree, batch.num_tokens > 0]).sum(1, dtype=jnp.int32),
            page_size=page_size,
        )

        depth = jnp.where(is_node, (nodes >= 0).sum(1) - 1, offset)
        level = depth[:, None] + jnp.arange(-pool.tails.shape[3], 0)[None]
        ancestors = jnp.take_along_axis(paths, level, axis=1, mode="clip")
        in_row = jnp.where(is_node[:, None], ancestors, first[:, None] + level)
        return cls(pool, plan, jnp.where(level >= 0, in_row, level))

    def run(
        self,
        layer: GatedDeltaNet,
        number: jax.Array,
        qkv: jax.Array,
        gates: jax.Array,
        ctx: Context,
    ) -> tuple[jax.Array, Self]:
        """Serves `Context.recurrent`, for the recurrent layer of this number."""
        pool, plan = self.pool, self.plan
        stored = pool.tails[number, plan.source[:, None], :, jnp.minimum(self.earlier, -1)]
        stored = jnp.where((plan.source == NO_STATE)[:, None, None, None], 0, stored)
        earlier = jnp.where((self.earlier >= 0)[..., None, None], qkv[self.earlier], stored)
        # The barrier ends all reading of the tails, so that they can be written in place.
        window = [*jnp.unstack(lax.optimization_barrier(earlier), axis=1), qkv]
        tails, new_tails = pool.tails, jnp.stack(window[1:], axis=2)
        for places in plan.destinations:
            tails = tails.at[number, pool.or_nowhere(places)].set(new_tails, mode="drop")
        logged = pool.logged_inputs.at[number, : len(plan.paths)].set(qkv[: len(plan.paths)])
        inputs = layer.inputs(window, gates, ctx)
        y, matrices, log = kernels.delta_rule(
            inputs, pool.matrices, pool.log, number, plan, ctx.target
        )
        return y, replace(self, pool=StatePool(matrices, tails, log, logged))
