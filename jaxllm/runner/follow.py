"""Tells a pipeline's earlier stages what the last one has sampled.

They then do for their own layers what it did after sampling: compact the accepted KV, bring the
recurrent states up to date, and store each sequence's length and next tree.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.runner.commit_states import commit_paths
from jaxllm.runner.sample_and_draft import compact_accepted, with_trees
from jaxllm.runner.state import State, StepSpec
from jaxllm.sampling.verify_tree import AcceptedPath
from jaxllm.scheduler.plan import NO_TOKEN, StepPlan, StepResult


class Outcome(NamedTuple):
    """Views of an int32 array that has a row for each row of a step's result."""

    slot: Any  # [rows]
    root: Any  # [rows] the position that the first token was sampled at
    first_token: Any  # [rows] of a deferred row within its batch, or else -1
    nodes: Any  # [rows, depth + 1] the accepted path, and then -1
    next_tokens: Any  # [rows, nodes] of the next tree, whose root is the newest token
    next_parents: Any

    @classmethod
    def view(cls, spec: StepSpec, packed: Any) -> "Outcome":
        tokens_at = 3 + spec.tree.max_depth + 1
        parents_at = tokens_at + len(spec.tree)
        parts = slice(3, tokens_at), slice(tokens_at, parents_at), slice(parents_at, None)
        return cls(*(packed[:, columns] for columns in (0, 1, 2, *parts)))


def blank_outcome(spec: StepSpec, num_rows: int) -> np.ndarray:
    packed = np.zeros((num_rows, 4 + spec.tree.max_depth + 2 * len(spec.tree)), np.int32)
    blank = Outcome.view(spec, packed)
    blank.slot[:], blank.first_token[:], blank.nodes[:] = spec.limits.max_num_seqs, -1, -1
    return packed


def pack_outcome(
    spec: StepSpec, plan: StepPlan, result: StepResult, roots: list[int], num_rows: int
) -> np.ndarray:
    """`roots` has -1 for a row whose sequence has left its slot since."""
    packed, count = blank_outcome(spec, num_rows), len(roots)
    rows, tokens = Outcome.view(spec, packed[:count]), np.array(result.token_ids[:count])
    is_sampled = tokens != NO_TOKEN
    rows.slot[:] = [*plan.decodes, *(chunk.slot for chunk in plan.chunks if chunk.samples)]
    rows.root[:] = roots
    if plan.deferred:
        starts = np.cumsum([0, *plan.decodes.values()])[:-1]
        is_deferred = [slot in plan.deferred for slot in plan.decodes]
        rows.first_token[: len(starts)] = np.where(is_deferred, starts, -1)
    nodes = 0 if result.nodes is None else result.nodes[:count]
    rows.nodes[:, : tokens.shape[1]] = np.where(is_sampled, nodes, -1)
    if result.next_trees is not None:
        rows.next_tokens[:], rows.next_parents[:] = result.next_trees[:count].swapaxes(0, 1)
    rows.next_tokens[:, 0] = tokens[np.arange(count), is_sampled.sum(1) - 1].clip(0)
    packed[:count][rows.root < 0] = blank_outcome(spec, 1)
    return packed


def follow(spec: StepSpec, state: State, packed: jax.Array) -> State:
    slot, root, first_token, nodes, next_tokens, next_parents = Outcome.view(spec, packed)
    num_tokens = (nodes >= 0).sum(1, dtype=jnp.int32)
    state = state._replace(
        length=state.length.at[slot].set(root + num_tokens, mode="drop"),
        node_tokens=state.node_tokens.at[slot].set(next_tokens, mode="drop"),
    )
    if state.trees:
        state = with_trees(spec, state, slot, next_parents.at[:, 0].set(-1))
    if len(spec.tree) > 1:
        path = AcceptedPath(nodes, nodes, None, num_tokens)  # only the last stage keeps tokens
        state = compact_accepted(spec, state, path, slot, root)
    return commit_paths(spec, state, slot, first_token, nodes) if state.states else state
