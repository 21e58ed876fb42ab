"""The optimizer, and the resumable training loop."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import jax
import numpy as np
import optax
from tqdm import tqdm

from convert.training import frozen
from convert.training.storage import Run
from jaxllm.cli.log import pace
from jaxllm.errors import ConfigError
from jaxllm.layers.sharding import Placement, sharding
from jaxllm.models.model import Model

_log = logging.getLogger("jaxllm.training")
_SAVE_SECONDS = 30.0  # between saves; for a state of more than 1 GB, that many for each GB


def fit[W, B](
    model: Model,
    weights: W,
    loss_and_gradient: Callable[[W, Model, B], tuple[jax.Array, W]],
    batches: Callable[[int], Iterable[B]],
    steps: list[int],
    learning_rate: float,
    run: Run,
) -> W:
    """Trains `weights`, which are donated. `batches(i)` gives the `steps[i]` batches of group i.

    The state is saved between groups. As long as `batches` depends on its argument alone, a resumed
    run takes the same steps as one that was never interrupted.
    """
    optimizer = _optimizer(learning_rate, sum(steps))
    # Optax leaves its counters on no device in particular, which would compile the step twice.
    whole = sharding(Placement.of(model.embedding).mesh)
    state = weights, optimizer.init(weights)
    state = jax.tree.map(lambda x: x if x.ndim else jax.device_put(x, whole), state)
    num_done, state = run.load_state(state)
    interval = _SAVE_SECONDS * max(1, sum(x.nbytes for x in jax.tree.leaves(state)) / 1e9)

    def update(model: Model, state: Any, batch: B) -> tuple[Any, jax.Array]:
        weights, moments = state
        loss, gradient = loss_and_gradient(weights, model, batch)
        changes, moments = optimizer.update(gradient, moments, weights)
        return (optax.apply_updates(weights, changes), moments), loss

    # Left to itself, XLA could shard the new state differently, and the step would compile again.
    layout = jax.tree.map(lambda x: x.sharding, state), whole
    step = frozen.jit(model, update, donate_argnums=1, out_shardings=layout)
    saved_at = time.monotonic()
    if num_done:
        _log.info("Resuming at step %d of %d", sum(steps[:num_done]), sum(steps))
    with tqdm(desc="Training", total=sum(steps), initial=sum(steps[:num_done]), **pace()) as bar:
        for index in range(num_done, len(steps)):
            losses = []
            for batch in batches(index):
                state, loss = step(state, batch)
                losses.append(loss)
                jax.block_until_ready(losses[-4:][0])  # so the bar does not run ahead
                bar.update()
            if not math.isfinite(mean_loss := np.mean(jax.device_get(losses))):
                run.drop_state()  # it leads here again, and would bind the run to its settings
                raise ConfigError("the loss is not finite; try a lower --learning-rate")
            bar.set_postfix(loss=f"{mean_loss:.3f}", refresh=False)
            if time.monotonic() - saved_at >= interval:
                run.save_state(index + 1, state)
                saved_at = time.monotonic()
    # If the result cannot be written, the next run starts here. A disk with no room for this state
    # may still have room for that.
    with suppress(ConfigError):
        run.save_state(len(steps), state)
    return state[0]


def _optimizer(peak: float, num_steps: int) -> Any:
    schedule = optax.warmup_cosine_decay_schedule(peak / 20, peak, num_steps // 20, num_steps)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.99))
