"""Loads a checkpoint into an abstract model, a parameter at a time, so the host holds no more."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from flax import nnx

from jaxllm.errors import CheckpointError, ConfigError
from jaxllm.layers.sharding import SHAPES_ONLY, Placement
from jaxllm.layers.stages import Stage
from jaxllm.models import multimodal
from jaxllm.models.config import ModelConfig, Tower
from jaxllm.models.model import LM_HEAD, Model
from jaxllm.models.registry import read_config
from jaxllm.quantization import kv_cache
from jaxllm.quantization.config import STORED_FORMATS, Scheme
from jaxllm.quantization.formats.config import Quantization, read_quantization
from jaxllm.quantization.linear import QuantizedLinear, linears_to_quantize, quantize_linears
from jaxllm.quantization.load import common_scheme, fill_quantized, to_be_quantized, with_quantized
from jaxllm.quantization.quantize import own_scheme
from jaxllm.quantization.weight import StoredQuantized
from jaxllm.weights.assembly import Part, Writer, load, local_rows
from jaxllm.weights.dummy import randomize
from jaxllm.weights.formats.stored_tensor import StoredTensor
from jaxllm.weights.source import Source
from jaxllm.weights.tensors import Tensor, check_complete, is_medusa_head
from jaxllm.weights.weight_map import ModulePath, WeightMap

_log = logging.getLogger(__name__)


class LoadPlan(NamedTuple):
    model: Model  # abstract
    weight_map: WeightMap  # under the checkpoint's names
    tensors: dict[str, Tensor]  # exactly those of the map, oriented like their parameters
    kv_scales: np.ndarray  # [layers, 2]
    has_fp8_kv: bool


@dataclass(frozen=True)
class Checkpoint:
    """A model's files with their settings read, and how the model is to be quantised."""

    source: Source
    config: ModelConfig
    stored: Quantization | None  # how its files are quantised
    scheme: Scheme | None  # of most linear layers once loaded; their tensors may say otherwise
    # "if_possible": only the checkpoint asks for an FP8 KV cache, so its weights may rule it out.
    fp8_kv: Literal["no", "yes", "if_possible"]

    @classmethod
    def open(
        cls,
        source: Source,
        quantization: str | None = None,
        kv_cache_dtype: str | None = None,
        max_attention_window: int | None = None,
        enable_expert_parallel: bool = False,
    ) -> "Checkpoint":
        """Reads the settings, but no weight. The other arguments are those of `LLM`."""
        config = read_config(source).within_window(max_attention_window)
        config = config.with_expert_parallelism(enable_expert_parallel)
        stored, scheme = read_quantization(source), None
        if stored and quantization not in (None, stored.scheme.kind, *STORED_FORMATS):
            raise ConfigError(
                f"quantization={quantization}, but this checkpoint is {stored.scheme.kind} "
                "already; leave it out, or start from the unquantised model"
            )
        if stored:
            scheme = stored.scheme
        elif quantization:
            scheme = own_scheme(quantization, config.build_sample(SHAPES_ONLY).weight_map())
        published = "fp8" if stored and stored.has_fp8_kv else "model"
        if (kv_cache_dtype or source.config.get("kv_cache_dtype") or published) != "fp8":
            return cls(source, config, stored, scheme, "no")
        return cls(source, config, stored, scheme, "yes" if kv_cache_dtype else "if_possible")

    def abstract_model(self, placement: Placement) -> Model:
        """Returns the model as the settings alone describe it."""
        return abstract_model(self.config, self.scheme, placement)

    def load(
        self, placement: Placement, dummy: bool = False, stage: Stage | None = None
    ) -> tuple[Model, bool]:
        """Returns the model, and whether its KV cache is FP8. `dummy` makes random weights.
        The parameters that a `stage` does not hold stay abstract."""
        if dummy:
            return randomize(self.abstract_model(placement), stage=stage), self.fp8_kv != "no"
        with self.source.version.unchanged():
            model, weight_map, tensors, kv_scales, has_fp8_kv = self.plan(placement)
            fill(weight_map.in_stage(stage), tensors)
        kv_cache.fill_kv_scales(model.layers, kv_scales)
        return model, has_fp8_kv

    def plan(self, placement: Placement) -> LoadPlan:
        """Accounts for all of the decoder's tensors, and reads none of its large ones."""
        source, where = self.source, self.source.where
        stored = self.config.without_unused(source.tensors)
        prefix = multimodal.decoder_prefix(stored)
        model = self.config.build(placement)
        weight_map = model.weight_map(prefix)
        stored = with_quantized(where, source, stored, weight_map.shapes)
        tensors = {
            multimodal.with_plain_lm_head(name): tensor
            for name, tensor in stored.items()
            if not is_medusa_head(name) and not self.is_of_tower(name)
        }
        if self.config.tied_embeddings and not _fold_lm_head(tensors, weight_map.embedding_name):
            _log.warning("tie_word_embeddings is set, but %s differs; using it", LM_HEAD)
            model = replace(self.config, tied_embeddings=False).build(placement)
            weight_map = model.weight_map(prefix)
        weight_map = weight_map.in_layout_of(tensors)
        kv_scales = kv_cache.take_kv_scales(where, tensors, prefix, self.config.layer_kvs)
        tensors = _oriented(where, tensors, weight_map)

        if self.scheme and not self.stored:
            names = {part.name for _, parts in weight_map.quantizable.values() for part in parts}
            tensors |= {name: to_be_quantized(name, tensors[name], self.scheme) for name in names}
        schemes = _schemes(weight_map, tensors)
        if self.scheme and not any(schemes.values()):
            raise CheckpointError(
                f"{where}: its config says {self.scheme.kind}, but no layer is quantised"
            )
        quantize_linears(model, schemes, placement)

        has_fp8_kv = self._allows_fp8_kv(tensors)
        if has_fp8_kv and (kv_scales != 1).any():
            kv_cache.add_kv_scales(model.layers, placement)
        weight_map = model.weight_map(prefix).in_layout_of(tensors)
        return LoadPlan(model, weight_map, tensors, kv_scales, has_fp8_kv)

    def is_of_tower(self, name: str) -> bool:
        return self.config.vision is not None and self.config.vision.owns(name)

    def tower_tensors(self, tower: Tower) -> dict[str, Tensor]:
        """Accounts for all of the vision tower's tensors, and reads none."""
        tensors = {name: t for name, t in self.source.tensors.items() if self.is_of_tower(name)}
        check_complete(self.source.where, tensors, tower.weight_map().shapes, "config.json")
        return tensors

    def _allows_fp8_kv(self, tensors: Mapping[str, Tensor]) -> bool:
        if self.fp8_kv == "no":
            return False
        if obstacle := kv_cache.fp8_kv_obstacle(tensors):
            if self.fp8_kv == "yes":
                raise ConfigError(f'{self.source.where}: {obstacle}; use kv_cache_dtype="model"')
            _log.info("The KV cache gets the model's own type, since %s", obstacle)
        return not obstacle


def abstract_model(config: ModelConfig, scheme: Scheme | None, placement: Placement) -> Model:
    model = config.build(placement)
    if scheme:
        if not (linears := linears_to_quantize(model.weight_map(), scheme)):
            raise ConfigError(f"{type(model).__name__} has no layer of jaxllm.layers to quantise")
        quantize_linears(model, dict.fromkeys(linears, scheme), placement)
    return model


def plan_module(
    module: Any, source: Source, tensors: Mapping[str, Tensor], placement: Placement
) -> tuple[WeightMap, dict[str, Tensor]]:
    """Fits an abstract module that has a `weight_map` to exactly these tensors of `source`, and
    returns the arguments of `fill`. What is quantised stays so. FP8 KV scales are dropped."""
    weight_map = module.weight_map()
    found = with_quantized(source.where, source, tensors, weight_map.shapes)
    found = {n: t for n, t in found.items() if not n.endswith((".k_scale", ".v_scale"))}
    weight_map = weight_map.in_layout_of(found)
    found = _oriented(source.where, found, weight_map)
    quantize_linears(module, _schemes(weight_map, found), placement)
    return module.weight_map().in_layout_of(found), found


def fill(weight_map: WeightMap, tensors: Mapping[str, Tensor], write: Writer = load) -> None:
    for _, param, parts, linear, *_ in weight_map:
        if isinstance(linear, QuantizedLinear):
            fill_quantized(linear, parts, tensors, write)
        else:
            write(param, parts, partial(_read, param, parts, tensors))


def _schemes(
    weight_map: WeightMap, tensors: Mapping[str, Tensor]
) -> dict[ModulePath, Scheme | None]:
    """Fused projections that are not quantised alike get no scheme, and are dequantised."""
    linears = weight_map.quantizable.items()
    return {path: common_scheme(tensors[p.name] for p in parts) for path, (_, parts) in linears}


def _oriented(
    where: object, tensors: dict[str, Tensor], weight_map: WeightMap
) -> dict[str, Tensor]:
    """Checks the tensors against the map, and gives each the orientation of its parameter."""
    # Every quantised format is read as `[outputs, inputs]`, which is how our own layers hold it.
    ready = {
        part.name: tensor.with_rows_split(part.shape[0]) if len(part.shape) > 2 else tensor
        for _, parts in weight_map.linears.values()
        for part in parts
        if isinstance(tensor := tensors.get(part.name), StoredQuantized)
    }
    check_complete(where, tensors | weight_map.oriented(ready), weight_map.shapes, "config.json")
    return weight_map.oriented(tensors) | ready


def _read(
    param: nnx.Param[Any], parts: list[Part], tensors: Mapping[str, Tensor], name: str
) -> Any:
    """Reads a tensor. From a file, a process reads only the rows that its own devices hold."""
    if not isinstance(tensor := tensors[name], StoredTensor):
        return tensor.read()
    part, *others = (part for part in parts if part.name == name)
    return tensor.read(None if others or not part.shape else local_rows(part, param.get_value()))


def _fold_lm_head(tensors: dict[str, Tensor], embedding: str) -> bool:
    """Lets a stored `lm_head` stand for the tied embedding. Returns False if the two differ."""
    if LM_HEAD not in tensors:
        return True
    head, table = tensors[LM_HEAD], tensors.get(embedding, tensors[LM_HEAD])
    if head != table and (
        head.shape != table.shape or not np.array_equal(head.read(), table.read())
    ):
        return False
    tensors[embedding] = tensors.pop(LM_HEAD)
    return True
