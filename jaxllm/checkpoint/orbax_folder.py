"""Lists and reads the tensors of a converted folder.

Each is read with TensorStore, as Orbax itself does. Orbax's own restore would parse the whole
tree's metadata for every tensor, and wait for every other JAX process.
"""

import itertools
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (it gives NumPy the names of its types)
import numpy as np

from jaxllm.checkpoint.json_file import read_json
from jaxllm.checkpoint.manifest import MANIFEST, WEIGHTS, read_manifest, refuse_damaged

ARRAY_FILE = "zarr.json"  # describes the tensor in whose folder it lies
_BLOCK_BYTES = 2**24  # part of the format: checksums depend on it


class OrbaxTensor(NamedTuple):
    """Stands where a `StoredTensor` would. Its checksum ties it to the manifest that was read."""

    path: Path  # a folder
    dtype: np.dtype
    shape: tuple[int, ...]
    checksum: int

    def map(self) -> np.ndarray:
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
    """Missing and truncated files are found now, and changed bytes when they are read."""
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
    """The names of the files that may hold the values of the tensor in `path`."""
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
    """The manifest's entry for an array that was written to `path`."""
    return {
        "dtype": array.dtype.name,
        "shape": array.shape,
        "bytes": _size_on_disk(path),
        "checksum": checksum(array),
    }


def checksum(array: np.ndarray) -> int:
    """The CRC-32 of its blocks' CRC-32s, which threads can compute side by side."""
    data = array.reshape(-1).view(np.uint8)
    blocks = (data[at : at + _BLOCK_BYTES].data for at in range(0, len(data), _BLOCK_BYTES))
    with ThreadPoolExecutor() as pool:
        return zlib.crc32(np.array(list(pool.map(zlib.crc32, blocks)), "<u4").tobytes())


def _size_on_disk(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
