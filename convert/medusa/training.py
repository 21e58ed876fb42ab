"""Trains the heads. Each learns by cross-entropy, and the model stays frozen."""

import math
from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from convert.medusa.features import NO_LABEL, Batch, Features
from convert.medusa.settings import TrainingSettings
from convert.training.corpus import Example
from convert.training.loop import fit
from convert.training.packing import in_groups
from convert.training.storage import Run
from jaxllm.layers.context import TrainingContext
from jaxllm.layers.sharding import Placement
from jaxllm.models.model import Model
from jaxllm.speculative.medusa.heads import Heads, HeadsShape


def train(
    features: Features,
    examples: list[Example],
    settings: TrainingSettings,
    placement: Placement,
    run: Run,
) -> Heads:
    rng, size = np.random.default_rng(settings.seed), settings.batch_size
    orders = (rng.permutation(len(examples)) for _ in range(settings.epochs))
    groups = [group for order in orders for group in in_groups([examples[i] for i in order])]
    steps = [-(-sum(example.num_targets for example in group) // size) for group in groups]

    def batches(index: int) -> Iterator[Batch]:
        batch = features(groups[index])
        order = np.random.default_rng([settings.seed, index]).permutation(len(batch.labels))
        return batch.pieces(size, order)

    model = features.model
    heads = _fresh_heads(model, settings, replace(placement, dtype="float32"))
    rate = settings.learning_rate or 0.064 / math.sqrt(model.config.hidden_size)
    heads = fit(model, heads, jax.value_and_grad(_loss), batches, steps, rate, run)
    return jax.tree.map(lambda x: x.astype(placement.dtype), heads)


def _fresh_heads(model: Model, settings: TrainingSettings, placement: Placement) -> Heads:
    """Makes heads that start as the model's own: blocks of zeros, and the model's projection."""
    count, config = settings.num_heads, model.config
    shape = HeadsShape(
        count, settings.num_blocks, count * settings.own_projections, config.vocab_size
    )
    heads = jax.tree.map(
        lambda like: jnp.zeros(like.shape, like.dtype, device=like.sharding),
        Heads(shape, config.hidden_size, placement),
    )
    if heads.projection is not None:
        heads.projection.set_value(heads.projection[...] + model.projection)
    return heads


def _loss(heads: Heads, model: Model, batch: Batch) -> jax.Array:
    logits, labels = heads(jnp.asarray(batch.hidden), model, TrainingContext()), batch.labels.T
    # A mask rather than a gather, whose gradient would be a scatter into all the logits.
    is_label = jnp.arange(logits.shape[-1]) == labels[..., None]
    losses = jax.nn.logsumexp(logits, -1) - jnp.where(is_label, logits, 0).sum(-1)
    return jnp.where(labels == NO_LABEL, 0, losses).mean()
