"""An inference request with its tensors decoded, whether it came by HTTP or by gRPC."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxllm.errors import RequestError
from serve.field_limits import FieldLimits
from serve.limits import BINARY_LOGIT_BYTES, JSON_LOGIT_BYTES, MAX_OUTPUTS
from serve.triton.models import Model, TensorSpec
from serve.triton.tensors import num_rows

type Tensors = dict[str, np.ndarray]

WANTS_EMPTY_FINAL = "triton_enable_empty_final_response"
# The back end's own example clients send "Streaming", which it does not read either.
_HARMLESS = ("binary_data_output", "priority", "Streaming", WANTS_EMPTY_FINAL)
_ONLY_WHEN_OFF = ("timeout", "sequence_id", "sequence_start", "sequence_end")


@dataclass
class InferRequest:
    model: Model
    id: str
    limits: FieldLimits
    has_json_outputs: bool = False
    inputs: Tensors = field(default_factory=dict)  # each with its batch axis
    outputs: list[str] = field(default_factory=list)  # none: all

    def spec(self, name: object) -> TensorSpec:
        if not isinstance(name, str) or name not in self.model.inputs:
            raise RequestError(f"{name!s:.200}: {self.model.name} has no such input")
        return self.model.inputs[name]

    def add_input(self, name: str, tensor: np.ndarray) -> None:
        dims = self.spec(name).dims
        rows = num_rows(list(tensor.shape))
        if tensor.dtype == object:
            self.limits.check(name, tensor.ravel().tolist(), rows)
        else:
            self.limits.check_count(name, tensor.size, rows)
        tensor = tensor[:, None] if dims == (1,) and tensor.ndim == 1 else tensor
        sizes = zip(dims, tensor.shape[1:], strict=False)
        if tensor.ndim != 1 + len(dims) or any(want not in (-1, size) for want, size in sizes):
            raise RequestError(f"{name} has the shape {list(tensor.shape)}, not {[-1, *dims]}")
        if not 1 <= len(tensor) <= MAX_OUTPUTS:
            raise RequestError(f"{name} has a batch of {len(tensor)}, not 1 to {MAX_OUTPUTS}")
        if name in self.inputs:
            raise RequestError(f"{name} is given twice")
        self.inputs[name] = tensor

    def add_output(self, name: object, parameters: Iterable[str]) -> None:
        if not isinstance(name, str) or name not in self.model.outputs:
            raise RequestError(f"{name!s:.200}: {self.model.name} has no such output")
        check_tensor_parameters(name, parameters, "binary_data")
        self.outputs.append(name)

    @property
    def value_bytes(self) -> int:
        """The memory that one number of the response takes while it is serialised."""
        return JSON_LOGIT_BYTES if self.has_json_outputs else BINARY_LOGIT_BYTES

    @property
    def is_cancellation(self) -> bool:
        return "stop" in self.inputs and bool(self.inputs["stop"].any())


def check_parameters(parameters: Mapping[str, Any]) -> None:
    for name, value in parameters.items():
        if name not in _HARMLESS and (value or name not in _ONLY_WHEN_OFF):
            raise RequestError(f"{name:.200} is no input of this model, nor a supported parameter")


def check_tensor_parameters(tensor: str, names: Iterable[str], known: str) -> None:
    for name in names:
        if name != known:
            raise RequestError(f"{tensor}: the parameter {name:.200} is not supported")
