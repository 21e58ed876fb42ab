"""Runs the two commands from start to end. All checks come before the long work begins."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from convert.medusa import corpus, ranks, storage, training
from convert.medusa.corpus import Example
from convert.medusa.features import Features
from convert.medusa.settings import DataSettings, TrainingSettings
from jaxllm.cli.files import check_writable, replacing
from jaxllm.cli.running import leaving_when_interrupted
from jaxllm.config import EngineOptions
from jaxllm.engine.loader import load_without_engine, open_model
from jaxllm.errors import ConfigError, RequestError
from jaxllm.layers.sharding import Placement
from jaxllm.models.model import Model
from jaxllm.speculative.config import Medusa
from jaxllm.speculative.load import load_medusa
from jaxllm.speculative.medusa.drafter import MedusaDrafter
from jaxllm.speculative.medusa.load import find_heads, locate_heads
from jaxllm.speculative.medusa.tree_file import tree_as_json
from jaxllm.speculative.tree import Tree, usual_tree
from jaxllm.weights.source import TREE_FILE

_log = logging.getLogger("jaxllm.medusa")
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 512


@contextmanager
def _explaining_lack_of_memory(flags: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, MemoryError) or "out of memory" in str(error).lower():
            raise ConfigError(f"out of memory; run this again with a lower {flags}") from error
        raise


@leaving_when_interrupted()
@_explaining_lack_of_memory("--batch-size or --max-length")
def train_heads(
    name: str, output: Path, engine: dict[str, Any], data: DataSettings, settings: TrainingSettings
) -> dict[str, Any]:
    _, [placement, *_] = open_model(name, EngineOptions(**engine))
    with storage.reserved(output):
        run = storage.Run(output, name, engine, data, settings)
        examples = corpus.collect(name, engine, data, run)
        kept, held_out = _split(examples, settings.seed)

        # Gradients would underflow in float16.
        dtype = "bfloat16" if placement.dtype == "float16" else placement.dtype
        placement = replace(placement, dtype=dtype)
        model = _load_frozen(name, engine, placement)
        features = Features(model, examples, settings.num_heads)
        heads = training.train(features, kept, settings, placement, run)

        tree = usual_tree().cut(settings.num_heads)
        found = ranks.measure(MedusaDrafter(heads, None, tree), features, held_out)
        file = run.finish(heads, model)
    return _report(found, tree, [len(tree)], "held-out", file) | {
        "num_trained_tokens": sum(example.num_targets for example in kept)
    }


@leaving_when_interrupted()
@_explaining_lack_of_memory("--max-length")
def measure_tree(
    name: str, medusa: Medusa, engine: dict[str, Any], data: DataSettings
) -> dict[str, Any]:
    checkpoint, [placement, *_] = open_model(name, EngineOptions(**engine))
    config = checkpoint.config
    source, file = locate_heads(str(medusa.path))
    if source.repo_id:
        raise ConfigError(
            "the tree is stored beside the heads, so --medusa must name their folder. If "
            f"{source.repo_id} holds heads, get them with: hf download {source.repo_id} "
            "--local-dir FOLDER"
        )
    stored = find_heads(source, file, config).first(medusa.num_heads)
    check_writable(source.folder / TREE_FILE)

    examples = corpus.collect(name, engine, data, None)
    features = Features(_load_frozen(name, engine, placement), examples, stored.shape.num_heads)
    found = ranks.measure(load_medusa(stored, Tree(), config, placement), features, examples)
    tree = ranks.best_tree(found)
    if len(tree) == 1:
        raise ConfigError(f"the heads never guessed right: {medusa.path} does not suit {name}")
    with replacing(source.folder / TREE_FILE) as path:
        path.write_text(tree_as_json(tree, ranks.accuracy(found)))
    sizes = [size for size in (2, 4, 8, 16, 32, 64) if size < len(tree)]
    return _report(found, tree, [*sizes, len(tree)], "measured", source.folder / TREE_FILE)


def _split(examples: list[Example], seed: int) -> tuple[list[Example], list[Example]]:
    """Holds out examples by prompt, so that no answer to a held-out prompt is trained on."""
    prompts = sorted({example.prompt for example in examples})
    if len(prompts) < 2:
        raise RequestError(
            "training needs at least two different prompts or stretches of text, since one is "
            "held out; --max-length sets the length of a stretch"
        )
    count = min(_MOST_HELD_OUT, max(1, round(_HELD_OUT_SHARE * len(prompts))))
    held = {prompts[i] for i in np.random.default_rng(seed).permutation(len(prompts))[:count]}
    kept = [example for example in examples if example.prompt not in held]
    _log.info("Training on %d examples; %d are held out", len(kept), len(examples) - len(kept))
    return kept, [example for example in examples if example.prompt in held]


def _load_frozen(name: str, engine: dict[str, Any], placement: Placement) -> Model:
    gc.collect()  # the engine that wrote the answers must have given its pool back
    names = "quantization", "tensor_parallel_size", "revision", "load_format"
    shared = {key: engine[key] for key in (*names, "max_attention_window") if key in engine}
    return load_without_engine(name, EngineOptions(dtype=str(placement.dtype), **shared))


def _report(
    found: np.ndarray, tree: Tree, sizes: list[int], measured_on: str, file: Path
) -> dict[str, Any]:
    return {
        "file": str(file),
        "measured_on": measured_on,
        "num_measured_tokens": len(found),
        "accuracy": ranks.accuracy(found),
        "tokens_per_step": {n: len(found) / len(ranks.step_starts(found, tree, n)) for n in sizes},
    }
