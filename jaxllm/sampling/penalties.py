"""Applies logit bias, penalties, bans and grammar masks to the logits before sampling."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

# A *mark* packs a sequence's state for one token id: two flag bits, and above them its count.
IN_PROMPT, IS_END, ONCE = 1, 2, 4


class Penalties(NamedTuple):
    """The penalty settings, one value for each batch row."""

    has_tables: jax.Array  # if not, the slot's `PenaltyTables` are stale and must be ignored
    repetition: jax.Array
    presence: jax.Array
    frequency: jax.Array
    min_length: jax.Array  # the first position at which an end token may stand


class PenaltyTables[Array](NamedTuple):
    """The penalty state of each slot. The host writes it at admission, and each step updates it."""

    marks: Array  # [slots, vocab] int32
    bias: Array  # [slots, vocab]; -inf bans
    decay_start: Array  # [slots]; see `top_p_decay`


class Drafted(NamedTuple):
    """Tokens accepted in this step, which `PenaltyTables` does not count yet."""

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
    """Counts `token_ids[i]` in `marks[row[i]]`. Indices out of range are ignored."""
    return marks.at[row[:, None], token_ids].add(ONCE, mode="drop")
