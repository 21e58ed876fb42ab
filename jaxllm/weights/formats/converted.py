"""The file that marks a converted folder, and lists what it must hold."""

import itertools
import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import ml_dtypes  # noqa: F401  (it gives NumPy the names of its types)
import numpy as np

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError
from jaxllm.weights.formats.json_file import read_json

MANIFEST = "jaxllm.json"
WEIGHTS = "weights"  # the Orbax checkpoint
_FORMAT_VERSION = 1


def write_manifest(folder: Path, files: list[str], tensors: dict[str, Any]) -> None:
    """Writes the manifest. The small `files` get no checksums, since people edit them."""
    content = {"format_version": _FORMAT_VERSION, "files": sorted(files), "tensors": tensors}
    (folder / MANIFEST).write_text(json.dumps(content) + "\n")


def read_manifest(folder: Path) -> dict[str, Any]:
    """Checks the version and the small files, and returns the tensors' entries by name."""
    path = folder / MANIFEST
    raw, check = read_json(path), Checks(CheckpointError, f"{path}: ")
    if (version := check.integer("format_version", raw.get("format_version"), 1)) > _FORMAT_VERSION:
        raise CheckpointError(
            f"{folder} has format {version}, but this jaxllm reads up to {_FORMAT_VERSION}; "
            "upgrade jaxllm, or convert the model again"
        )
    files, tensors = raw.get("files"), raw.get("tensors")
    if not isinstance(files, list) or not isinstance(tensors, dict):
        refuse_damaged(folder, f"{MANIFEST} does not list its files and tensors")
    if missing := [str(file) for file in files if not (folder / str(file)).is_file()]:
        refuse_damaged(folder, f"it lacks {', '.join(missing)}")
    return tensors


def refuse_damaged(folder: Path, fault: str) -> NoReturn:
    raise CheckpointError(
        f"{folder} is damaged or incomplete: {fault}; copy or convert the model again"
    )


ARRAY_FILE = "zarr.json"  # describes the tensor in whose folder it lies
_BLOCK_BYTES = 2**24  # part of the format: checksums depend on it


class OrbaxTensor(NamedTuple):
    """A `Tensor` of a converted folder. Its checksum ties it to the manifest that was read."""

    path: Path  # a folder
    dtype: np.dtype
    shape: tuple[int, ...]
    checksum: int

    def read(self) -> np.ndarray:
        import tensorstore

        folder, name = self.path.parents[1], self.path.name
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(self.path.resolve())}}
        try:
            array = tensorstore.open(spec, read=True).result().read().result()
        except ValueError as error:
            refuse_damaged(folder, f"{name} cannot be read ({str(error).partition(':')[0]})")
        if (array.dtype, array.shape, checksum(array)) != (self.dtype, self.shape, self.checksum):
            refuse_damaged(folder, f"{name} does not match its checksum")
        return array


def list_tensors(manifest: Path) -> dict[str, OrbaxTensor]:
    """Lists a converted folder's tensors, and refuses missing or truncated files. Changed bytes are
    found when they are read."""
    folder, tensors = manifest.parent, dict[str, OrbaxTensor]()
    for name, entry in read_manifest(folder).items():
        path = folder / WEIGHTS / name
        try:
            dtype, shape = np.dtype(entry["dtype"]), tuple(map(int, entry["shape"]))
            tensors[name] = OrbaxTensor(path, dtype, shape, entry["checksum"])
            found, written = _size_on_disk(path), int(entry["bytes"])
        except (KeyError, TypeError, ValueError, OSError) as error:
            refuse_damaged(folder, f"the entry of {name} in {MANIFEST} is unusable ({error!r})")
        if found < written:
            refuse_damaged(folder, f"{name} has {found} of its {written} bytes")
    return tensors


def chunk_files(path: Path) -> list[str]:
    """Lists the files that may hold the values of the tensor in `path`."""
    try:
        array = read_json(path / ARRAY_FILE)
        sizes = zip(
            array["shape"], array["chunk_grid"]["configuration"]["chunk_shape"], strict=True
        )
        grid = itertools.product(*(range(-(-size // chunk)) for size, chunk in sizes))
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        refuse_damaged(path.parents[1], f"the {ARRAY_FILE} of {path.name} is unusable ({error})")
    return ["/".join(["c", *map(str, index)]) for index in grid]


def describe(path: Path, array: np.ndarray) -> dict[str, Any]:
    """Returns the manifest's entry for an array that was written to `path`."""
    return {
        "dtype": array.dtype.name,
        "shape": array.shape,
        "bytes": _size_on_disk(path),
        "checksum": checksum(array),
    }


def checksum(array: np.ndarray) -> int:
    """Returns the CRC-32 of its blocks' CRC-32s, which threads can compute in parallel."""
    data = array.reshape(-1).view(np.uint8)
    blocks = (data[at : at + _BLOCK_BYTES].data for at in range(0, len(data), _BLOCK_BYTES))
    with ThreadPoolExecutor() as pool:
        return zlib.crc32(np.array(list(pool.map(zlib.crc32, blocks)), "<u4").tobytes())


def _size_on_disk(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
