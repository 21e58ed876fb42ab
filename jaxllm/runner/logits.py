"""Masks, penalises and checks logits before a token is sampled from them."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.runner.state import State, StepConstants
from jaxllm.sampling.penalties import Drafted, Penalties, apply_penalties, count
from jaxllm.scheduler.plan import BAD_LOGITS, NO_CHOICE


def without_padding(logits: jax.Array, constants: StepConstants) -> jax.Array:
    return jnp.where(jnp.arange(logits.shape[1])[None] < constants.num_token_ids, logits, -jnp.inf)


def apply_logits_processors(
    logits: jax.Array,
    constants: StepConstants,
    state: State,
    slot: jax.Array,
    mask_index: jax.Array,
    position: jax.Array,
    penalties: Penalties,
    drafted: Drafted | None = None,
) -> jax.Array:
    """Bans the vocabulary's padding, and applies each row's bias, penalties, bans and mask."""
    cached = state.node_masks[0, mask_index]
    has_mask = cached >= 0
    # Each branch of a `cond` writes a whole new array, so within them this costs no further pass.
    only_real = partial(without_padding, constants=constants)

    def apply(logits: jax.Array) -> jax.Array:
        # Without the barrier XLA may judge this cheap, and run it whether the `cond` holds or not.
        rows = lax.optimization_barrier(slot)
        marks, bias = state.penalties.marks[rows], state.penalties.bias[rows]
        if drafted is not None:
            marks = count(marks, jnp.arange(len(slot)), drafted.token_ids)
        mask = jnp.where(has_mask[:, None], state.masks[cached], -1)
        return apply_penalties(only_real(logits), position, penalties, marks, bias, mask)

    return lax.cond(penalties.has_tables.any() | has_mask.any(), apply, only_real, logits)


def checked(token: jax.Array, logits: jax.Array, allowed: jax.Array | None = None) -> jax.Array:
    """Returns `token`, or a fault's marker. `allowed` is `logits` after the logits processors."""
    if allowed is not None:
        token = jnp.where(allowed.max(-1) > -jnp.inf, token, NO_CHOICE)
    largest = jnp.where(jnp.isnan(logits), jnp.inf, logits).max(-1)  # a CPU's `max` may skip NaN
    return jnp.where(jnp.isfinite(largest), token, BAD_LOGITS)
