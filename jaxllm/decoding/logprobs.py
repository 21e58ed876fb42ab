"""Log-probabilities under the raw model, before temperature and filters."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.types.params import MAX_LOGPROBS
from jaxllm.types.plan import Scores

_BLOCK = 128


def score(logits: jax.Array, token: jax.Array, wanted: jax.Array) -> Scores[jax.Array]:
    """`wanted` is each row's number of alternatives, or -1 for no scores at all.

    What no row wants is not computed, and comes back as zeros.
    """
    rows, vocab = logits.shape
    count = min(MAX_LOGPROBS, vocab)
    no_top = jnp.zeros((rows, count), jnp.float32), jnp.zeros((rows, count), jnp.int32)

    def compute() -> Scores[jax.Array]:
        normalizer = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        chosen = jnp.take_along_axis(logits, token[:, None], axis=-1, mode="clip")
        top, top_ids = lax.cond((wanted > 0).any(), lambda: top_k(logits, count), lambda: no_top)
        rank = 1 + (logits > chosen).sum(-1, dtype=jnp.int32)
        return Scores((chosen - normalizer)[:, 0], rank, top_ids, top - normalizer)

    nothing = Scores(no_top[0][:, 0], no_top[1][:, 0], no_top[1], no_top[0])
    return lax.cond((wanted >= 0).any(), compute, lambda: nothing)


def top_k(logits: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k` without sorting whole rows: the best entries lie in the best `count` blocks."""
    rows, vocab = logits.shape
    padded = jnp.pad(logits, ((0, 0), (0, -vocab % _BLOCK)), constant_values=-jnp.inf)
    blocks = padded.reshape(rows, -1, _BLOCK)
    _, best = lax.top_k(blocks.max(-1), min(count, blocks.shape[1]))
    values, at = lax.top_k(blocks[jnp.arange(rows)[:, None], best].reshape(rows, -1), count)
    return values, jnp.take_along_axis(best, at // _BLOCK, axis=1) * _BLOCK + at % _BLOCK
