"""Writes safetensors files and the small files beside them, whole or not at all."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from jaxllm.errors import CheckpointError, ConfigError
from jaxllm.weights.formats import safetensors_file
from jaxllm.weights.staging import OutputFolder, resolved
from jaxllm.weights.tensors import ArrayTensor, Tensor

SHARD_BYTES = 5 * 10**9
# In each weight file's metadata, this lists all that was saved, which a later save may replace.
_SAVED_FILES = "jaxllm_files"


class Contents(NamedTuple):
    stem: Literal["model", "adapter_model"]  # of the weight files' names
    tensors: Mapping[str, Tensor]  # which are read once each, in this order
    files: Mapping[str, bytes]


def write_folder(folder: str, contents: Contents) -> None:
    """The host holds one tensor at a time. A tensor is cast to the type that it declares."""
    shards, files = _shards(contents), dict(contents.files)
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(map(safetensors_file.size, contents.tensors.values()))},
            "weight_map": {name: file for file, names in shards.items() for name in names},
        }
        files["model.safetensors.index.json"] = f"{json.dumps(index, indent=2)}\n".encode()
    metadata = {"format": "pt", _SAVED_FILES: json.dumps(sorted([*files, *shards]))}
    try:
        with _output_folder(resolved(folder), contents.stem).staged() as new:
            for file, names in shards.items():
                tensors = {name: _cast(name, contents.tensors[name]) for name in names}
                safetensors_file.write(new / file, tensors, metadata)
            for file, content in files.items():  # last, so that a killed run leaves no config
                (new / file).parent.mkdir(exist_ok=True)
                (new / file).write_bytes(content)
    except OSError as error:
        raise ConfigError(f"{folder} cannot be written: {error.strerror or error}") from error


def _shards(contents: Contents) -> dict[str, list[str]]:
    """Lists each file's tensors. PEFT reads only a single file."""
    shards, used = [list[str]()], 0
    for name, tensor in contents.tensors.items():
        size = safetensors_file.size(tensor)
        if used and used + size > SHARD_BYTES and contents.stem == "model":
            shards.append([])
            used = 0
        shards[-1].append(name)
        used += size
    if (count := len(shards)) == 1:
        return {f"{contents.stem}.safetensors": shards[0]}
    return {f"model-{n:05}-of-{count:05}.safetensors": own for n, own in enumerate(shards, 1)}


def _cast(name: str, tensor: Tensor) -> ArrayTensor:
    def read() -> np.ndarray:
        given = tensor.read()
        with np.errstate(over="ignore"):
            array = given.astype(tensor.dtype, copy=False)
        if array.dtype != given.dtype and (np.isinf(array) & np.isfinite(given)).any():
            raise ConfigError(f"{name} has values beyond {array.dtype}'s range; give another dtype")
        return array

    return ArrayTensor(tensor.shape, tensor.dtype, read)


def _output_folder(path: Path, stem: str) -> OutputFolder:
    kind = "a model" if stem == "model" else "an adapter"
    return OutputFolder(
        path=path,
        work=path.parent / f".{path.name}.saving",
        writer="save_model",
        own_files=partial(_saved_files, stem),
        if_foreign=f"{kind} replaces only {kind} that save_model wrote",
    )


def _saved_files(stem: str, folder: Path) -> set[Path] | None:
    for path in folder.glob(f"{stem}*.safetensors"):
        with suppress(CheckpointError, OSError, ValueError, KeyError, TypeError):
            return set(map(Path, json.loads(safetensors_file.read_metadata(path)[_SAVED_FILES])))
    return None
