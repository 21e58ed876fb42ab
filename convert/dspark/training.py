"""Trains the drafter with the model frozen, and measures it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from convert.dspark.batches import Batch, Batcher
from convert.dspark.forward import at_columns, model_states
from convert.dspark.initial import fresh_network
from convert.dspark.layout import MOST_ANCHORS
from convert.dspark.loss import are_right, loss_and_gradient
from convert.dspark.settings import TrainingSettings
from convert.training import frozen
from convert.training.corpus import Example
from convert.training.loop import fit
from convert.training.packing import row_width
from convert.training.storage import Run
from jaxllm.cli.log import pace
from jaxllm.layers.sharding import Placement
from jaxllm.models.model import Model
from jaxllm.speculative.networks.dflash import DFlash, DFlashConfig

_TOKENS_PER_ANCHOR = 4  # at which an 8B model and its drafter need about as many FLOPs
_GROUP_STEPS = 16
_MOST_SCORES = 2**22  # anchors times tokens in a row that is measured


def train(
    model: Model,
    config: DFlashConfig,
    examples: list[Example],
    settings: TrainingSettings,
    placement: Placement,
    run: Run,
) -> DFlash:
    """Each epoch packs the examples anew, and draws other anchors."""
    width, rng = row_width(examples), np.random.default_rng(settings.seed)
    num_anchors = min(MOST_ANCHORS, width // _TOKENS_PER_ANCHOR)
    batcher = Batcher(examples, _num_rows(examples, settings.batch_size), width, num_anchors)
    rows = []
    for _ in range(settings.epochs):
        packed = batcher.packed(rng.permutation(len(examples)))
        rows += [packed[index] for index in rng.permutation(len(packed))]
    steps = batcher.by_batch(rows)
    groups = [steps[at : at + _GROUP_STEPS] for at in range(0, len(steps), _GROUP_STEPS)]

    def batches(index: int) -> Iterator[Batch]:
        rng = np.random.default_rng([settings.seed, index])
        for step in groups[index]:
            yield batcher([batcher.with_random_anchors(row, rng) for row in step])

    scale = _tap_scale(model, config, next(batches(0)))
    to_network = partial(_to_network, scale, placement.dtype)
    master = replace(placement, dtype="float32", repeats_kv_heads=False)
    weights = fresh_network(config, model, examples, master, settings.seed)
    assert settings.learning_rate
    objective, sizes = partial(loss_and_gradient, to_network), list(map(len, groups))
    return to_network(fit(model, weights, objective, batches, sizes, settings.learning_rate, run))


def measure(
    model: Model, network: DFlash, examples: list[Example], batch_size: int
) -> dict[str, Any]:
    """Drafts from every token of the examples. A chain's next step starts after what it accepts."""
    width = row_width(examples)
    num_anchors = max(1, min(width, _MOST_SCORES // width))
    batcher = Batcher(examples, _num_rows(examples, batch_size), width, num_anchors)
    packed = batcher.packed(np.arange(len(examples)))
    steps = batcher.by_batch([row for each in packed for row in batcher.with_all_anchors(each)])
    check, found, remaining = frozen.jit(model, are_right), [], []
    for batch in map(batcher, tqdm(steps, "Measuring", **pace())):
        found.append(np.asarray(check(network, batch))[batch.num_after > 0])
        remaining.append(batch.num_after[batch.num_after > 0])
    is_right, num_after = np.concatenate(found), np.concatenate(remaining)

    gains = np.minimum(is_right.cumprod(-1).sum(-1) + 1, num_after)
    at = num_steps = 0
    while at < len(gains):
        at, num_steps = at + gains[at], num_steps + 1
    num_labelled = (np.arange(is_right.shape[1]) < num_after[:, None]).sum(0)
    return {
        "num_measured_tokens": len(gains),
        "accuracy": (is_right.sum(0) / np.maximum(1, num_labelled)).tolist(),
        "tokens_per_step": len(gains) / num_steps,
    }


def _num_rows(examples: list[Example], batch_size: int) -> int:
    num_tokens = min(batch_size, sum(len(example.token_ids) for example in examples))
    return max(1, num_tokens // row_width(examples))


def _tap_scale(model: Model, config: DFlashConfig, batch: Batch) -> np.ndarray:
    """Returns what gives each channel of the taps an RMS of about 1 at the batch's anchors."""

    def at_anchors(model: Model, batch: Batch) -> jax.Array:
        return at_columns(jnp.stack(model_states(model, batch, config.taps)[0], -2), batch.anchors)

    taps = np.asarray(frozen.jit(model, at_anchors)(batch), np.float32)[batch.num_after > 0]
    squares = np.mean(taps**2, axis=0)
    floor = np.median(squares, axis=-1, keepdims=True) / 10 + 1e-12
    return (squares + floor).reshape(-1) ** -0.5


def _to_network(tap_scale: np.ndarray, dtype: Any, weights: DFlash) -> DFlash:
    """The master `fc` is for taps of one scale. Those of a model differ by orders of magnitude
    between layers and channels, and the largest would drown the others under Adam's equal steps."""
    network = jax.tree.map(lambda x: x.astype(dtype), weights)
    network.fc.weight.set_value((weights.fc.weight[...] * tap_scale).astype(dtype))
    return network
