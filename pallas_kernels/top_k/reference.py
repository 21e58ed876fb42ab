"""Top-k in `jax.numpy`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

BLOCK = 128


class TopK(NamedTuple):
    values: jax.Array  # [rows, count], best first
    ids: jax.Array
    normalizer: jax.Array  # [rows, 1] the log-sum-exp of the whole row


def top_k(logits: jax.Array, count: int) -> TopK:
    rows, vocab = logits.shape
    ranked = jnp.where(jnp.isnan(logits), jnp.inf, logits)
    padded = jnp.pad(ranked, ((0, 0), (0, -vocab % BLOCK)), constant_values=-jnp.inf)
    blocks, each = padded.reshape(rows, -1, BLOCK), jnp.arange(rows)[:, None]
    best = jnp.sort(lax.top_k(blocks.max(-1), min(count, blocks.shape[1]))[1])
    at = lax.top_k(blocks[each, best].reshape(rows, -1), count)[1]
    ids = best[each, at // BLOCK] * BLOCK + at % BLOCK
    return TopK(logits[each, ids], ids, jax.nn.logsumexp(logits, 1, keepdims=True))
