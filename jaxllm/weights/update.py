"""New weights for a model that is loaded: from arrays, from a Flax model or from a folder."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError, ConfigError
from jaxllm.layers.linear import Placement
from jaxllm.models.config import ModelConfig
from jaxllm.models.idefics3 import VisionTower
from jaxllm.models.llama import Decoder
from jaxllm.models.registry import read_config
from jaxllm.quantization.config import Scheme
from jaxllm.quantization.formats.config import read_quantization
from jaxllm.quantization.kv_cache import fp8_kv_obstacle
from jaxllm.quantization.linear import QuantizedLinear
from jaxllm.quantization.quantize import can_quantize, quantize
from jaxllm.quantization.weight import QuantizedWeight, StoredQuantized
from jaxllm.weights import live
from jaxllm.weights.assembly import Writer
from jaxllm.weights.formats.file_version import Version
from jaxllm.weights.load import Recipes, fill, fill_kv_scales, plan_decoder, recipes_of
from jaxllm.weights.overwrite import DryRun, Overwrite, are_equal
from jaxllm.weights.source import Source
from jaxllm.weights.tensors import DERIVED, check_complete, some
from jaxllm.weights.vision import tower_recipes
from jaxllm.weights.weight_map import LM_HEAD, NESTED_ROOT, ROOT, embedding_name, is_of_vision

type NewWeights = Mapping[str, Any] | Decoder | str | os.PathLike[str]

_EMBEDDING = embedding_name(ROOT)
_FREE_TO_DIFFER = ("stored_dtype", "schemes")


class WeightUpdate:
    """Making one checks names, shapes and types, and `dry_run` checks the values. Neither changes
    a model. Call `dry_run` for every replica's model, and then `apply` for each."""

    def __init__(
        self, given: object, model: Decoder, tower: VisionTower | None, window: int | None
    ) -> None:
        self._where, self._kv_scales = "the update", None
        self._version, self._holds = Version(), list[ExitStack]()
        tensors: Mapping[str, Any]
        if isinstance(given, Decoder):
            _check_same_model(self._where, given.config.within_window(window), model.config)
            tensors = live.of_model(given)
        elif isinstance(given, Mapping):
            tensors = live.of_mapping(given)
        elif isinstance(given, str | os.PathLike):
            self._where = Checks(CheckpointError).path("weights", given)
            source = Source.find(self._where)
            self._version = source.version
            with self._version.unchanged():
                tensors, self._kv_scales = _open_folder(self._where, source, model, window)
            if tower is None:  # an engine with no tokenizer loads none
                tensors = {name: t for name, t in tensors.items() if not is_of_vision(name)}
        else:
            wanted = "a mapping from tensor names to arrays, a model from load_model or a folder"
            Checks(CheckpointError).refuse("weights", wanted, given)
        self._tensors: dict[str, Any] = {
            name.replace(NESTED_ROOT, ROOT): tensor
            for name, tensor in tensors.items()
            if not name.endswith(DERIVED)
        }
        if not self._tensors:
            raise CheckpointError("the update has no tensors")

        self._tower_recipes = self._given(tower_recipes(tower) if tower else [])
        shapes: dict[str, tuple[int, ...]] = {}
        if model.config.tied_embeddings and LM_HEAD in self._tensors:
            shapes[LM_HEAD] = model.config.vocab_size, model.config.hidden_size
            self._tensors.setdefault(_EMBEDDING, self._tensors[LM_HEAD])
        recipes = self._given(recipes_of(model))
        shapes |= {p.name: p.shape for _, parts in recipes + self._tower_recipes for p in parts}
        check_complete(self._where, self._tensors, shapes, "the engine's model")
        for target, parts in recipes:
            if isinstance(target, QuantizedLinear):
                self._tensors |= {p.name: self._quantized(p.name, target.scheme) for p in parts}

    @property
    def names(self) -> list[str]:
        return sorted(self._tensors)

    def dry_run(self, model: Decoder) -> None:
        """Reads all that `apply` will, so that `apply` has no reason left to fail.

        A folder is refused if any of its files has changed since it was opened. From here until
        `apply` has ended, a file that is replaced is still read as it was, and writers must wait.
        """
        try:
            with self._version.unchanged():
                self._check_values(model)
            self._holds.append(self._version.hold())
        except BaseException:
            self._release_files()
            raise

    def apply(self, model: Decoder) -> None:
        try:
            self._write(model, Overwrite())
            jax.block_until_ready(model)
        except BaseException:
            self._release_files()
            raise
        self._holds.pop().close()

    def _release_files(self) -> None:
        while self._holds:
            self._holds.pop().close()

    def _check_values(self, model: Decoder) -> None:
        self._write(model, dry_run := DryRun())
        faults = []
        if names := dry_run.not_finite():
            dtype = model.embedding.dtype
            faults.append(f"has values that are not finite as {dtype}: {some(names)}")
        if model.config.tied_embeddings and LM_HEAD in self._tensors:
            head, embedding = (self._tensors[name].map() for name in (LM_HEAD, _EMBEDDING))
            if head is not embedding and not are_equal(head, embedding, model.projection):
                faults.append(f"has a {LM_HEAD} unlike {_EMBEDDING}, to which this model ties it")
        if model.config.has_fp8_kv and (obstacle := fp8_kv_obstacle(self._tensors)):
            faults.append(f'needs an engine with kv_cache_dtype="model": {obstacle}')
        changed = []
        for param, [part] in self._tower_recipes:
            assert not isinstance(param, QuantizedLinear)
            old = param.get_value()
            if not are_equal(self._tensors[part.name].map().reshape(old.shape), old, old):
                changed.append(part.name)
        if changed:
            faults.append(f"changes the vision tower, which needs a new engine: {some(changed)}")
        if faults:
            raise CheckpointError(f"{self._where} {'; and '.join(faults)}")

    def _write(self, model: Decoder, write: Writer) -> None:
        fill(self._given(recipes_of(model)), self._tensors, write)
        if self._kv_scales is not None:
            fill_kv_scales(model, self._kv_scales, write)

    def _given(self, recipes: Recipes) -> Recipes:
        kept = ((to, [p for p in parts if p.name in self._tensors]) for to, parts in recipes)
        return [(target, parts) for target, parts in kept if parts]

    def _quantized(self, name: str, scheme: Scheme) -> StoredQuantized:
        tensor = self._tensors[name]
        if isinstance(tensor, StoredQuantized):
            if replace(tensor.scheme, activations=None) == replace(scheme, activations=None):
                return tensor
        elif can_quantize(scheme, tensor.shape[1]):
            return StoredQuantized(scheme, tensor.shape, partial(_rounded, tensor, scheme))
        raise CheckpointError(
            f"{self._where}: the engine holds {name} as {scheme.in_words}; give a folder in that "
            "format"
        )


def _rounded(tensor: Any, scheme: Scheme) -> QuantizedWeight:
    return quantize(tensor.map(), scheme)


def _open_folder(
    name: str, source: Source, model: Decoder, window: int | None
) -> tuple[dict[str, Any], np.ndarray]:
    config = read_config(source.folder).within_window(window)
    config = replace(config, has_fp8_kv=model.config.has_fp8_kv)
    if stored := read_quantization(source.folder):
        config = config.quantized(stored.scheme)
    try:
        plan = plan_decoder(source, config, Placement.of(model.embedding))
    except ConfigError as error:
        raise CheckpointError(f"{name} does not suit this engine: {error}") from error
    _check_same_model(name, plan.model.config, model.config)
    if plan.model.config.has_kv_scales > model.config.has_kv_scales:
        raise CheckpointError(f"{name} has KV scales, and the engine's model has none")
    tower = {n: t for n, t in source.tensors.items() if is_of_vision(n)}
    return plan.tensors | tower, plan.kv_scales


def _check_same_model(where: str, new: ModelConfig, old: ModelConfig) -> None:
    new = replace(new, has_fp8_kv=old.has_fp8_kv, has_kv_scales=old.has_kv_scales)
    for name in (field.name for field in fields(old) if field.name not in _FREE_TO_DIFFER):
        if getattr(new, name) != getattr(old, name):
            name = "num_layers" if new.num_layers != old.num_layers else name
            raise CheckpointError(
                f"{where} is another model: its {name} is {getattr(new, name)!s:.200}, and the "
                f"engine's is {getattr(old, name)!s:.200}"
            )
