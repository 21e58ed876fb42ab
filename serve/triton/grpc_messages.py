"""The protocol buffers of an inference."""

from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2

from jaxllm.types.errors import RequestError
from serve.triton import tensors
from serve.triton.inference import Inference, Tensors, check_parameters, check_tensor_parameters
from serve.triton.models import VERSION, find_model


def read_request(request: Any) -> Inference:
    inference = Inference(find_model(request.model_name, request.model_version), request.id)
    parameters = request.parameters.items()
    check_parameters({name: any(v for _, v in given.ListFields()) for name, given in parameters})
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise RequestError(f"raw_input_contents has {len(raw)} of {len(request.inputs)} inputs")
    for at, given in enumerate(request.inputs):
        name = given.name
        datatype = tensors.check_datatype(name, given.datatype, inference.spec(name).datatype)
        check_tensor_parameters(name, given.parameters, "binary_data_size")
        flat = tensors.from_bytes(name, datatype, raw[at]) if raw else _contents(given, datatype)
        inference.add_input(name, tensors.shaped(name, flat, list(given.shape)))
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
    values = [value for _, field in given.contents.ListFields() for value in field]
    return tensors.from_values(given.name, datatype, values)
