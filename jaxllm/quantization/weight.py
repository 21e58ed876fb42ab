"""The one form that every quantised weight is read into."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxllm.quantization.config import Scheme
from pallas_kernels.matmul import MatmulWeight
from pallas_kernels.matmul.reference import dequantize


class QuantizedWeight(NamedTuple):
    """The weight is `(values - zero) * scale`. A row's last group may be short.

    Experts lie one below another. MXFP4 is as the device holds it: see `MatmulWeight`.
    """

    values: np.ndarray  # [outputs, inputs] float8_e4m3fn, int8, or for int4 uint8 from 0 to 15
    scale: np.ndarray  # [outputs, groups] float32
    zero: np.ndarray | None = None  # [outputs, groups] uint8; int4 has it, and only int4
    input_scale: float | None = None  # with static activations
    order: np.ndarray | None = None  # [inputs] int32: the input of each column of `values`


class StoredQuantized(NamedTuple):
    """A quantised `Tensor`. Nothing is read until it is asked for."""

    scheme: Scheme
    shape: tuple[int, ...]
    read_quantized: Callable[[], QuantizedWeight]
    dtype: np.dtype = np.dtype(np.float32)  # of `read`

    def with_rows_split(self, num_experts: int) -> "StoredQuantized":
        """Gives the experts their own axis, if they are stored as one matrix."""
        if len(self.shape) > 2 or self.shape[0] % num_experts:
            return self
        return self._replace(shape=(num_experts, self.shape[0] // num_experts, self.shape[1]))

    def read(self) -> np.ndarray:
        """Returns the dequantised weight."""
        values, scale, zero, _, order = self.read_quantized()
        if self.scheme.kind == "mxfp4":
            packed = MatmulWeight(jnp.asarray(values), jnp.asarray(scale))
            return np.asarray(dequantize(packed, self.shape[-1], np.float32)).reshape(self.shape)
        group = np.arange(self.shape[-1]) // (self.scheme.group_size or self.shape[-1])
        weight = values.astype(np.float32) - (0 if zero is None else zero[:, group])
        weight *= scale[:, group]
        return (weight if order is None else weight[:, np.argsort(order)]).reshape(self.shape)
