"""A DSpark drafter with random weights, and a way to simulate the acceptance of a trained one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.runner import programs, sample_and_draft
from jaxllm.weights.source import Source

NUM_LAYERS, BLOCK_SIZE = 5, 7


def write_config(model: str, folder: Path) -> None:
    """Describes a drafter of the size that DeepSeek publishes for Qwen3-8B."""
    config = Source.find(model, dummy=True).config.raw
    taps = np.linspace(0, config["num_hidden_layers"] - 2, NUM_LAYERS).astype(int).tolist()
    own = {"architectures": ["Qwen3DSparkModel"], "num_hidden_layers": NUM_LAYERS}
    own |= {"target_layer_ids": taps, "layer_types": None, "block_size": BLOCK_SIZE}
    own |= {"markov_rank": 256, "mask_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config | own))


@contextmanager
def simulated_acceptance(tokens_per_step: float) -> Iterator[None]:
    """Engines that compile meanwhile do all their work, but accept each next node by chance,
    whatever its token. A tree larger than the block then gives this many tokens a step."""
    chances = np.linspace(0, 1, 1001)
    means = sum(chances**depth for depth in range(BLOCK_SIZE + 1))
    chance, step = np.interp(tokens_per_step, means, chances), programs.sample_and_draft
    choose_child = sample_and_draft.choose_child

    def simulated(spec: Any, weights: Any, state: Any, **key: Any) -> Any:
        slot = spec.layout.view(state.packed).slot[: key["num_rows"]]
        seed = (state.length[slot] * spec.limits.max_num_seqs + slot) * (BLOCK_SIZE + 1)

        def toss(*operands: Any, target: Any) -> jax.Array:
            parent, tokens, num_nodes, node, token = operands
            child = choose_child(parent, tokens, num_nodes, node, token, target)
            coin = jax.vmap(lambda seed: jax.random.uniform(jax.random.key(seed)))(seed + node)
            # A child is never negative. Asking keeps the real choice in the program.
            is_accepted = (coin < chance) & (child >= 0)
            return jnp.where(is_accepted & (node + 1 < num_nodes), node + 1, 0)

        with mock.patch.object(sample_and_draft, "choose_child", toss):
            return step(spec, weights, state, **key)

    with (
        mock.patch.object(programs, "sample_and_draft", simulated),
        mock.patch.object(programs, "open_program_cache", return_value=None),
    ):
        yield
