"""What becomes of each stored tensor: it is copied, cast or quantised."""

import math
from collections.abc import Mapping
from functools import lru_cache, partial

import numpy as np

from convert.orbax_writer import Pending
from jaxllm.errors import ConfigError
from jaxllm.quantization.config import Scheme
from jaxllm.quantization.formats.compressed_tensors import unfold
from jaxllm.quantization.load import to_be_quantized
from jaxllm.quantization.quantize import quantize
from jaxllm.weights.tensors import FLOATS, Tensor


def plan(
    stored: Mapping[str, Tensor],
    dtype: str,
    schemes: Mapping[str, Scheme],
    casts: Mapping[str, bool],
) -> dict[str, Pending]:
    """Plans the arrays to write, and reads none yet. `schemes` names the tensors to quantise.
    Weights and biases are cast, unless `casts` says otherwise."""

    @lru_cache(1)  # tensors are written in the order of their names, so a weight's are neighbours
    def quantized(name: str, scheme: Scheme) -> dict[str, np.ndarray]:
        return unfold(name, to_be_quantized(name, stored[name], scheme).read_quantized())

    def part(name: str, scheme: Scheme, key: str) -> np.ndarray:
        return quantized(name, scheme)[key]

    # Any weight shows which tensors a quantised one is stored as.
    samples = {
        scheme: quantize(np.ones((8, 8 * (scheme.group_size or 1)), np.float32), scheme)
        for scheme in set(schemes.values())
    }
    pending = {}
    for name, tensor in stored.items():
        size = math.prod(tensor.shape) * tensor.dtype.itemsize
        if scheme := schemes.get(name):
            for at, key in enumerate(unfold(name, samples[scheme])):
                pending[key] = Pending(partial(part, name, scheme, key), 0 if at else size)
        elif (
            dtype != "auto"
            and casts.get(name, name.endswith((".weight", ".bias")))
            and tensor.dtype.name in FLOATS
        ):
            pending[name] = Pending(partial(_cast, name, tensor, dtype), size)
        else:  # packed values and their scales are among these
            pending[name] = Pending(tensor.read, size)
    return pending


def _cast(name: str, tensor: Tensor, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        array = tensor.read().astype(dtype, copy=False)
    if dtype == "float16" != tensor.dtype.name and np.isinf(array).any():
        raise ConfigError(f"{name} has values beyond float16's range; use --dtype bfloat16")
    return array
