"""Log-probabilities of given tokens, from one chunk of logits at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

# How many tokens a device has logits for at once. With fewer, reading the output projection and
# adding up its gradient for each chunk would take longer than the matmuls.
CHUNK_TOKENS = 1024


class Texts(NamedTuple):
    """The arguments of `Model.logprobs`. All are `[..., tokens]`."""

    token_ids: jax.Array
    positions: jax.Array
    segment_ids: jax.Array | None
    experts: jax.Array | None  # and then `[layers, top-k]`
    temperature: jax.Array


class Scorer(Protocol):
    """Computes log-probabilities as an engine does, with no derivative."""

    @property
    def num_token_ids(self) -> int:
        """The tokenizer's. The sampler bans higher ids."""

    def __call__(self, model: Any, texts: Texts) -> tuple[jax.Array, jax.Array | None]:
        """Also returns the experts that the tokens took."""


@jax.custom_jvp
def with_derivative_of(value: jax.Array, twin: jax.Array) -> jax.Array:
    """Returns `value`. Under `jit`, `twin` is computed only if there is a derivative to take."""
    return value


with_derivative_of.defjvp(lambda primals, tangents: (with_derivative_of(*primals), tangents[1]))


def tempered(logits: jax.Array, temperature: jax.Array, num_token_ids: int) -> jax.Array:
    """Returns the logits that the sampler scores by. At a temperature of 1, no id is banned."""
    ids, temperature = (
        lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1),
        temperature[..., None],
    )
    is_allowed = (ids < num_token_ids) | (temperature == 1)
    best = lax.stop_gradient(logits).max(-1, keepdims=True, where=is_allowed, initial=-jnp.inf)
    return jnp.where(is_allowed, (logits - best) / temperature, -jnp.inf)


def chunked_logprobs(
    logits_of: Callable[[jax.Array], jax.Array],
    hidden: jax.Array,
    targets: jax.Array,
    temperature: jax.Array,
    num_token_ids: int | None = None,
) -> jax.Array:
    """Returns `log_softmax(logits_of(hidden) / temperature)` at `targets`, which is `[..., tokens]`
    like `temperature`. The backward pass computes each chunk's logits again. With
    `num_token_ids`, the logits are `tempered`.

    A chunk takes the same tokens of every row, so a batch that is sharded stays so.
    """

    def score(chunk: tuple[jax.Array, ...]) -> jax.Array:
        hidden, targets, temperature = chunk
        if num_token_ids is None:
            logits = logits_of(hidden) / temperature[..., None]
        else:
            logits = tempered(logits_of(hidden), temperature, num_token_ids)
        # Unlike a gather, a masked sum needs no more than a device's own share of the vocabulary.
        is_target = (
            lax.broadcasted_iota(jnp.int32, logits.shape, targets.ndim) == targets[..., None]
        )
        return jnp.where(is_target, logits, 0).sum(-1) - jax.nn.logsumexp(logits, -1)

    *batch, length = targets.shape
    axis, mesh = len(batch), jax.typeof(hidden).sharding.mesh
    num_devices = math.prod(mesh.shape[name] for name in mesh.auto_axes)
    rows_per_device = -(-math.prod(batch) // num_devices)
    count = min(length, -(-length * rows_per_device // CHUNK_TOKENS))
    if count <= 1:
        return score((hidden, targets, temperature))
    size = -(-length // count)

    def in_chunks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, -length % size * (i == axis)) for i in range(x.ndim)], "edge")
        return jnp.moveaxis(x.reshape(*batch, -1, size, *x.shape[axis + 1 :]), axis, 0)

    chunks = tuple(map(in_chunks, (hidden, targets, temperature)))
    scores = lax.map(jax.checkpoint(score, prevent_cse=False), chunks)
    return jnp.moveaxis(scores, 0, axis).reshape(*batch, -1)[..., :length]
