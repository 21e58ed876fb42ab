"""The one form that every quantised weight is read into."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxllm.quantization.config import Scheme


class QuantizedWeight(NamedTuple):
    """The weight is `(values - zero) * scale`. A row's last group may be short."""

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

    def read(self) -> np.ndarray:
        """Returns the dequantised weight."""
        values, scale, zero, _, order = self.read_quantized()
        group = np.arange(self.shape[1]) // (self.scheme.group_size or self.shape[1])
        weight = values.astype(np.float32) - (0 if zero is None else zero[:, group])
        weight *= scale[:, group]
        return weight if order is None else weight[:, np.argsort(order)]
