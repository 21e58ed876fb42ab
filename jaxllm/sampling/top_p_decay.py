"""Top-p decay: p shrinks after each token, down to a floor, until a reset token restores it.

A slot stores only its *decay start*, the position at which p last had its initial value. The p of
any later position, a draft token's too, follows from that.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.sampling.penalties import Drafted
from jaxllm.sampling_params import SamplingParams


class TopPDecay(NamedTuple):
    """The fields of `SamplingParams` with these names, one value for each batch row."""

    top_p_decay: jax.Array
    top_p_min: jax.Array
    top_p_reset_id: jax.Array  # -1: none


def decay_settings(params: SamplingParams) -> dict[str, float]:
    """Returns the values of `TopPDecay` that a request sets."""
    given = {name: getattr(params, name) for name in TopPDecay._fields}
    return {name: value for name, value in given.items() if value is not None}


def initial_decay_start(
    params: SamplingParams, token_ids: Sequence[int], prompt_length: int
) -> np.ndarray:
    """Computes the decay start of a sequence that is admitted, or resumed after preemption."""
    resets = np.flatnonzero(np.array(token_ids) == params.top_p_reset_id) + 1
    return np.array([resets.max(initial=prompt_length)], np.int32)


def latest_decay_start(start: jax.Array, drafted: Drafted, decay: TopPDecay) -> jax.Array:
    """Moves the decay start past the last reset token in `drafted`."""
    is_reset = drafted.token_ids == decay.top_p_reset_id[:, None]
    return jnp.maximum(start, jnp.where(is_reset, drafted.positions + 1, 0).max(-1))


def decayed_top_p(top_p: jax.Array, num_tokens: jax.Array, decay: TopPDecay) -> jax.Array:
    """Returns p at `num_tokens` after the decay start."""
    decayed = jnp.maximum(top_p * decay.top_p_decay ** num_tokens.astype(float), decay.top_p_min)
    return jnp.where((decay.top_p_decay < 1) & (num_tokens > 0), decayed, top_p)
