"""Lists the tensors of a file written by `torch.save`, without PyTorch and without running code.

Such a file is a pickle that refers to storages by key. Since PyTorch 1.6 both lie in a zip
archive, uncompressed; before that, the storages followed a run of pickles.
"""

import math
import struct
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxllm.errors import CheckpointError
from jaxllm.weights.formats import plain_pickle
from jaxllm.weights.formats.file_version import OpenFile
from jaxllm.weights.formats.stored_tensor import StoredTensor

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_PICKLE_BYTES = 2**22  # over 20,000 tensors
_MAX_AXES = 8
_DTYPES = {
    "BFloat16Storage": ml_dtypes.bfloat16,
    "HalfStorage": np.float16,
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "IntStorage": np.int32,
    "LongStorage": np.int64,
    "BoolStorage": np.bool_,
}


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


_NAMES = {
    "torch._utils._rebuild_tensor": lambda *fields: _View(*fields[:4]),
    "torch._utils._rebuild_tensor_v2": lambda *fields: _View(*fields[:4]),
    "torch._utils._rebuild_parameter": lambda view, *_: view,
    **{f"torch.{name}": np.dtype(dtype) for name, dtype in _DTYPES.items()},
}


def _unpickle(data: bytes) -> tuple[Any, dict[str, np.dtype], int]:
    """Returns the first pickle's content, its storages' types, and its length."""
    dtypes: dict[str, np.dtype] = {}

    def storage(reference: Any) -> _Storage:
        match reference:
            case ("storage", np.dtype() as dtype, str(key), *_):
                return _Storage(key, dtypes.setdefault(key, dtype))
        raise ValueError("it refers to something other than a storage")

    content, length = plain_pickle.load(data, _NAMES, storage)
    return content, dtypes, length


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            content, storages = _read_zip(file) if is_zip else _read_legacy(file)
        if not isinstance(content, dict):
            raise ValueError(f"it holds a {type(content).__name__}, not a dictionary of tensors")
        kept = OpenFile(path)
        if any(start + size > kept.size for start, size in storages.values()):
            raise EOFError("a storage ends beyond the file")
        return {name: _locate(kept, name, view, storages) for name, view in content.items()}
    except (zipfile.BadZipFile, EOFError, struct.error) as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error}") from error
    except Exception as error:  # a malformed archive can raise nearly anything
        raise CheckpointError(f"{path} cannot be loaded: {error}") from error


def _read_zip(file: IO[bytes]) -> tuple[object, dict[str, tuple[int, int]]]:
    """Returns the pickle's content, and each storage's start and size in bytes."""
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "data.pkl" not in entries:
            raise ValueError("the archive has no data.pkl")
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
            raise ValueError("the archive is compressed, which torch.save never does")
        if "byteorder" in entries:
            with archive.open(entries["byteorder"]) as order:
                if order.read(7) != b"little":
                    raise ValueError("it is not little-endian")
        if entries["data.pkl"].file_size > _MAX_PICKLE_BYTES:
            raise ValueError(f"its list of tensors takes more than {_MAX_PICKLE_BYTES >> 20} MiB")
        with archive.open(entries["data.pkl"]) as data:
            content, _, _ = _unpickle(data.read(_MAX_PICKLE_BYTES))
    storages = {}
    for name, entry in entries.items():
        if name.startswith("data/"):
            file.seek(entry.header_offset + 26)  # the lengths of the local name and extra field
            start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            storages[name.removeprefix("data/")] = start, entry.file_size
    return content, storages


def _read_legacy(file: IO[bytes]) -> tuple[object, dict[str, tuple[int, int]]]:
    def load() -> tuple[Any, dict[str, np.dtype]]:
        start = file.tell()
        content, dtypes, length = _unpickle(file.read(_MAX_PICKLE_BYTES))
        file.seek(start + length)
        return content, dtypes

    if load()[0] != _LEGACY_MAGIC:
        raise ValueError("it was not written by torch.save")
    _version, _system, (content, dtypes), (keys, _) = load(), load(), load(), load()
    storages = {}
    for key in keys:
        if not isinstance(key, str) or key not in dtypes:
            raise ValueError("it has a storage that no tensor uses")
        size = struct.unpack("<Q", file.read(8))[0] * dtypes[key].itemsize
        storages[key] = file.tell(), size
        file.seek(size, 1)
    return content, storages


def _locate(
    file: OpenFile, name: object, view: object, storages: dict[str, tuple[int, int]]
) -> StoredTensor:
    if not (isinstance(name, str) and isinstance(view, _View)):
        raise ValueError(f"its entry {name!r:.100} is not a tensor")
    if not _is_valid(view):
        raise ValueError(f"{name:.100} has an invalid layout")
    if view.storage.key not in storages:
        raise ValueError(f"the data of {name} is missing")
    (start, size), dtype = storages[view.storage.key], view.storage.dtype
    offset = view.offset * dtype.itemsize
    tensor = StoredTensor(file, start + offset, dtype, view.shape, view.strides)
    if offset + tensor.span > size:
        raise ValueError(f"{name} reaches beyond its data")
    return tensor


def _is_valid(view: _View) -> bool:
    match view:
        case _View(_Storage(), offset, tuple(shape), tuple(strides)):
            if len(shape) == len(strides) <= _MAX_AXES:
                is_natural = all(
                    type(n) is int and 0 <= n < 2**40 for n in (offset, *shape, *strides)
                )
                return is_natural and math.prod(filter(None, shape)) < 2**40
    return False
