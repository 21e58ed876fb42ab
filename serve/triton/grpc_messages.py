"""Parses, checks and writes the protocol buffers of the gRPC service."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from jaxllm.errors import RequestError
from serve.field_limits import FieldLimits
from serve.limits import MAX_FIELDS, MAX_JSON_VALUES, MAX_RECORDS, check_count
from serve.triton import tensors
from serve.triton.models import VERSION, find_model
from serve.triton.request import InferRequest, Tensors, check_parameters, check_tensor_parameters

_TENSOR_FIELDS = ("contents", "raw_input_contents")
# The wire types, which are the low three bits of a record's tag.
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
# These take no more room in memory than on the wire.
_FLAT_TYPES = (
    *(FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES),
    *(FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE),
)


def parse_message(kind: Any, data: bytes) -> Any:
    """Parses a protocol buffer, after counting its fields and integers.

    Two bytes on the wire can become a message of a hundred in memory, so the size of the bytes does
    not bound the parser's work.
    """
    try:
        integers = 0
        for records, (name, count) in enumerate(_records(kind.DESCRIPTOR, memoryview(data)), 1):
            if records > MAX_RECORDS:
                raise RequestError(
                    f"{name} takes the message past the limit of {MAX_RECORDS} fields"
                )
            if (integers := integers + count) > MAX_JSON_VALUES:
                raise RequestError(
                    f"{name} takes the message past the limit of {MAX_JSON_VALUES} integers"
                )
        return kind.FromString(data)
    except (DecodeError, IndexError, KeyError):
        raise RequestError(f"the message is not a valid {kind.DESCRIPTOR.name}") from None


def _records(descriptor: Any, data: memoryview) -> Iterator[tuple[str, int]]:
    """Yields each record's field name, at any depth, with how many integers are packed in it."""
    at, fields = 0, dict(descriptor.fields_by_number)
    while at < len(data):
        tag, at = _varint(data, at)
        field, wire_type, count = fields.get(tag >> 3), tag & 7, 0
        if wire_type == _VARINT:
            _, at = _varint(data, at)
        elif wire_type == _DELIMITED:
            size, start = _varint(data, at)
            content = data[start : (at := start + size)]
            if field and size and field.message_type:
                yield from _records(field.message_type, content)
            elif field and size and field.type not in _FLAT_TYPES:
                count = int(np.count_nonzero(np.frombuffer(content, np.uint8) < 0x80))
        else:
            at += _FIXED_BYTES[wire_type]
        yield field.name if field else "an unknown field", count


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Returns the number that starts here, and where it ends."""
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise DecodeError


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


def read_request(request: Any, limits: FieldLimits) -> InferRequest:
    model = find_model(request.model_name, request.model_version)
    inference = InferRequest(model, request.id, limits)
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
