"""Fills an abstract decoder, one parameter at a time, so the host never holds more than that."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxllm.checkpoint import safetensors_file, torch_file
from jaxllm.checkpoint.naming import EMBEDDING, LM_HEAD, Part, parts_of
from jaxllm.checkpoint.source import Source
from jaxllm.checkpoint.stored_tensor import StoredTensor
from jaxllm.models.decoder import Decoder
from jaxllm.models.layers import Placement
from jaxllm.types.errors import CheckpointError
from jaxllm.types.model_config import ModelConfig

_log = logging.getLogger(__name__)
_DERIVED = "rotary_emb.inv_freq"  # old checkpoints store it, but it follows from the config


def load_decoder(source: Source, config: ModelConfig, placement: Placement) -> Decoder:
    """Every tensor is accounted for before the first is read."""
    tensors = _list_tensors(source)
    if config.tied_embeddings and LM_HEAD in tensors:
        if EMBEDDING in tensors and not _are_equal(tensors[EMBEDDING], tensors[LM_HEAD]):
            _log.warning("tie_word_embeddings is set, but %s differs; using it", LM_HEAD)
            config = replace(config, tied_embeddings=False)
        else:
            tensors[EMBEDDING] = tensors.pop(LM_HEAD)

    model = Decoder(config, placement)
    recipes = [(param, parts_of(path, param.shape, config)) for path, param in parameters(model)]
    _check_complete([part for _, parts in recipes for part in parts], tensors, source)
    for param, parts in recipes:
        abstract = param.get_value()
        array = jax.device_put(_assemble(abstract, parts, tensors), abstract.sharding)
        param.set_value(array.block_until_ready())
    return model


def parameters(model: Decoder) -> list[tuple[Any, nnx.Param[Any]]]:
    return [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)]


def _list_tensors(source: Source) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path, promised in source.weight_files().items():
        found = (safetensors_file if path.suffix == ".safetensors" else torch_file).list_tensors(
            path
        )
        if absent := (promised or set()) - found.keys():
            raise CheckpointError(f"{path} lacks tensors that its index lists: {_some(absent)}")
        if repeated := found.keys() & tensors.keys():
            raise CheckpointError(f"{path} repeats tensors of another shard: {_some(repeated)}")
        tensors |= {name: tensor for name, tensor in found.items() if not name.endswith(_DERIVED)}
    return tensors


def _check_complete(parts: list[Part], tensors: dict[str, StoredTensor], source: Source) -> None:
    where, needed = source.repo_id or source.folder, {part.name for part in parts}
    faults = []
    if missing := needed - tensors.keys():
        faults.append(f"lacks tensors that config.json calls for: {_some(missing)}")
    if unused := tensors.keys() - needed:
        faults.append(f"has tensors that config.json has no place for: {_some(unused)}")
    if faults:
        raise CheckpointError(f"{where} {'; and '.join(faults)}")
    for part in parts:
        if (shape := tensors[part.name].shape) != part.shape:
            raise CheckpointError(
                f"{where}: {part.name} has shape {shape}, but config.json calls for {part.shape}"
            )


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


def _some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:4]) + (f" and {len(listed) - 4} more" if len(listed) > 4 else "")
