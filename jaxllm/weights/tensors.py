"""Lists the tensors of a checkpoint's files, and checks them against what is needed."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxllm.errors import CheckpointError
from jaxllm.weights.formats import converted, git_lfs, safetensors_file, torch_file
from jaxllm.weights.formats.converted import MANIFEST
from jaxllm.weights.formats.file_version import Version

FLOATS = ("float32", "float16", "bfloat16", "float64")
DERIVED = "rotary_emb.inv_freq"  # old checkpoints store it, but it follows from the config
MEDUSA_PREFIX = re.compile(r"medusa_heads?\.")  # of heads that lie among a model's tensors


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


class Tensor(Shaped, Protocol):
    """A tensor in any file format or in memory. Its values are not read until they are needed."""

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def read(self) -> Callable[[], Any]:
        """Returns a NumPy or a JAX array, which may have rows of padding, or split inner axes."""


class ArrayTensor(NamedTuple):
    """A `Tensor` whose values are in this program's memory."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], Any]


def is_medusa_head(name: str) -> bool:
    return bool(MEDUSA_PREFIX.match(name))


def list_tensors(files: Mapping[Path, set[str] | None]) -> dict[str, Any]:
    """Lists the tensors in the result of `Source.weight_files`. They keep their files open."""
    with Version(files).unchanged():
        return _list_tensors(files)


def _list_tensors(files: Mapping[Path, set[str] | None]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for path, promised in files.items():
        git_lfs.refuse_pointer(path)
        reader = safetensors_file if path.suffix == ".safetensors" else torch_file
        found = (converted if path.name == MANIFEST else reader).list_tensors(path)
        if absent := (promised or set()) - found.keys():
            raise CheckpointError(f"{path} lacks tensors that its index lists: {some(absent)}")
        if repeated := found.keys() & tensors.keys():
            raise CheckpointError(f"{path} repeats tensors of another shard: {some(repeated)}")
        tensors |= {name: tensor for name, tensor in found.items() if not name.endswith(DERIVED)}
    return tensors


def check_complete(
    where: object,
    tensors: Mapping[str, Tensor],
    shapes: Mapping[str, tuple[int, ...]],
    authority: str,
) -> None:
    """Refuses tensors unless they are floats, with exactly the names and shapes in `shapes`."""
    faults = []
    if missing := shapes.keys() - tensors.keys():
        faults.append(f"lacks tensors that {authority} calls for: {some(missing)}")
    if unused := tensors.keys() - shapes.keys():
        faults.append(f"has tensors that {authority} has no place for: {some(unused)}")
    if faults:
        raise CheckpointError(f"{where} {'; and '.join(faults)}")
    for name, shape in shapes.items():
        tensor = tensors[name]
        if tensor.shape != shape:
            raise CheckpointError(
                f"{where}: {name} has shape {tensor.shape}, but {authority} calls for {shape}"
            )
        if tensor.dtype.name not in FLOATS:
            raise CheckpointError(f"{where}: {name} has the unsupported type {tensor.dtype}")


def some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:4]) + (f" and {len(listed) - 4} more" if len(listed) > 4 else "")
