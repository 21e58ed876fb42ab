"""Fills an abstract decoder, one parameter at a time, so the host never holds more than that."""

import logging
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxllm.checkpoint.medusa_layout import is_head_of_model
from jaxllm.checkpoint.naming import EMBEDDING, LM_HEAD, Part, parts_of
from jaxllm.checkpoint.source import Source
from jaxllm.checkpoint.stored_tensor import StoredTensor
from jaxllm.checkpoint.tensors import check_complete, list_tensors
from jaxllm.models.decoder import Decoder
from jaxllm.models.layers import Placement
from jaxllm.types.model_config import ModelConfig

_log = logging.getLogger(__name__)


def load_decoder(source: Source, config: ModelConfig, placement: Placement) -> Decoder:
    """Every tensor is accounted for before the first is read."""
    stored = list_tensors(source.weight_files())
    tensors = {name: tensor for name, tensor in stored.items() if not is_head_of_model(name)}
    if config.tied_embeddings and LM_HEAD in tensors:
        if EMBEDDING in tensors and not _are_equal(tensors[EMBEDDING], tensors[LM_HEAD]):
            _log.warning("tie_word_embeddings is set, but %s differs; using it", LM_HEAD)
            config = replace(config, tied_embeddings=False)
        else:
            tensors[EMBEDDING] = tensors.pop(LM_HEAD)

    model = Decoder(config, placement)
    recipes = [(param, parts_of(path, param.shape, config)) for path, param in parameters(model)]
    shapes = {part.name: part.shape for _, parts in recipes for part in parts}
    check_complete(source.repo_id or source.folder, tensors, shapes, "config.json")
    for param, parts in recipes:
        abstract = param.get_value()
        array = jax.device_put(_assemble(abstract, parts, tensors), abstract.sharding)
        param.set_value(array.block_until_ready())
    return model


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
