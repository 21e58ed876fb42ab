"""New weights for a model that is loaded: from arrays, from a Flax model or from a folder."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError, ConfigError
from jaxllm.layers.sharding import Placement
from jaxllm.models.config import ModelConfig, Tower
from jaxllm.models.model import LM_HEAD, Model
from jaxllm.models.multimodal import plain_name
from jaxllm.quantization.config import Scheme
from jaxllm.quantization.kv_cache import fill_kv_scales, fp8_kv_obstacle, has_kv_scales
from jaxllm.quantization.linear import QuantizedLinear
from jaxllm.quantization.quantize import can_quantize, quantize
from jaxllm.quantization.weight import QuantizedWeight, StoredQuantized
from jaxllm.weights import live
from jaxllm.weights.assembly import Part, Writer, read_each
from jaxllm.weights.formats.file_version import Version
from jaxllm.weights.load import Checkpoint, fill
from jaxllm.weights.overwrite import DryRun, Overwrite, are_equal
from jaxllm.weights.source import Source
from jaxllm.weights.tensors import DERIVED, Tensor, check_complete, some
from jaxllm.weights.weight_map import WeightMap

type NewWeights = Mapping[str, Any] | Model | str | os.PathLike[str]

_FREE_TO_DIFFER = (
    "family",
    "stored_dtype",
    "vision",
    "has_unused_towers",
    "num_draft_layers",
    "is_expert_parallel",
)


class WeightUpdate:
    """A checked update of a model's weights. The constructor checks names, shapes and types, and
    `dry_run` the values; neither changes a model. Call `dry_run` for every replica's model, and
    then `apply` for each."""

    def __init__(
        self,
        given: object,
        model: Model,
        tower: Tower | None,
        window: int | None,
        has_fp8_kv: bool,
    ) -> None:
        self._where, self._has_fp8_kv = "the update", has_fp8_kv
        self._version, self._holds = Version(), list[ExitStack]()
        self._kv_scales: np.ndarray | None = None
        tensors: Mapping[str, Tensor]
        if isinstance(given, Model):
            _check_same_model(self._where, given.config.within_window(window), model.config)
            tensors = live.of_model(given)
        elif isinstance(given, Mapping):
            tensors = live.of_mapping(given)
        elif isinstance(given, str | os.PathLike):
            self._where = Checks(CheckpointError).path("weights", given)
            tensors = self._open_folder(model, window, with_tower=tower is not None)
        else:
            wanted = "a mapping from tensor names to arrays, a model from load_model or a folder"
            Checks(CheckpointError).refuse("weights", wanted, given)
        self._tensors = _with_plain_names(self._where, model.config.without_unused(tensors))
        if not self._tensors:
            raise CheckpointError("the update has no tensors")

        self._tower_map = tower.weight_map().only(self._tensors) if tower else WeightMap([])
        weight_map, shapes = model.weight_map(), self._tower_map.shapes
        self._embedding = weight_map.embedding_name
        if model.config.tied_embeddings and LM_HEAD in self._tensors:
            shapes[LM_HEAD] = model.config.vocab_size, model.config.hidden_size
            self._tensors.setdefault(self._embedding, self._tensors[LM_HEAD])
        weight_map = weight_map.only(self._tensors)
        self._maps = {id(model): weight_map}  # by replica, since making one walks the whole model
        # A model's and a folder's tensors are oriented already. A mapping's are as in a checkpoint.
        if isinstance(given, Mapping):
            stored, self._tensors = self._tensors, weight_map.oriented(self._tensors)
        else:
            stored = weight_map.oriented(self._tensors)
        check_complete(self._where, stored, shapes | weight_map.shapes, "the engine's model")
        for linear, parts in weight_map.linears.values():
            if isinstance(linear, QuantizedLinear):
                self._tensors |= {p.name: self._quantized(p.name, linear.scheme) for p in parts}

    @property
    def names(self) -> list[str]:
        return sorted(self._tensors)

    def dry_run(self, model: Model) -> None:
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

    def apply(self, model: Model) -> None:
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

    def _check_values(self, model: Model) -> None:
        self._write(model, dry_run := DryRun())
        faults = []
        if names := dry_run.not_finite():
            dtype = model.embedding.dtype
            faults.append(f"has values that are not finite as {dtype}: {some(names)}")
        if model.config.tied_embeddings and LM_HEAD in self._tensors:
            head, embedding = (self._tensors[name].read() for name in (LM_HEAD, self._embedding))
            if head is not embedding and not are_equal(head, embedding, model.projection):
                faults.append(
                    f"has a {LM_HEAD} unlike {self._embedding}, to which this model ties it"
                )
        of_tower = self._tower_map.shapes
        of_decoder = {name: t for name, t in self._tensors.items() if name not in of_tower}
        if self._has_fp8_kv and (obstacle := fp8_kv_obstacle(of_decoder)):
            faults.append(f'needs an engine with kv_cache_dtype="model": {obstacle}')
        changed = []
        for _, param, [part], *_ in self._tower_map:
            old = param.get_value()
            if not are_equal(self._tensors[part.name].read().reshape(old.shape), old, old):
                changed.append(part.name)
        if changed:
            faults.append(f"changes the vision tower, which needs a new engine: {some(changed)}")
        if faults:
            raise CheckpointError(f"{self._where} {'; and '.join(faults)}")

    def _write(self, model: Model, write: Writer) -> None:
        if id(model) not in self._maps:
            self._maps[id(model)] = model.weight_map().only(self._tensors)
        fill(self._maps[id(model)], self._tensors, partial(_write_if_held, write))
        if self._kv_scales is not None:
            fill_kv_scales(model.layers, self._kv_scales, write)

    def _open_folder(self, model: Model, window: int | None, with_tower: bool) -> dict[str, Tensor]:
        source, kv_cache_dtype = Source.find(self._where), "fp8" if self._has_fp8_kv else "model"
        self._version = source.version
        with self._version.unchanged():
            checkpoint = Checkpoint.open(
                source, None, kv_cache_dtype, window, model.config.is_expert_parallel
            )
            try:
                plan = checkpoint.plan(Placement.of(model.embedding))
            except ConfigError as error:
                raise CheckpointError(
                    f"{self._where} does not suit this engine: {error}"
                ) from error
            _check_same_model(self._where, plan.model.config, model.config)
        if has_kv_scales(plan.model.layers) and not has_kv_scales(model.layers):
            raise CheckpointError(f"{self._where} has KV scales, and the engine's model has none")
        self._kv_scales = plan.kv_scales
        tower = {
            n: t for n, t in source.tensors.items() if with_tower and checkpoint.is_of_tower(n)
        }
        return plan.tensors | tower

    def _quantized(self, name: str, scheme: Scheme) -> StoredQuantized:
        tensor = self._tensors[name]
        if isinstance(tensor, StoredQuantized):
            if replace(tensor.scheme, activations=None) == replace(scheme, activations=None):
                return tensor
        elif can_quantize(scheme, tensor.shape[-1]):
            return StoredQuantized(scheme, tensor.shape, partial(_quantize_tensor, tensor, scheme))
        raise CheckpointError(
            f"{self._where}: the engine holds {name} as {scheme.in_words}; give a folder in that "
            "format"
        )


def _write_if_held(
    write: Writer, param: Any, parts: list[Part], read: Callable[[str], Any]
) -> None:
    """Another stage's parameter is abstract. Its tensors are read all the same, since reading an
    array that spans processes is collective."""
    if isinstance(param.get_value(), jax.Array):
        write(param, parts, read)
    elif jax.process_count() > 1:
        read_each(parts, read)


def _quantize_tensor(tensor: Tensor, scheme: Scheme) -> QuantizedWeight:
    return quantize(tensor.read(), scheme)


def _with_plain_names(where: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Names a decoder's tensors as they would be without a vision tower beside it."""
    names = {name: plain_name(name) for name in tensors if not name.endswith(DERIVED)}
    if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
        raise CheckpointError(f"{where} has these under two names: {some(twice)}")
    return {plain: tensors[name] for name, plain in names.items()}


def _check_same_model(where: str, new: ModelConfig, old: ModelConfig) -> None:
    is_own = not (new.family.is_built_in() and old.family.is_built_in())
    is_alike = new.family.weight_names == old.family.weight_names and type(new) is type(old)
    if not is_alike or (is_own and new.family is not old.family):
        raise CheckpointError(
            f"{where} is another model: it is a {new.family.__name__}, and the engine's is a "
            f"{old.family.__name__}" + ". A class that is defined again needs a new engine" * is_own
        )
    for name in (field.name for field in fields(old) if field.name not in _FREE_TO_DIFFER):
        if getattr(new, name) != getattr(old, name):
            name = "num_layers" if new.num_layers != old.num_layers else name
            raise CheckpointError(
                f"{where} is another model: its {name} is {getattr(new, name)!s:.200}, and the "
                f"engine's is {getattr(old, name)!s:.200}"
            )
