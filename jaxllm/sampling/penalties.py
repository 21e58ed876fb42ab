"""What a request does to its logits before a token is drawn: bias, penalties, bans and masks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

# A *mark* says what a sequence knows of one token: two flags, and above them a count.
IN_PROMPT, IS_END, ONCE = 1, 2, 4


class Penalties(NamedTuple):
    """One value for each row."""

    has_tables: jax.Array  # if not, the row's `PenaltyTables` are an earlier sequence's
    repetition: jax.Array
    presence: jax.Array
    frequency: jax.Array
    min_length: jax.Array  # the first position at which an end token may stand
    top_p_decay: jax.Array
    top_p_min: jax.Array
    top_p_reset_id: jax.Array  # -1: none


class PenaltyTables[Array](NamedTuple):
    """One row for each slot. The host fills it when a sequence moves in, and steps keep it up."""

    marks: Array  # [slots, vocab] int32
    bias: Array  # [slots, vocab]; -inf bans
    decay_start: Array  # [slots] the position at which top-p last had its first value


class Drafted(NamedTuple):
    """The tokens that a walk has passed, which the tables do not hold yet."""

    token_ids: jax.Array  # [rows, any]; past the vocabulary where there is none
    positions: jax.Array


def apply_penalties(
    logits: jax.Array,
    position: jax.Array,
    penalties: Penalties,
    marks: jax.Array,
    bias: jax.Array,
    mask: jax.Array,
) -> jax.Array:
    """`logits`, `marks` and `bias` are `[rows, vocab]`, and `mask` has a bit for each token."""
    column = Penalties(*(value[:, None] for value in penalties))
    marks = jnp.where(column.has_tables, marks, 0)
    logits += jnp.where(column.has_tables, bias, 0.0)
    count = marks // ONCE
    lowered = jnp.where(logits < 0, logits * column.repetition, logits / column.repetition)
    logits = jnp.where(marks & ~IS_END, lowered, logits)
    logits -= column.presence * (count > 0) + column.frequency * count

    bits = mask[:, :, None] >> jnp.arange(32, dtype=jnp.int32) & 1
    logits = jnp.where(bits.reshape(len(mask), -1)[:, : logits.shape[1]], logits, -jnp.inf)
    is_early_end = (marks & IS_END > 0) & (position[:, None] < column.min_length)
    going_on = jnp.where(is_early_end, -jnp.inf, logits)
    # Where a grammar allows nothing else, an early end is better than none.
    return jnp.where(going_on.max(-1, keepdims=True) > -jnp.inf, going_on, logits)


def count(marks: jax.Array, row: jax.Array, token_ids: jax.Array) -> jax.Array:
    """Add `token_ids[i]` to row `row[i]`. What lies outside `marks` is left out."""
    return marks.at[row[:, None], token_ids].add(ONCE, mode="drop")


def latest_decay_start(start: jax.Array, drafted: Drafted, penalties: Penalties) -> jax.Array:
    is_reset = drafted.token_ids == penalties.top_p_reset_id[:, None]
    return jnp.maximum(start, jnp.where(is_reset, drafted.positions + 1, 0).max(-1))


def decayed_top_p(top_p: jax.Array, num_tokens: jax.Array, penalties: Penalties) -> jax.Array:
    """Top-p at `num_tokens` after it last had its first value."""
    decayed = jnp.maximum(
        top_p * penalties.top_p_decay ** num_tokens.astype(float), penalties.top_p_min
    )
    return jnp.where((penalties.top_p_decay < 1) & (num_tokens > 0), decayed, top_p)
