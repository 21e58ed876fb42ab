"""Parses and writes the HTTP bodies of `infer` and `generate`."""

from typing import Any

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from serve.field_limits import FieldLimits
from serve.http.bodies import dumps, parse_unchecked
from serve.limits import MAX_FIELDS, check_count
from serve.triton import tensors
from serve.triton.models import VERSION, Model
from serve.triton.request import InferRequest, Tensors, check_parameters, check_tensor_parameters

JSON_LENGTH = "Inference-Header-Content-Length"
_SEQUENCE = {"sequence_id": 0, "sequence_start": False, "sequence_end": False}
_check = Checks(RequestError)


def read_infer(
    model: Model, body: bytes, json_length: str | None, limits: FieldLimits
) -> tuple[InferRequest, set[str]]:
    """Returns the request, and the names of the outputs that it wants in binary."""
    length = len(body) if json_length is None else _json_length(json_length, len(body))
    request, binary = parse_unchecked(body[:length]), memoryview(body)[length:]
    _check_infer_sizes(request, limits)
    if unknown := request.keys() - {"id", "parameters", "inputs", "outputs"}:
        raise RequestError(f"{unknown.pop():.200}: not supported")
    inference = InferRequest(model, _check.text("id", request.get("id") or ""), limits)
    check_parameters(parameters := _parameters(request))
    for given in _objects(request, "inputs"):
        name, own = given.get("name"), _parameters(given)
        declared = inference.spec(name).datatype
        datatype = tensors.check_datatype(name, given.get("datatype"), declared)
        check_tensor_parameters(name, own, "binary_data_size")
        if own:
            size = _check.integer(
                f"{name}: binary_data_size", own["binary_data_size"], 0, len(binary)
            )
            flat, binary = tensors.from_bytes(name, datatype, binary[:size]), binary[size:]
        else:
            flat = tensors.from_values(name, datatype, given.get("data"))
        inference.add_input(name, tensors.shaped(name, flat, given.get("shape")))
    if binary:
        raise RequestError(f"the body has {len(binary)} bytes that belong to no input")

    default = _check.flag("binary_data_output", parameters.get("binary_data_output", False))
    is_binary = dict.fromkeys(model.outputs, default)
    for given in _objects(request, "outputs"):
        inference.add_output(name := given.get("name"), own := _parameters(given))
        is_binary[name] = _check.flag(f"{name}: binary_data", own.get("binary_data", default))
    inference.has_json_outputs = not all(map(is_binary.get, inference.outputs or model.outputs))
    return inference, {name for name in is_binary if is_binary[name]}


def _check_infer_sizes(request: dict[str, Any], limits: FieldLimits) -> None:
    """Holds each tensor's data to its input's limit, and all else to the default limit."""
    check_count("the request", request, MAX_FIELDS, "fields")
    limits.check_all([(key, value) for key, value in request.items() if key != "inputs"])
    if isinstance(request.get("inputs"), list):
        check_count("inputs", request["inputs"], MAX_FIELDS)
    for given in _objects(request, "inputs"):
        check_count("inputs", given, MAX_FIELDS, "fields in one tensor")
        limits.check("inputs", given | {"data": None})
        name = _check.text("inputs: name", given.get("name"))
        limits.check(name, given.get("data"), tensors.num_rows(given.get("shape")))


def write_infer(
    inference: InferRequest, binary: set[str], result: Tensors
) -> tuple[bytes, int | None]:
    """Returns the body, and the length of its JSON if binary tensors follow that."""
    outputs, tails = [], []
    for name, tensor in result.items():
        datatype = inference.model.outputs[name].datatype
        output: dict[str, Any] = {"name": name, "datatype": datatype, "shape": tensor.shape}
        if name in binary:
            tails.append(tensors.to_bytes(tensor))
            output["parameters"] = {"binary_data_size": len(tails[-1])}
        else:
            output["data"] = tensor.ravel().tolist()
        outputs.append(output)
    text = dumps(_head(inference) | {"outputs": outputs})
    return b"".join([text, *tails]), len(text) if tails else None


def read_generate(model: Model, body: bytes, hidden_size: int, limits: FieldLimits) -> InferRequest:
    request = parse_unchecked(body)
    nested = _parameters(request)
    request.pop("parameters", None)
    limits.check_all(request.items())
    limits.check_all(nested.items())
    inference = InferRequest(model, _check.text("id", request.pop("id", None) or ""), limits, True)
    for name, value in *request.items(), *nested.items():
        if value is None:
            continue
        if name not in model.inputs:
            check_parameters({name: value})
            continue
        datatype, dims = model.inputs[name]
        datatype = "FP32" if datatype == "FP16" else datatype  # JSON has more digits
        flat = tensors.from_values(name, datatype, value if isinstance(value, list) else [value])
        shape = [len(flat)]
        if len(dims) == 2:
            shape = [2, len(flat) // 2] if dims[0] == 2 else [len(flat) // hidden_size, hidden_size]
        inference.add_input(name, tensors.shaped(name, flat, [1, *shape]))
    return inference


def write_generate(inference: InferRequest, result: Tensors) -> dict[str, Any]:
    flat = {name: t.item() if t.size == 1 else t.ravel().tolist() for name, t in result.items()}
    return _head(inference) | (_SEQUENCE if inference.model.name == "ensemble" else {}) | flat


def _head(inference: InferRequest) -> dict[str, Any]:
    head = {"model_name": inference.model.name, "model_version": VERSION}
    return head | ({"id": inference.id} if inference.id else {})


def _json_length(text: str, most: int) -> int:
    is_number = text.isascii() and text.isdecimal() and len(text) < 20
    return _check.integer(JSON_LENGTH, int(text) if is_number else text, 0, most) or most


def _parameters(holder: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(parameters := holder.get("parameters"), dict | None):
        _check.refuse("parameters", "an object", parameters)
    return parameters or {}


def _objects(request: dict[str, Any], key: str) -> list[Any]:
    listed = [] if request.get(key) is None else request[key]
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        _check.refuse(key, "a list of objects", listed)
    return listed
