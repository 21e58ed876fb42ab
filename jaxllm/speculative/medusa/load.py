"""Finds Medusa heads, and reads them onto the devices."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError
from jaxllm.layers.linear import Placement
from jaxllm.models.config import HeadsShape, ModelConfig
from jaxllm.quantization.load import common_scheme, fill_quantized, with_quantized
from jaxllm.speculative.medusa.heads import Heads, QuantizedHeads, make_heads
from jaxllm.speculative.medusa.layout import MEDUSA, StoredHeads, is_head_of_model, recognise
from jaxllm.weights.assembly import load, put
from jaxllm.weights.dummy import randomize
from jaxllm.weights.formats.json_file import read_json
from jaxllm.weights.source import HEADS_FILES, WEIGHT_FILES, Source
from jaxllm.weights.tensors import list_tensors
from jaxllm.weights.weight_map import Part


def locate_heads(name: str) -> tuple[Source, Path | None]:
    """Their folder, and their file if `name` is one."""
    try:
        file = Path(name).expanduser()
        is_file = file.is_file()
    except (OSError, RuntimeError):
        is_file = False  # `Source.find` says what is wrong with it
    return (Source(file.parent), file) if is_file else (Source.find(name), None)


def find_heads(
    source: Source, file: Path | None, config: ModelConfig, *, dummy: bool = False
) -> StoredHeads:
    """No weight is read yet. `dummy` takes only a shape, from `config.json`."""
    path = source.folder / "config.json"
    if dummy:
        return StoredHeads(_declared_shape(path, config), MEDUSA, None)
    files = {file: None} if file else source.find_files(HEADS_FILES)
    if not files:  # they must be among a model's tensors
        source.weight_files((*HEADS_FILES, *WEIGHT_FILES))  # or this refuses, naming both kinds
    shares_first = path.is_file() and read_json(path).get("original_lm_head") is True
    where = file or source.repo_id or source.folder
    tensors = with_quantized(where, source.folder, list_tensors(files) if files else source.tensors)
    return _kept_quantized(recognise(where, tensors, shares_first, config))


def has_heads(model: Source) -> bool:
    """Whether heads are stored with a model, beside its tensors or among them."""
    # Ask the hub for a file only if the config speaks of heads.
    is_declared = "medusa_num_heads" in read_json(model.folder / "config.json")
    if (model if is_declared else Source(model.folder)).find_files(HEADS_FILES):
        return True
    return any(map(is_head_of_model, model.tensors))


def load_heads(
    stored: StoredHeads, config: ModelConfig, placement: Placement
) -> Heads | QuantizedHeads:
    heads, tensors = make_heads(stored.shape, config.hidden_size, placement), stored.tensors
    if tensors is None:
        # Small weights would leave the hidden state as it is, and so guess any token that repeats.
        return randomize(heads, scale=1.0)
    if isinstance(heads, QuantizedHeads):
        _fill_quantized_heads(heads, stored, tensors)
        return heads

    def fill(param: nnx.Param[Any], names: list[str], rows: np.ndarray | None = None) -> None:
        def read(name: str) -> np.ndarray:
            values = tensors[name].map()
            return values if rows is None or len(values) == len(rows) else values[rows]

        parts = []
        for head, name in enumerate(names):
            if name in tensors:  # a bias may be absent
                count, *rest = tensors[name].shape
                shape = (count if rows is None else len(rows), *rest)
                parts.append(Part(name, shape, shape, (head, slice(shape[0]))))
        load(param, parts, read)

    for index, block in enumerate(heads.blocks):
        fill(block.weight, stored.block_names(index, "weight"))
        fill(block.bias, stored.block_names(index, "bias"))
    if heads.projection is not None:
        fill(heads.projection, stored.projection_names(), stored.token_map)
    return heads


def _kept_quantized(stored: StoredHeads) -> StoredHeads:
    """Unless they share a projection, cut it, or differ in their schemes; then they are widened."""
    shape, tensors = stored.shape, stored.tensors or {}
    if shape.num_projections != shape.num_heads or stored.token_map is not None:
        return stored
    scheme = common_scheme(t for name, t in tensors.items() if name.endswith(".weight"))
    return replace(stored, shape=replace(shape, scheme=scheme))


def _fill_quantized_heads(
    heads: QuantizedHeads, stored: StoredHeads, tensors: Mapping[str, Any]
) -> None:
    names = [stored.block_names(index, "weight") for index in range(len(heads.blocks))]
    for linears, own in zip(
        [*heads.blocks, heads.projection], [*names, stored.projection_names()], strict=True
    ):
        for linear, name in zip(linears, own, strict=True):
            shape = tensors[name].shape
            fill_quantized(linear, [Part(name, shape, shape, (slice(shape[0]),))], tensors)
            if linear.bias is not None:
                bias = tensors.get(name.removesuffix("weight") + "bias")
                values = np.zeros(shape[0]) if bias is None else bias.map()
                put(linear.bias, "bias", values)


def _declared_shape(path: Path, config: ModelConfig) -> HeadsShape:
    raw, check = read_json(path), Checks(CheckpointError, f"{path}: ")
    if raw.get("model_type") == "medusa":
        names, shared = (
            ("num_heads", "num_hidden_layers"),
            1 if raw.get("original_lm_head") else None,
        )
    elif isinstance(raw.get("medusa"), dict):  # ModelOpt's
        raw, names, shared = raw["medusa"], ("num_medusa_heads", "num_medusa_layers"), None
    else:
        names = "medusa_num_heads", "medusa_num_layers"
        shared = 0 if raw.get("version") == "2" else None
    num_heads = check.integer(names[0], raw.get(names[0]), 1, 100)
    num_blocks = check.integer(names[1], raw.get(names[1], 1), 0, 100)
    num_projections = num_heads if shared is None else shared
    return HeadsShape(num_heads, num_blocks, num_projections, config.vocab_size)
