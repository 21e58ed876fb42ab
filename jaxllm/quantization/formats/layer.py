"""The quantisation rule for some linear layers, and checked access to a layer's tensors."""

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from jaxllm.errors import CheckpointError
from jaxllm.quantization.config import Scheme
from jaxllm.weights.tensors import FLOATS


@dataclass(frozen=True)
class Rule:
    scheme: Scheme
    pattern: str = ""  # a regular expression for the start of their names
    block_rows: int = 1  # consecutive outputs that share a scale
    is_symmetric: bool = True
    lowers_zeros: bool = False  # GPTQ's first version stores each zero point less one


INDICES = (np.int32, np.int64)


@dataclass(frozen=True)
class Layer:
    where: object
    name: str
    tensors: dict[str, Any]  # all that have not been taken, of any layer

    def refuse(self, part: str, fault: str) -> NoReturn:
        raise CheckpointError(f"{self.where}: {self.name}.{part} {fault}")

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.tensors

    def drop(self, *parts: str) -> None:
        for part in parts:
            self.tensors.pop(f"{self.name}.{part}", None)

    def take(self, part: str, dtypes: tuple[Any, ...], *shapes: tuple[int, ...]) -> "Part":
        """Removes and checks one of the layer's tensors. With no `shapes`, any matrix will do."""
        if not self.has(part):
            self.refuse(part, "is missing")
        tensor = self.tensors.pop(f"{self.name}.{part}")
        shape = tuple(tensor.shape)
        if tensor.dtype not in dtypes:
            wanted = np.dtype(dtypes[0])
            self.refuse(part, f"has type {tensor.dtype}, but the quantisation calls for {wanted}")
        if (shape not in shapes) if shapes else (len(shape) != 2 or 0 in shape):
            size = shapes[0] if shapes else "a matrix"
            self.refuse(part, f"has shape {shape}, but the quantisation calls for {size}")
        return Part(self, part, tensor, shape)

    def take_number(self, part: str) -> "Part":
        return self.take(part, FLOATS, (1,), (), (1, 1))

    def take_order(self, part: str, inputs: int, group_size: int) -> np.ndarray | None:
        """Returns the order of inputs that makes groups consecutive, or None if they are."""
        if not self.has(part):
            return None
        groups = self.take(part, INDICES, (inputs,)).read()
        consecutive = np.arange(inputs) // (group_size or inputs)
        if np.array_equal(groups, consecutive) or (groups == -1).all():  # -1: never filled in
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], consecutive):
            self.refuse(part, f"does not put {group_size or inputs} inputs in each group")
        return order


@dataclass(frozen=True)
class Part:
    layer: Layer
    name: str
    tensor: Any
    shape: tuple[int, ...]

    def refuse(self, fault: str) -> NoReturn:
        self.layer.refuse(self.name, fault)

    def read(self) -> np.ndarray:
        return np.asarray(self.tensor.read())

    def scales(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            scales = self.read().astype(np.float32)
        if not np.isfinite(scales).all():
            self.refuse("holds a scale that is not finite")
        return scales

    def divisor(self) -> float:
        """Reads the one positive scale that activations are divided by."""
        if (scale := self.scales().item()) <= 0:
            self.refuse(f"must be above 0, not {scale}")
        return scale


def num_groups(count: int, size: int) -> int:
    return -(-count // (size or count))


def in_order(values: np.ndarray, order: np.ndarray | None) -> np.ndarray:
    return values if order is None else np.take(values, order, axis=1)


def num_words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Unpacks [rows, words] to a new [rows, count] uint8 array. `bits` is 4 or 8."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return octets[:, :count].copy()
    pairs = octets.astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return np.ascontiguousarray(pairs.view(np.uint8)[:, :count])


def pack_words(values: np.ndarray) -> np.ndarray:
    """Packs 4-bit values from [rows, count] uint8 to [rows, words] int32."""
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % 8)))
    return np.ascontiguousarray(padded[:, ::2] | padded[:, 1::2] << 4).view("<i4")


def to_signed(values: np.ndarray) -> np.ndarray:
    """Subtracts 128 from each uint8, in place."""
    values ^= 0x80
    return values.view(np.int8)
