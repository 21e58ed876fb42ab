"""Fills an abstract decoder, one parameter at a time, so the host never holds more than that."""

import logging
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxllm.checkpoint.medusa_layout import is_head_of_model
from jaxllm.checkpoint.naming import (
    LM_HEAD,
    NESTED_ROOT,
    ROOT,
    Part,
    embedding_name,
    is_of_vision,
    parts_of,
)
from jaxllm.checkpoint.source import Source
from jaxllm.checkpoint.stored_tensor import StoredTensor
from jaxllm.checkpoint.tensors import check_complete, list_tensors
from jaxllm.checkpoint.vision_config import read_vision_config
from jaxllm.models.decoder import Decoder
from jaxllm.models.layers import Placement
from jaxllm.types.model_config import ModelConfig

_log = logging.getLogger(__name__)


def load_decoder(source: Source, config: ModelConfig, placement: Placement) -> Decoder:
    """A vision tower's tensors are left to `load_tower`, if the config has one."""
    stored = list_tensors(source.weight_files())
    tensors = {name: tensor for name, tensor in stored.items() if not is_head_of_model(name)}
    root = ROOT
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

    model = Decoder(config, placement)
    recipes = [(p, parts_of(path, p.shape, config, root)) for path, p in parameters(model)]
    fill(recipes, tensors, source)
    return model


def fill(
    recipes: list[tuple[nnx.Param[Any], list[Part]]],
    tensors: dict[str, StoredTensor],
    source: Source,
) -> None:
    """Every tensor is accounted for before the first is read."""
    shapes = {part.name: part.shape for _, parts in recipes for part in parts}
    check_complete(source.repo_id or source.folder, tensors, shapes, "config.json")
    for param, parts in recipes:
        abstract = param.get_value()
        array = jax.device_put(_assemble(abstract, parts, tensors), abstract.sharding)
        param.set_value(array.block_until_ready())


def parameters(model: nnx.Module) -> list[tuple[Any, nnx.Param[Any]]]:
    return [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)]


def _assemble(
    abstract: jax.ShapeDtypeStruct, parts: list[Part], tensors: dict[str, StoredTensor]
) -> np.ndarray:
    array = np.zeros(abstract.shape, abstract.dtype)
    for part in parts:
        target, values = array[part.place], tensors[part.name].map().reshape(part.view)
        repeats = len(target) // len(values)
        for copy in range(repeats):
            target[copy::repeats] = values
    return array


def _are_equal(a: StoredTensor, b: StoredTensor) -> bool:
    return a == b or (a.shape == b.shape and np.array_equal(a.map(), b.map()))
