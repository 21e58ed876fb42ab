"""Samples one token for each row of logits, with that row's own settings."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# `pallas_kernels.topk_topp.topk_topp_threshold`, bound to its devices.
type FindThreshold = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


class Settings(NamedTuple):
    """The sampling settings, one value for each batch row."""

    temperature: jax.Array  # 0: greedy
    top_k: jax.Array  # 0: all
    top_p: jax.Array
    min_p: jax.Array
    noise_key: jax.Array  # [rows, 2] uint32


def sample(
    logits: jax.Array,
    position: jax.Array,
    settings: Settings,
    topk_topp_threshold: FindThreshold | None,
) -> jax.Array:
    """Samples by Gumbel-max from float32 `[rows, vocab]`. `position` is that of the new token.

    The noise depends on the row's key and the position alone, never on the step or the batch. So a
    request samples the same tokens in any batch, and with or without speculative decoding.
    """
    is_random = settings.temperature > 0
    temperature = jnp.where(is_random, settings.temperature, 1.0)
    scaled = (logits - logits.max(-1, keepdims=True)) / temperature[:, None]
    noise = jnp.where(is_random[:, None], gumbel_noise(settings, position, logits.shape[1]), 0.0)
    is_kept = kept_tokens(
        logits, scaled, settings._replace(temperature=temperature), topk_topp_threshold
    )
    return lax.argmax(jnp.where(is_kept, scaled + noise, -jnp.inf), 1, jnp.int32)


def gumbel_noise(settings: Settings, position: jax.Array, vocab_size: int) -> jax.Array:
    """Returns each row's noise `[rows, vocab]` for the token at its position."""

    def gumbel(key_data: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key_data, impl="threefry2x32"), position)
        return jax.random.gumbel(key, (vocab_size,), jnp.float32)

    return jax.vmap(gumbel)(settings.noise_key, position)


def kept_tokens(
    logits: jax.Array,
    scaled: jax.Array,
    settings: Settings,
    topk_topp_threshold: FindThreshold | None,
) -> jax.Array:
    """Marks the tokens that pass top-k, then top-p, then min-p. Ties pass or fail together.

    `scaled` is the logits less their maximum, over the temperature. With no function for the
    threshold, no row may have top-k or top-p.
    """
    is_kept = scaled >= jnp.log(settings.min_p)[:, None]
    if topk_topp_threshold is None:
        return is_kept
    threshold = topk_topp_threshold(logits, settings.temperature, settings.top_k, settings.top_p)
    return is_kept & (logits >= threshold[:, None])
