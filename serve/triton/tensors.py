"""Decodes and encodes tensors. A BYTES tensor is an array of `str` objects."""

import math
import struct
from typing import Any

import ml_dtypes
import numpy as np

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from serve.limits import MAX_ANSWER_BYTES, MAX_OUTPUTS

_DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BYTES": np.dtype(object),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}
_LENGTH = struct.Struct("<I")
_MAX_STRINGS = 64 * MAX_OUTPUTS
_check = Checks(RequestError)


def check_datatype(name: str, given: object, declared: str) -> str:
    """Accepts any width and sign of the declared type, since the back end's releases differ."""
    datatype = _check.choice(f"{name}: datatype", given, _DTYPES)
    if _element_types(datatype) != _element_types(declared):
        _check.refuse(f"{name}: datatype", declared, given)
    return datatype


def from_values(name: str, datatype: str, values: Any) -> np.ndarray:
    """Returns a flat array from a JSON list, which may be nested."""
    if not isinstance(values, list):
        _check.refuse(f"{name}: data", "a list", values)
    while values and all(type(value) is list for value in values):
        values = [value for row in values for value in row]
    allowed = _element_types(datatype)
    if not set(map(type, values)).issubset(allowed):
        wrong = next(value for value in values if type(value) not in allowed)
        _check.refuse(name, f"of the type {datatype}", wrong)
    try:
        with np.errstate(over="ignore"):  # infinities are refused where they matter
            return np.array(values, _DTYPES[datatype])
    except (OverflowError, TypeError):
        raise RequestError(f"{name} has a value that does not fit in {datatype}") from None


def from_bytes(name: str, datatype: str, data: bytes | memoryview) -> np.ndarray:
    if datatype == "BYTES":
        return from_strings(name, _split(name, data))
    if len(data) % (dtype := _DTYPES[datatype]).itemsize:
        raise RequestError(f"{name} has {len(data)} bytes, which is no number of {datatype} values")
    return np.frombuffer(data, np.uint8) != 0 if datatype == "BOOL" else np.frombuffer(data, dtype)


def from_strings(name: str, strings: list[bytes]) -> np.ndarray:
    try:
        return np.array([string.decode() for string in strings], object)
    except UnicodeDecodeError as error:
        raise RequestError(f"{name} is not UTF-8: see byte {error.start}") from None


def num_rows(shape: object) -> int:
    """Returns the batch size of a shape that has not been checked yet."""
    claimed = shape[0] if isinstance(shape, list) and shape else 1
    return min(max(claimed, 1), MAX_OUTPUTS) if isinstance(claimed, int) else 1


def shaped(name: str, flat: np.ndarray, shape: object) -> np.ndarray:
    if not isinstance(shape, list) or len(shape) > 8:
        _check.refuse(f"{name}: shape", "a short list of sizes", shape)
    sizes = [_check.integer(f"{name}: each size in shape", size, 0, 2**31) for size in shape]
    if math.prod(sizes) != len(flat) or math.prod(filter(None, sizes)) > 2**40:
        raise RequestError(f"{name} has {len(flat)} values, which is not the shape {sizes}")
    return flat.reshape(sizes)


def to_bytes(tensor: np.ndarray) -> bytes:
    if tensor.dtype != object:
        return tensor.tobytes()
    return b"".join(_LENGTH.pack(len(data)) + data for data in map(str.encode, tensor.flat))


def stacked(tensors: list[np.ndarray], padding: float, value_bytes: int = 0) -> np.ndarray:
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    if len(tensors) * math.prod(shape) * value_bytes > MAX_ANSWER_BYTES:
        raise RequestError(
            f"the answer is too large when padded to {[len(tensors), *shape]}; send fewer rows, "
            "or use a stream"
        )
    result = np.full((len(tensors), *shape), padding, tensors[0].dtype)
    for row, tensor in zip(result, tensors, strict=True):
        row[tuple(map(slice, tensor.shape))] = tensor
    return result


def _element_types(datatype: str) -> tuple[type, ...]:
    if "INT" in datatype:
        return (int,)
    return {"BOOL": (bool,), "BYTES": (str,)}.get(datatype, (int, float))


def _split(name: str, data: bytes | memoryview) -> list[bytes]:
    strings, at = list[bytes](), 0
    while at + _LENGTH.size <= len(data) and len(strings) < _MAX_STRINGS:
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        strings.append(bytes(data[start:at]))
    if at != len(data):
        raise RequestError(f"{name}: its bytes are not up to {_MAX_STRINGS} strings with lengths")
    return strings
