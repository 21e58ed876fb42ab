"""Takes one linear layer's tensors out of a checkpoint's, and checks them."""

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from jaxllm.checkpoint.tensors import FLOATS
from jaxllm.types.errors import CheckpointError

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
        """With no `shapes`, any matrix will do."""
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
        """The order that makes groups consecutive, given each input's group; None if they are."""
        if not self.has(part):
            return None
        groups = self.take(part, INDICES, (inputs,)).map()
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

    def map(self) -> np.ndarray:
        return np.asarray(self.tensor.map())

    def scales(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            scales = self.map().astype(np.float32)
        if not np.isfinite(scales).all():
            self.refuse("holds a scale that is not finite")
        return scales

    def divisor(self) -> float:
        """One scale that activations are divided by."""
        if (scale := self.scales().item()) <= 0:
            self.refuse(f"must be above 0, not {scale}")
        return scale


def num_groups(count: int, size: int) -> int:
    return -(-count // (size or count))


def in_order(values: np.ndarray, order: np.ndarray | None) -> np.ndarray:
    return values if order is None else np.take(values, order, axis=1)
