"""The last part of a step with deferred rows: brings their recurrent states up to date."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.cache.recurrent import snapshots_after
from jaxllm.runner.state import State, StepSpec
from jaxllm.scheduler.plan import StateColumn, StepPlan
from pallas_kernels.delta_rule import NO_STATE, Commits


def deferred_rows(plan: StepPlan, size: int) -> np.ndarray:
    """Lists those rows of the batch, and then -1."""
    rows = [row for row, slot in enumerate(plan.decodes) if slot in plan.deferred]
    return np.array(rows + [-1] * (size - len(rows)), np.int32)


def commit_states(spec: StepSpec, state: State, rows: jax.Array) -> State:
    assert state.accepted is not None
    batch = spec.layout.view(state.packed)
    first_token = jnp.where(rows >= 0, (batch.token_end - batch.num_tokens)[rows], -1)
    return commit_paths(spec, state, batch.slot[rows], first_token, state.accepted[rows])


def commit_paths(
    spec: StepSpec, state: State, slot: jax.Array, first_token: jax.Array, nodes: jax.Array
) -> State:
    """Applies the logged updates of each row's accepted nodes, unless its `first_token` is -1."""
    assert state.states is not None and state.state_table is not None
    table, is_accepted = state.state_table, (nodes >= 0) & (first_token >= 0)[:, None]
    root = state.length[slot] - is_accepted.sum(1, dtype=jnp.int32)
    positions = root[:, None] + jnp.arange(nodes.shape[1])[None]
    commits = Commits(
        jnp.where(first_token >= 0, table[slot, StateColumn.OWN], NO_STATE),
        jnp.where(is_accepted, first_token[:, None] + nodes, -1),
        snapshots_after(table, slot[:, None], positions, is_accepted, spec.limits.page_size),
    )
    return state._replace(states=state.states.commit(commits, spec.target))
