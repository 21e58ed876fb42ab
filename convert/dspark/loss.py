"""The drafter's loss, and which drafts are right. Logits exist for one chunk of slots at a time."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from convert.dspark.batches import Batch
from convert.dspark.forward import Slots, at_columns, block_states, draft_logits, model_states
from jaxllm.layers.context import TrainingContext
from jaxllm.models.logprobs import CHUNK_TOKENS
from jaxllm.models.model import Model
from jaxllm.speculative.networks.dflash import DFlash

# The L1 distance is what acceptance depends on, but it has no gradient for tokens that the drafter
# finds unlikely.
_CROSS_ENTROPY, _L1 = 0.5, 0.5
_DECAY_SLOTS = 4  # slot k weighs exp(-k / this)
_MARKOV = nnx.Any(nnx.PathContains("markov_in"), nnx.PathContains("markov_out"))


def loss_and_gradient(
    to_network: Callable[[DFlash], DFlash], weights: DFlash, model: Model, batch: Batch
) -> tuple[jax.Array, DFlash]:
    """`to_network` makes the network that runs from the master weights.

    Each chunk is differentiated while its logits exist, so none are computed twice.
    """
    config = weights.config
    taps, final = model_states(model, batch, config.taps)
    slots = Slots.of(batch, config.block_size)
    share = slots.is_labelled * jnp.exp(-jnp.arange(config.block_size) / _DECAY_SLOTS)
    graph, _, *rest = nnx.split(weights, _MARKOV, ...)

    def backbone(weights: DFlash) -> tuple[Any, jax.Array]:
        hidden = block_states(to_network(weights), model, batch, taps)
        return nnx.state(weights, _MARKOV), _in_chunks(hidden)

    def chunk_loss(markov: Any, hidden: jax.Array, *given: jax.Array) -> jax.Array:
        final, previous, share = given
        logits = draft_logits(to_network(nnx.merge(graph, markov, *rest)), model, hidden, previous)
        logprobs = jax.nn.log_softmax(logits)
        wanted = jax.nn.softmax(model.logits(final, TrainingContext()))
        terms = _L1 * jnp.abs(jnp.exp(logprobs) - wanted) - _CROSS_ENTROPY * wanted * logprobs
        return (terms.sum(-1) * share).sum()

    def add_chunk(sums: Any, chunk: Any) -> tuple[Any, jax.Array]:
        loss, (of_markov, of_hidden) = jax.value_and_grad(chunk_loss, (0, 1))(markov, *chunk)
        return jax.tree.map(jnp.add, sums, (loss, of_markov)), of_hidden

    (markov, hidden), pull_back = jax.vjp(backbone, weights)
    given = at_columns(final, slots.columns), slots.previous, share / share.sum()
    zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, markov)
    (loss, of_markov), of_hidden = jax.lax.scan(add_chunk, zeros, (hidden, *map(_in_chunks, given)))
    return loss, pull_back((of_markov, of_hidden))[0]


def are_right(model: Model, network: DFlash, batch: Batch) -> jax.Array:
    """Returns `[rows, anchors, block]`: whether each slot's likeliest token is the text's, given
    the text's token before it."""
    slots = Slots.of(batch, network.config.block_size)
    hidden = block_states(network, model, batch, model_states(model, batch, network.config.taps)[0])
    drafts = jax.lax.map(
        lambda chunk: draft_logits(network, model, *chunk).argmax(-1),
        (_in_chunks(hidden), _in_chunks(slots.previous)),
    )
    drafts = drafts.reshape(-1)[: slots.labels.size].reshape(slots.labels.shape)
    return (drafts == slots.labels) & slots.is_labelled


def _in_chunks(x: jax.Array) -> jax.Array:
    """Maps `[rows, anchors, block, ...]` to `[chunks, slots, ...]`, padded with zeros."""
    size, rest = math.prod(x.shape[:3]), x.shape[3:]
    count = -(-size // CHUNK_TOKENS)
    padded = jnp.pad(x.reshape(size, *rest), [(0, -size % count)] + [(0, 0)] * len(rest))
    return padded.reshape(count, -1, *rest)
