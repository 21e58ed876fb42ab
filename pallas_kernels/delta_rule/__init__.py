"""The gated delta rule, which is Gated DeltaNet's recurrence, over a ragged batch.

A value head has a float32 state `S`, `[value size, key size]`. A token decays it, writes what it
lacks of the token's value, and reads it:

    S *= exp(log_decay);  delta = beta * (v - S k);  S += outer(delta, k);  output = S q

States lie in a pool, `[layers, states, key heads, group, value size, key size]`. A draft tree
changes none. Its nodes log their updates, and `commit` later applies those that were accepted.
"""

from typing import Any

import jax

from pallas_kernels.delta_rule import reference
from pallas_kernels.delta_rule.operands import NO_STATE, Commits, DeltaInputs, StatePlan, Updates
from pallas_kernels.target import Target

__all__ = ["NO_STATE", "Commits", "DeltaInputs", "StatePlan", "Updates", "commit", "delta_rule"]


def delta_rule(
    inputs: DeltaInputs,
    states: jax.Array,
    log: Updates,
    layer: jax.Array,
    plan: StatePlan,
    target: Target,
) -> tuple[jax.Array, jax.Array, Updates]:
    """Returns outputs like `inputs.v`, the pool and the log. Padding's outputs may be anything.

    No row may write a state that another row reads.
    """
    return _backend(target).delta_rule(inputs, states, log, layer, plan, target)


def commit(states: jax.Array, log: Updates, commits: Commits, target: Target) -> jax.Array:
    """Applies logged updates to their states, in every layer."""
    return _backend(target).commit(states, log, commits, target)


def _backend(target: Target) -> Any:
    if not target.uses_triton:
        return reference
    from pallas_kernels.delta_rule import triton_launch

    return triton_launch
