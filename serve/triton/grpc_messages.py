"""The protocol buffers of an inference."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2

from jaxllm.errors import RequestError
from serve.field_limits import FieldLimits
from serve.limits import MAX_FIELDS, MAX_JSON_VALUES, check_count
from serve.triton import tensors
from serve.triton.inference import Inference, Tensors, check_parameters, check_tensor_parameters
from serve.triton.models import VERSION, find_model

_TENSOR_FIELDS = ("contents", "raw_input_contents")


def check_sizes(message: Any, limits: FieldLimits) -> None:
    """Checks every field of any message, except the tensors' data, which `read_request` checks."""
    for field, value in message.ListFields():
        if field.name in _TENSOR_FIELDS:
            continue
        if isinstance(value, str | int | float):
            limits.check(field.name, value)
            continue
        check_count(field.name, value, MAX_FIELDS)
        if isinstance(value, Mapping):
            limits.check(field.name, list(value))
        if field.message_type:
            for inner in value.values() if isinstance(value, Mapping) else value:
                check_sizes(inner, limits)


def read_request(request: Any, limits: FieldLimits) -> Inference:
    model = find_model(request.model_name, request.model_version)
    inference = Inference(model, request.id, limits)
    parameters = request.parameters.items()
    check_parameters({name: any(v for _, v in given.ListFields()) for name, given in parameters})
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise RequestError(f"raw_input_contents has {len(raw)} of {len(request.inputs)} inputs")
    for at, given in enumerate(request.inputs):
        name = given.name
        datatype = tensors.check_datatype(name, given.datatype, inference.spec(name).datatype)
        check_tensor_parameters(name, given.parameters, "binary_data_size")
        count = sum(len(values) for _, values in given.contents.ListFields())
        limits.check_count(name, count, tensors.num_rows(shape := list(given.shape)))
        flat = tensors.from_bytes(name, datatype, raw[at]) if raw else _contents(given, datatype)
        inference.add_input(name, tensors.shaped(name, flat, shape))
    for output in request.outputs:
        inference.add_output(output.name, output.parameters)
    return inference


def write_response(request: Any, result: Tensors, is_final: bool | None = None) -> Any:
    response = service_pb2.ModelInferResponse(
        model_name=request.model_name, model_version=VERSION, id=request.id
    )
    if is_final is not None:
        response.parameters["triton_final_response"].bool_param = is_final
    for name, tensor in result.items():
        datatype = find_model(request.model_name).outputs[name].datatype
        response.outputs.add(name=name, datatype=datatype, shape=tensor.shape)
        response.raw_output_contents.append(tensors.to_bytes(tensor))
    return response


def _contents(given: Any, datatype: str) -> np.ndarray:
    if datatype == "BYTES":
        return tensors.from_strings(given.name, list(given.contents.bytes_contents))
    fields = given.contents.ListFields()
    if "FP" in datatype and len(fields) == 1 and fields[0][0].name.startswith("fp"):
        return np.array(fields[0][1])  # a table has too many values for a list
    values = [values for _, values in fields]
    check_count(given.name, range(sum(map(len, values))), MAX_JSON_VALUES)
    return tensors.from_values(given.name, datatype, [value for each in values for value in each])
