"""Lists the tensors of a safetensors file."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxllm.checkpoint.stored_tensor import StoredTensor
from jaxllm.types.errors import CheckpointError

_DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
_DTYPES |= {"F8_E4M3": ml_dtypes.float8_e4m3fn, "I8": np.int8, "U8": np.uint8}
_DTYPES |= {"I32": np.int32, "I64": np.int64}


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    """The library checks the file. Reading through it would copy each tensor once more."""
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged: {error}") from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise CheckpointError(f"{path}: {name} has the unsupported type {entry['dtype']}")
        offset, dtype = data_start + entry["data_offsets"][0], np.dtype(_DTYPES[entry["dtype"]])
        tensors[name] = StoredTensor(path, offset, dtype, tuple(entry["shape"]))
    return tensors
