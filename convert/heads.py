"""Puts Medusa heads among a model's tensors, where `drafter="auto"` finds them."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from jaxllm.models.config import ModelConfig
from jaxllm.speculative.config import Medusa
from jaxllm.speculative.medusa.layout import VLLM, StoredHeads
from jaxllm.speculative.medusa.load import find_heads, locate_heads
from jaxllm.speculative.medusa.tree_file import read_tree, tree_as_json
from jaxllm.weights.source import HEADS_FILES, TREE_FILE, Source
from jaxllm.weights.tensors import ArrayTensor, is_medusa_head

_log = logging.getLogger("jaxllm.convert")
_PREFIX = "medusa_heads."
# What a model's config may say of the heads that it had before.
_SETTINGS = ("medusa", "medusa_num_heads", "medusa_num_layers", "original_lm_head")


class Contents(NamedTuple):
    tensors: dict[str, Any]  # not read yet
    settings: dict[str, Any]  # config.json
    files: dict[str, bytes]  # the small ones
    sources: list[Path]  # where all this comes from


def with_heads(
    contents: Contents, name: str, model: Source, config: ModelConfig, choice: Medusa
) -> Contents:
    """Adds the chosen heads in place of any that the model has. `name` is the user's for it."""
    source, file = (model, None) if choice.path == name else locate_heads(str(choice.path))
    present = find_heads(source, file, config)
    kept = present.first(choice.num_heads)
    files = {file: content for file, content in contents.files.items() if file != TREE_FILE}
    files |= _tree(source.folder, present.shape.num_heads, kept.shape.num_heads)

    has_file = file or any((source.folder / own).is_file() for own in HEADS_FILES)
    if source.folder.samefile(model.folder) and not has_file:  # in place, and perhaps quantised
        dropped = _modules(present) - _modules(kept)
        tensors = {
            name: tensor
            for name, tensor in contents.tensors.items()
            if not is_medusa_head(name) or _module(name.partition(".")[2]) not in dropped
        }
        return contents._replace(tensors=tensors, files=files)

    moved: dict[str, Any] = {
        n: t for n, t in (kept.tensors or {}).items() if _module(n) in _modules(kept)
    }
    if any(hasattr(tensor, "scheme") for tensor in moved.values()):
        _log.warning("The heads of %s are quantised; they are stored dequantised", choice.path)
    if (ids := kept.token_map) is not None:
        moved["token_map"] = ArrayTensor(ids.shape, ids.dtype, ids.copy)
    tensors = {n: t for n, t in contents.tensors.items() if not is_medusa_head(n)}
    tensors |= {_PREFIX + name: tensor for name, tensor in moved.items()}
    settings = {key: value for key, value in contents.settings.items() if key not in _SETTINGS}
    if kept.naming == VLLM and 0 < kept.shape.num_projections < kept.shape.num_heads:
        settings["original_lm_head"] = True
    return Contents(tensors, settings, files, [*contents.sources, file or source.folder])


def _modules(heads: StoredHeads) -> set[str]:
    blocks = (heads.block_names(block, "weight") for block in range(heads.shape.num_blocks))
    return {_module(name) for names in (*blocks, heads.projection_names()) for name in names}


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _tree(folder: Path, num_present: int, num_kept: int) -> dict[str, bytes]:
    if (tree := read_tree(folder, num_present)) is None:
        return {}
    if tree.max_depth <= num_kept:
        return {TREE_FILE: (folder / TREE_FILE).read_bytes()}
    return {TREE_FILE: tree_as_json(tree.cut(num_kept), []).encode()}
