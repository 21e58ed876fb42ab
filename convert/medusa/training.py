"""The training loop. Each head learns by cross-entropy, and the model stays frozen."""

import logging
import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

from convert.medusa.corpus import Example
from convert.medusa.features import NO_LABEL, Batch, Features, in_groups
from convert.medusa.settings import TrainingSettings
from convert.medusa.storage import Run
from jaxllm.cli.log import pace
from jaxllm.errors import ConfigError
from jaxllm.layers.context import TrainingContext
from jaxllm.layers.sharding import Placement, sharding
from jaxllm.models.model import Model
from jaxllm.speculative.medusa.heads import Heads, HeadsShape

_log = logging.getLogger("jaxllm.medusa")
_SAVE_SECONDS = 30.0


def train(
    features: Features,
    examples: list[Example],
    settings: TrainingSettings,
    placement: Placement,
    run: Run,
) -> Heads:
    """Trains the heads. A resumed run takes the same steps as one that was never interrupted."""
    rng, size = np.random.default_rng(settings.seed), settings.batch_size
    orders = (rng.permutation(len(examples)) for _ in range(settings.epochs))
    groups = [group for order in orders for group in in_groups([examples[i] for i in order])]
    steps = [-(-sum(example.num_targets for example in group) // size) for group in groups]
    optimizer = _optimizer(settings, features.model.config.hidden_size, sum(steps))

    heads = _fresh_heads(features.model, settings, replace(placement, dtype="float32"))
    state = heads, optimizer.init(heads)
    # Optax leaves its counters on no device in particular, which would compile the step twice.
    whole = sharding(placement.mesh)
    state = jax.tree.map(lambda x: x if x.ndim else jax.device_put(x, whole), state)
    num_done, state = run.load_state(state)

    def update(model: Model, state: Any, batch: Batch) -> tuple[Any, jax.Array]:
        heads, moments = state
        loss, gradient = jax.value_and_grad(_loss)(heads, model, batch)
        changes, moments = optimizer.update(gradient, moments, heads)
        return (optax.apply_updates(heads, changes), moments), loss

    step, saved_at = features.jit(update, donate_argnums=1), time.monotonic()
    if num_done:
        _log.info("Resuming at step %d of %d", sum(steps[:num_done]), sum(steps))
    with tqdm(desc="Training", total=sum(steps), initial=sum(steps[:num_done]), **pace()) as bar:
        for index, group in enumerate(groups[num_done:], num_done):
            batch = features(group)
            order = np.random.default_rng([settings.seed, index]).permutation(len(batch.labels))
            losses = []
            for piece in batch.pieces(size, order):
                state, loss = step(state, piece)
                losses.append(loss)
                jax.block_until_ready(losses[-4:][0])  # so the bar does not run ahead
                bar.update()
            if not math.isfinite(mean_loss := np.mean(jax.device_get(losses))):
                run.drop_state()  # it leads here again, and would bind the run to its settings
                raise ConfigError("the loss is not finite; try a lower --learning-rate")
            bar.set_postfix(loss=f"{mean_loss:.3f}", refresh=False)
            if time.monotonic() - saved_at >= _SAVE_SECONDS:
                run.save_state(index + 1, state)
                saved_at = time.monotonic()
    # If the heads cannot be written, the next run starts here. A disk with no room for this state
    # may still have room for them.
    with suppress(ConfigError):
        run.save_state(len(groups), state)
    return jax.tree.map(lambda x: x.astype(placement.dtype), state[0])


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


def _optimizer(settings: TrainingSettings, hidden_size: int, num_steps: int) -> Any:
    peak = settings.learning_rate or 0.064 / math.sqrt(hidden_size)
    schedule = optax.warmup_cosine_decay_schedule(peak / 20, peak, num_steps // 20, num_steps)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.99))


def _loss(heads: Heads, model: Model, batch: Batch) -> jax.Array:
    logits, labels = heads(jnp.asarray(batch.hidden), model, TrainingContext()), batch.labels.T
    # A mask rather than a gather, whose gradient would be a scatter into all the logits.
    is_label = jnp.arange(logits.shape[-1]) == labels[..., None]
    losses = jax.nn.logsumexp(logits, -1) - jnp.where(is_label, logits, 0).sum(-1)
    return jnp.where(labels == NO_LABEL, 0, losses).mean()
