"""Draws one token for each row of logits, with that row's own settings."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.decoding.threshold import ordered_bits, threshold_for_mass


class Settings(NamedTuple):
    """One value for each row."""

    temperature: jax.Array  # 0: greedy
    top_k: jax.Array  # 0: all
    top_p: jax.Array
    min_p: jax.Array
    noise_key: jax.Array  # [rows, 2] uint32


def sample(logits: jax.Array, position: jax.Array, settings: Settings) -> jax.Array:
    """`logits` is float32 `[rows, vocab]`; `position` is that of the token to draw.

    The noise depends on the row's key and the position alone, never on the step or the batch. So
    a request draws the same tokens in any company, and with or without drafts.
    """
    is_random = settings.temperature > 0
    temperature = jnp.where(is_random, settings.temperature, 1.0)
    scaled = (logits - logits.max(-1, keepdims=True)) / temperature[:, None]

    def gumbel(key_data: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key_data, impl="threefry2x32"), position)
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32)

    noise = jnp.where(is_random[:, None], jax.vmap(gumbel)(settings.noise_key, position), 0.0)
    scores = jnp.where(kept_tokens(logits, scaled, settings), scaled + noise, -jnp.inf)
    return lax.argmax(scores, 1, jnp.int32)


def kept_tokens(logits: jax.Array, scaled: jax.Array, settings: Settings) -> jax.Array:
    """The tokens that pass top-k, then top-p, then min-p. Equal logits pass or fail together.

    `scaled` is the logits less their maximum, over the temperature.
    """
    keys = ordered_bits(logits)
    uses_top_k, uses_top_p = settings.top_k > 0, settings.top_p < 1

    def by_count(floor: jax.Array) -> jax.Array:
        found = threshold_for_mass(keys, jnp.ones_like(logits), settings.top_k)
        return jnp.where(uses_top_k, found, floor)

    def by_probability(floor: jax.Array) -> jax.Array:
        mass = jnp.where(keys >= floor[:, None], jnp.exp(scaled), 0.0)
        found = threshold_for_mass(keys, mass, settings.top_p * mass.sum(-1))
        return jnp.where(uses_top_p, jnp.maximum(found, floor), floor)

    floor = jnp.zeros(len(logits), jnp.uint32)
    floor = lax.cond(uses_top_k.any(), by_count, lambda floor: floor, floor)
    floor = lax.cond(uses_top_p.any(), by_probability, lambda floor: floor, floor)
    return (keys >= floor[:, None]) & (scaled >= jnp.log(settings.min_p)[:, None])
