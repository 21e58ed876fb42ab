"""Lists the tensors of a file written by `torch.save`, without PyTorch and without running code.

Such a file is a pickle that refers to storages by key. Since PyTorch 1.6 both lie in a zip
archive, uncompressed; before that, the storages followed a run of pickles.
"""

import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxllm.checkpoint.stored_tensor import StoredTensor
from jaxllm.types.errors import CheckpointError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "BFloat16Storage": ml_dtypes.bfloat16,
    "HalfStorage": np.float16,
    "FloatStorage": np.float32,
    "DoubleStorage": np.float64,
    "IntStorage": np.int32,
    "LongStorage": np.int64,
}


class _Storage(NamedTuple):
    key: str
    dtype: np.dtype


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _TensorsOnly(pickle.Unpickler):
    """The pickle is handed only strings and fresh functions, so it can alter nothing of ours."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.dtypes: dict[str, np.dtype] = {}  # of each storage met

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return lambda *items: OrderedDict(*items)
            case "torch._utils", "_rebuild_tensor_v2" | "_rebuild_tensor":
                return lambda *fields: _View(*fields[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda view, *_: view
            case "torch", _ if name in _DTYPES:
                return name
        raise ValueError(f"it refers to {module}.{name}; only tensors are allowed")

    def persistent_load(self, pid: Any) -> _Storage:
        _, kind, key, *_ = pid
        return _Storage(key, self.dtypes.setdefault(key, np.dtype(_DTYPES[kind])))


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            content, storages = _read_zip(file) if is_zip else _read_legacy(file)
        if not isinstance(content, dict):
            raise ValueError(f"it holds a {type(content).__name__}, not a dictionary of tensors")
        if any(start + size > path.stat().st_size for start, size in storages.values()):
            raise EOFError("a storage ends beyond the file")
        return {name: _locate(path, name, view, storages) for name, view in content.items()}
    except (zipfile.BadZipFile, pickle.UnpicklingError, EOFError, struct.error) as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error}") from error
    except Exception as error:  # a malformed pickle can raise nearly anything
        raise CheckpointError(f"{path} cannot be loaded: {error}") from error


def _read_zip(file: IO[bytes]) -> tuple[object, dict[str, tuple[int, int]]]:
    """The pickle's content, and each storage's start and size in bytes."""
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "data.pkl" not in entries:
            raise ValueError("the archive has no data.pkl")
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
            raise ValueError("the archive is compressed, which torch.save never does")
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise ValueError("it is not little-endian")
        with archive.open(entries["data.pkl"]) as data:
            content = _TensorsOnly(data).load()
    storages = {}
    for name, entry in entries.items():
        if name.startswith("data/"):
            file.seek(entry.header_offset + 26)  # the lengths of the local name and extra field
            start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            storages[name.removeprefix("data/")] = start, entry.file_size
    return content, storages


def _read_legacy(file: IO[bytes]) -> tuple[object, dict[str, tuple[int, int]]]:
    if _TensorsOnly(file).load() != _LEGACY_MAGIC:
        raise ValueError("it was not written by torch.save")
    for _ in ("format version", "system information"):
        _TensorsOnly(file).load()
    unpickler = _TensorsOnly(file)
    content, storages = unpickler.load(), {}
    for key in _TensorsOnly(file).load():
        size = struct.unpack("<Q", file.read(8))[0] * unpickler.dtypes[key].itemsize
        storages[key] = file.tell(), size
        file.seek(size, 1)
    return content, storages


def _locate(
    path: Path, name: object, view: object, storages: dict[str, tuple[int, int]]
) -> StoredTensor:
    if not (isinstance(name, str) and isinstance(view, _View)):
        raise ValueError(f"its entry {name!r:.100} is not a tensor")
    if not all(type(n) is int and n >= 0 for n in (view.offset, *view.shape, *view.strides)):
        raise ValueError(f"{name} has an invalid layout")
    if view.storage.key not in storages:
        raise ValueError(f"the data of {name} is missing")
    (start, size), dtype = storages[view.storage.key], view.storage.dtype
    offset = view.offset * dtype.itemsize
    tensor = StoredTensor(path, start + offset, dtype, tuple(view.shape), tuple(view.strides))
    if offset + tensor.span > size:
        raise ValueError(f"{name} reaches beyond its data")
    return tensor
