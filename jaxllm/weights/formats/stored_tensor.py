"""A tensor's place in a file, whatever the file's format."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxllm.weights.formats.file_version import OpenFile


class StoredTensor(NamedTuple):
    file: OpenFile
    offset: int  # in bytes
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in elements; None is row-major

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        if self.strides is None or 0 in self.shape:
            return math.prod(self.shape) * self.dtype.itemsize
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    def read(self, rows: range | None = None) -> np.ndarray:
        """Reads the tensor. Given `rows`, the others may be left as zeros, which take no memory."""
        data, start, stop = np.zeros(self.span, np.uint8), 0, self.span
        strides = self.strides and tuple(step * self.dtype.itemsize for step in self.strides)
        array = np.ndarray(self.shape, self.dtype, data, strides=strides)
        if rows is not None and array.flags.c_contiguous:
            start, stop = rows.start * array[:1].nbytes, rows.stop * array[:1].nbytes
        self.file.read_into(data[start:stop].data, self.offset + start)
        return array
