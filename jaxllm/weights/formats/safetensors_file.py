"""Lists the tensors of a safetensors file.

The `safetensors` library is not used for this: it maps the file into memory, so a file that is
truncated meanwhile would kill the process.
"""

import json
from pathlib import Path

import ml_dtypes
import numpy as np

from jaxllm.errors import CheckpointError
from jaxllm.weights.formats.file_version import OpenFile
from jaxllm.weights.formats.stored_tensor import StoredTensor

_DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
_DTYPES |= {"F8_E4M3": ml_dtypes.float8_e4m3fn, "I8": np.int8, "U8": np.uint8}
_DTYPES |= {"I32": np.int32, "I64": np.int64}
_MAX_HEADER_BYTES = 10**8  # the format's own limit


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    try:
        file = OpenFile(path)
        header, data_start = _read_header(file)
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


def _read_header(file: OpenFile) -> tuple[dict[str, object], int]:
    """Returns the tensors' entries by name, and the offset at which their data starts."""
    file.read_into(prefix := memoryview(bytearray(min(8, file.size))), 0)
    if (length := int.from_bytes(prefix, "little")) > min(file.size - 8, _MAX_HEADER_BYTES):
        raise ValueError("it has no whole header")
    file.read_into(memoryview(text := bytearray(length)), 8)
    if not isinstance(header := json.loads(text.decode()), dict):
        raise ValueError("its header is not a JSON object")
    header.pop("__metadata__", None)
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
