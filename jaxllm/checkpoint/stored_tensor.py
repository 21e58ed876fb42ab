"""A tensor's place in a file, whatever the file's format."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxllm.types.errors import CheckpointError


class StoredTensor(NamedTuple):
    path: Path
    offset: int  # in bytes
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in elements; None is row-major
    checksum: int | None = None  # of its values, where the format has one

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        if self.strides is None or 0 in self.shape:
            return math.prod(self.shape) * self.dtype.itemsize
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    def map(self) -> np.ndarray:
        """A read-only view of the file. Its memory is given back when the view is dropped."""
        return self._view(np.memmap(self.path, np.uint8, "r", self.offset, self.span))

    def copy(self) -> np.ndarray:
        """A copy, for a file that may be written meanwhile: a mapped one that shrinks kills the
        process."""
        data = np.fromfile(self.path, np.uint8, self.span, offset=self.offset)
        if len(data) < self.span:
            raise CheckpointError(f"{self.path} is truncated")
        return self._view(data)

    def _view(self, data: np.ndarray) -> np.ndarray:
        strides = self.strides and tuple(step * self.dtype.itemsize for step in self.strides)
        return np.ndarray(self.shape, self.dtype, data, strides=strides)
