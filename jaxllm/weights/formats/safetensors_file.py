"""Lists the tensors of a safetensors file, and writes one.

The `safetensors` library is not used for this: it maps the file into memory, so a file that is
truncated meanwhile would kill the process. To write a file, it needs all its tensors in memory.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxllm.errors import CheckpointError
from jaxllm.weights.formats.file_version import OpenFile
from jaxllm.weights.formats.stored_tensor import StoredTensor

_DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
_DTYPES |= {"F8_E4M3": ml_dtypes.float8_e4m3fn, "I8": np.int8, "U8": np.uint8}
_DTYPES |= {"I32": np.int32, "I64": np.int64, "BOOL": np.bool_}
_MAX_HEADER_BYTES = 10**8  # the format's own limit


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    try:
        file = OpenFile(path)
        header, data_start = _read_header(file)
        header.pop("__metadata__", None)
        tensors = {name: _locate(file, name, entry, data_start) for name, entry in header.items()}
        end = data_start
        for offset, span in sorted((tensor.offset, tensor.span) for tensor in tensors.values()):
            if offset != end:
                raise ValueError("its tensors overlap or leave a gap")
            end += span
        if end != file.size:
            raise ValueError(f"it has {file.size} bytes, and its header calls for {end}")
    except CheckpointError:
        raise
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error}") from error
    return tensors


def read_metadata(path: Path) -> Any:
    return _read_header(OpenFile(path))[0].get("__metadata__", {})


def size(tensor: Any) -> int:
    """Returns the bytes that a tensor takes in a file."""
    return int(math.prod(tensor.shape) * tensor.dtype.itemsize)


def write(path: Path, tensors: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """Writes tensors that have a `shape`, a `dtype` and a `read`. It reads them in order."""
    kinds = {np.dtype(dtype): kind for kind, dtype in _DTYPES.items()}
    header: dict[str, Any] = {}
    end = 0
    # With the widest types first, every tensor is aligned for readers that map the file.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        if tensor.dtype not in kinds:
            raise CheckpointError(f"{name} has the unsupported type {tensor.dtype}")
        span = [end, end := end + size(tensor)]
        header[name] = {"dtype": kinds[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps({"__metadata__": metadata} | header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors.items():
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            file.write(tensor.read().reshape(tensor.shape).ravel().view(np.uint8))


def _read_header(file: OpenFile) -> tuple[dict[str, object], int]:
    """Returns the tensors' entries by name, and the offset at which their data starts."""
    file.read_into(prefix := memoryview(bytearray(min(8, file.size))), 0)
    if (length := int.from_bytes(prefix, "little")) > min(file.size - 8, _MAX_HEADER_BYTES):
        raise ValueError("it has no whole header")
    file.read_into(memoryview(text := bytearray(length)), 8)
    if not isinstance(header := json.loads(text.decode()), dict):
        raise ValueError("its header is not a JSON object")
    return header, 8 + length


def _locate(file: OpenFile, name: str, entry: object, data_start: int) -> StoredTensor:
    match entry:
        case {"dtype": str(kind), "shape": list(shape), "data_offsets": [start, stop]} if all(
            type(number) is int and 0 <= number < 2**63 for number in (start, stop, *shape)
        ):
            if kind not in _DTYPES:
                raise CheckpointError(f"{file.path}: {name} has the unsupported type {kind}")
            tensor = StoredTensor(file, data_start + start, np.dtype(_DTYPES[kind]), tuple(shape))
            if len(shape) <= 64 and tensor.span == stop - start:  # NumPy allows no more axes
                return tensor
    raise ValueError(f"the entry of {name!r:.200} is invalid")
