"""Fills an abstract decoder, one parameter at a time, so the host never holds more than that."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from jaxllm.errors import CheckpointError, ConfigError
from jaxllm.layers.linear import Placement
from jaxllm.models.config import LINEARS, ModelConfig
from jaxllm.models.idefics3 import read_vision_config
from jaxllm.models.llama import Decoder
from jaxllm.quantization.config import Scheme
from jaxllm.quantization.formats.config import read_quantization
from jaxllm.quantization.kv_cache import fp8_kv_obstacle
from jaxllm.quantization.linear import QuantizedLinear
from jaxllm.quantization.load import common_scheme, fill_quantized, to_be_quantized, with_quantized
from jaxllm.quantization.quantize import is_layer_weight
from jaxllm.speculative.medusa.layout import is_head_of_model
from jaxllm.weights.assembly import Writer, load, local_rows, put
from jaxllm.weights.formats.stored_tensor import StoredTensor
from jaxllm.weights.source import Source
from jaxllm.weights.tensors import check_complete
from jaxllm.weights.weight_map import (
    LM_HEAD,
    NESTED_ROOT,
    ROOT,
    Part,
    embedding_name,
    is_of_vision,
    parts_of,
)

_log = logging.getLogger(__name__)

type Recipes = list[tuple[nnx.Param[Any] | QuantizedLinear, list[Part]]]


class Plan(NamedTuple):
    model: Decoder  # abstract
    tensors: dict[str, Any]
    recipes: Recipes
    kv_scales: np.ndarray  # [layers, 2]


def load_decoder(source: Source, config: ModelConfig, placement: Placement) -> Decoder:
    with source.version.unchanged():
        model, tensors, recipes, kv_scales = plan_decoder(source, config, placement)
        fill(recipes, tensors)
    fill_kv_scales(model, kv_scales)
    return model


def plan_decoder(source: Source, config: ModelConfig, placement: Placement) -> Plan:
    """Accounts for every tensor, and reads none of the weights that it needs.

    A vision tower's are left to `load_tower`, if the config has one.
    """
    where, root = source.repo_id or source.folder, ROOT
    stored = with_quantized(where, source.folder, source.tensors)
    tensors = {name: tensor for name, tensor in stored.items() if not is_head_of_model(name)}
    if read_vision_config(source.folder):
        root = NESTED_ROOT
        tensors = {name: tensor for name, tensor in tensors.items() if not is_of_vision(name)}
    if config.tied_embeddings and LM_HEAD in tensors:
        embedding = embedding_name(root)
        if embedding in tensors and not _are_equal(tensors[embedding], tensors[LM_HEAD]):
            _log.warning("tie_word_embeddings is set, but %s differs; using it", LM_HEAD)
            config = replace(config, tied_embeddings=False)
        else:
            tensors[embedding] = tensors.pop(LM_HEAD)
    kv_scales = _take_kv_scales(where, tensors, root, config.num_layers)

    parts = _parts_by_path(config, placement, root)
    check_parts(parts.values(), tensors, source)
    if (asked := config.scheme(0, "qkv")) and not read_quantization(source.folder):
        tensors |= {
            n: to_be_quantized(n, t, asked) for n, t in tensors.items() if is_layer_weight(n)
        }

    def scheme(layer: int, linear: str) -> Scheme | None:
        """Fused parts that are not quantised alike are widened."""
        return common_scheme(tensors[p.name] for p in parts["layers", layer, linear, "weight"])

    schemes = tuple(tuple(scheme(i, name) for name in LINEARS) for i in range(config.num_layers))
    if asked and not any(map(any, schemes)):
        raise CheckpointError(f"{where}: its config says {asked.kind}, but no layer is quantised")
    if config.has_fp8_kv and (obstacle := fp8_kv_obstacle(tensors)):
        if not config.is_fp8_kv_optional:
            raise ConfigError(f'{where}: {obstacle}; use kv_cache_dtype="model"')
        _log.info("The KV cache gets the model's own type, since %s", obstacle)
        config = replace(config, has_fp8_kv=False)
    config = replace(
        config,
        schemes=schemes if any(map(any, schemes)) else (),
        is_fp8_kv_optional=False,
        has_kv_scales=config.has_fp8_kv and bool((kv_scales != 1).any()),
    )
    model = Decoder(config, placement)
    return Plan(model, tensors, _recipes(model, parts), kv_scales)


def recipes_of(model: Decoder) -> Recipes:
    return _recipes(model, _parts_by_path(model.config, Placement.of(model.embedding), ROOT))


@lru_cache  # building a model, even an abstract one, would be most of a weight update
def _parts_by_path(config: ModelConfig, placement: Placement, root: str) -> dict[Any, list[Part]]:
    plain = parameters(Decoder(replace(config, schemes=(), has_kv_scales=False), placement))
    return {path: parts_of(path, param.shape, config, root) for path, param in plain}


def _recipes(model: Decoder, parts: dict[Any, list[Part]]) -> Recipes:
    nodes = dict(nnx.iter_graph(model))
    targets = {path: nodes[path] for path in parts}
    targets |= {(*p, "weight"): n for p, n in nodes.items() if isinstance(n, QuantizedLinear)}
    return [(targets[path], parts[path]) for path in parts]


def fill(recipes: Recipes, tensors: Mapping[str, Any], write: Writer = load) -> None:
    for target, parts in recipes:
        if isinstance(target, QuantizedLinear):
            fill_quantized(target, parts, tensors, write)
        else:
            write(target, parts, partial(_read, target, parts, tensors))


def _read(param: nnx.Param[Any], parts: list[Part], tensors: Mapping[str, Any], name: str) -> Any:
    """From a file, a process reads only the rows that its own devices hold."""
    if not isinstance(tensor := tensors[name], StoredTensor):
        return tensor.map()
    part = next(part for part in parts if part.name == name)
    return tensor.map(local_rows(part, param.get_value()))


def fill_kv_scales(model: Decoder, kv_scales: np.ndarray, write: Writer = load) -> None:
    for layer, scales in zip(model.layers, kv_scales, strict=True):
        if layer.kv_scale is not None:
            put(layer.kv_scale, "k_scale or v_scale", scales, write)


def parameters(model: nnx.Module) -> list[tuple[Any, nnx.Param[Any]]]:
    return [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)]


def check_parts(
    all_parts: Iterable[list[Part]], tensors: Mapping[str, Any], source: Source
) -> None:
    shapes = {part.name: part.shape for parts in all_parts for part in parts}
    check_complete(source.repo_id or source.folder, tensors, shapes, "config.json")


def _take_kv_scales(where: object, tensors: dict[str, Any], root: str, count: int) -> np.ndarray:
    scales = np.ones((count, 2), np.float32)
    for layer, half in np.ndindex(scales.shape):
        if (name := f"{root}.layers.{layer}.self_attn.{'kv'[half]}_scale") in tensors:
            values = tensors.pop(name).map()
            scales[layer, half] = values.item() if values.size == 1 else 0
            if not 0 < scales[layer, half] < np.inf:
                raise CheckpointError(f"{where}: {name} is not one positive number")
    return scales


def _are_equal(a: StoredTensor, b: StoredTensor) -> bool:
    return a == b or (a.shape == b.shape and np.array_equal(a.map(), b.map()))
