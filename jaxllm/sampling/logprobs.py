"""Log-probabilities under the raw model, or after logits processors, temperature and top-k."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.sampling.sampler import FindThreshold
from jaxllm.sampling_params import MAX_LOGPROBS
from jaxllm.scheduler.plan import Logprobs
from pallas_kernels.target import Target
from pallas_kernels.top_k import top_k


class LogprobSettings(NamedTuple):
    """How each batch row's log-probabilities are computed. The sampler's settings will not do: a
    greedy row has none there."""

    logprobs: jax.Array  # the number of alternatives; -1: no scores at all
    score_temperature: jax.Array  # 0: the raw model's scores
    score_top_k: jax.Array  # 0: all; 1: the sampled token alone, even in a tie


def score(
    raw: jax.Array,
    token: jax.Array,
    wanted: jax.Array,
    target: Target,
    process: Callable[[jax.Array], jax.Array] | None = None,
) -> Logprobs[jax.Array]:
    """Computes each token's log-probability and rank, and the top alternatives. `wanted` is each
    row's number of alternatives, or -1 for no scores at all.

    What no row wants is not computed, and comes back as zeros.
    """
    rows, vocab = raw.shape
    count = min(MAX_LOGPROBS, vocab)
    no_top = jnp.zeros((rows, count), jnp.float32), jnp.zeros((rows, count), jnp.int32)

    def compute() -> Logprobs[jax.Array]:
        logits = process(raw) if process else raw
        peak = logits.max(-1, keepdims=True)
        log_total = jnp.log(jnp.exp(logits - peak).sum(-1, keepdims=True))
        chosen = jnp.take_along_axis(logits, token[:, None], axis=-1, mode="clip")
        top, top_ids = lax.cond(
            (wanted > 0).any(), lambda: top_k(logits, count, target)[:2], lambda: no_top
        )
        rank = 1 + (logits > chosen).sum(-1, dtype=jnp.int32)
        return Logprobs((chosen - peak - log_total)[:, 0], rank, top_ids, top - peak - log_total)

    nothing = Logprobs(no_top[0][:, 0], no_top[1][:, 0], no_top[1], no_top[0])
    return lax.cond((wanted >= 0).any(), compute, lambda: nothing)


def pack_logprobs(scores: Logprobs[jax.Array]) -> jax.Array:
    """Joins the fields' bits in one int32 array, since every copy to the host slows a step."""
    fields = scores.logprob[..., None], scores.rank[..., None], *scores[2:]
    return jnp.concatenate([lax.bitcast_convert_type(x, jnp.int32) for x in fields], axis=-1)


def unpack_logprobs(packed: np.ndarray) -> Logprobs[np.ndarray]:
    floats, middle = packed.view(np.float32), 1 + packed.shape[-1] // 2
    return Logprobs(floats[..., 0], packed[..., 1], packed[..., 2:middle], floats[..., middle:])


def processed(
    raw: jax.Array,
    allowed: jax.Array,
    token: jax.Array,
    settings: LogprobSettings,
    topk_topp_threshold: FindThreshold,
) -> jax.Array:
    """Returns the logits that each row is scored by. `allowed` is `raw` after its processors."""
    _, temperature, k = settings
    is_processed = temperature > 0

    def apply() -> jax.Array:
        one = jnp.ones_like(temperature)
        threshold = topk_topp_threshold(allowed, one, jnp.where(k > 1, k, 0), one)
        is_sampled = jnp.arange(raw.shape[1])[None] == token[:, None]
        is_kept = jnp.where(k[:, None] == 1, is_sampled, allowed >= threshold[:, None])
        # Relative to the best, or a large bias over a small temperature would lose all digits.
        below_best = allowed - allowed.max(-1, keepdims=True)
        scaled = below_best / jnp.where(is_processed, temperature, one)[:, None]
        return jnp.where(is_processed[:, None], jnp.where(is_kept, scaled, -jnp.inf), raw)

    return lax.cond(is_processed.any(), apply, lambda: raw)
