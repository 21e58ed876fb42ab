"""Finds Medusa heads, and reads them onto the devices."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from jaxllm.layers.sharding import Placement
from jaxllm.models.config import ModelConfig
from jaxllm.quantization.load import common_scheme, fill_quantized, with_quantized
from jaxllm.speculative.medusa.heads import Heads, HeadsShape, QuantizedHeads, make_heads
from jaxllm.speculative.medusa.layout import MEDUSA, StoredHeads, recognise
from jaxllm.weights.assembly import Part, load, put
from jaxllm.weights.dummy import randomize
from jaxllm.weights.formats.json_file import ConfigSection
from jaxllm.weights.source import HEADS_FILES, WEIGHT_FILES, Source
from jaxllm.weights.tensors import is_medusa_head, list_tensors


def locate_heads(name: str) -> tuple[Source, Path | None]:
    """Returns the heads' folder, and their file if `name` is one."""
    try:
        file = Path(name).expanduser()
        is_file = file.is_file()
    except (OSError, RuntimeError):
        is_file = False  # `Source.find` says what is wrong with it
    return (Source(file.parent), file) if is_file else (Source.find(name), None)


def find_heads(
    source: Source, file: Path | None, config: ModelConfig, *, dummy: bool = False
) -> StoredHeads:
    """Lists the heads' tensors without reading any. `dummy` takes a shape from `config.json`."""
    if dummy:
        return StoredHeads(_declared_shape(source.config, config), MEDUSA, None)
    files = {file: None} if file else source.find_files(HEADS_FILES)
    if not files:  # they must be among a model's tensors
        source.weight_files((*HEADS_FILES, *WEIGHT_FILES))  # or this refuses, naming both kinds
    has_config = (source.folder / "config.json").is_file()
    shares_first = has_config and source.config.get("original_lm_head") is True
    where = file or source.where
    tensors = with_quantized(where, source, list_tensors(files) if files else source.tensors)
    return _kept_quantized(recognise(where, tensors, shares_first, config))


def has_heads(model: Source) -> bool:
    """Whether heads are stored with a model, beside its tensors or among them."""
    # Ask the hub for a file only if the config speaks of heads.
    is_declared = "medusa_num_heads" in model.config.raw
    if (model if is_declared else Source(model.folder)).find_files(HEADS_FILES):
        return True
    return any(map(is_medusa_head, model.tensors))


def load_heads(
    stored: StoredHeads, config: ModelConfig, placement: Placement
) -> Heads | QuantizedHeads:
    heads, tensors = make_heads(stored.shape, config.hidden_size, placement), stored.tensors
    if tensors is None:
        # Small weights would leave the hidden state as it is, and so draft any token that repeats.
        return randomize(heads, scale=1.0)
    if isinstance(heads, QuantizedHeads):
        _fill_quantized_heads(heads, stored, tensors)
        return heads

    def fill(param: nnx.Param[Any], names: list[str], rows: np.ndarray | None = None) -> None:
        def read(name: str) -> np.ndarray:
            values = tensors[name].read()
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
    """Heads stay quantised unless they share a projection, cut it, or differ in their schemes."""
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
                values = np.zeros(shape[0]) if bias is None else bias.read()
                put(linear.bias, "bias", values)


def _declared_shape(hf: ConfigSection, config: ModelConfig) -> HeadsShape:
    raw, check = hf.raw, hf.check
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
