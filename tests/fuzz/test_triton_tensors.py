import json

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from jaxllm import RequestError
from serve.errors import ApiError
from serve.field_limits import FieldLimits
from serve.triton import tensors
from serve.triton.grpc_messages import read_request
from serve.triton.http_bodies import read_infer
from serve.triton.models import MODELS
from tests.support.limits import at_most
from tests.support.mutations import damaged_bytes, damaged_json

MODEL = MODELS["ensemble"]
LIMITS = FieldLimits(context=2**26, vocab_size=2**19)
GIVEN = {
    "text_input": np.array([["é"], [""]], object),
    "max_tokens": np.array([[3], [4]], np.int32),
    "stream": np.array([[True]]),
    "prompt_embedding_table": np.ones((1, 2, 3), np.float16),
}


def http_body(given, binary=True):
    """As Triton's own client writes it: the JSON, and the bytes after it."""
    inputs = [
        triton.InferInput(name, list(a.shape), np_to_triton_dtype(a.dtype)).set_data_from_numpy(
            a, binary
        )
        for name, a in given.items()
    ]
    body, length = triton.InferenceServerClient.generate_request_body(inputs)
    return body[:length], body[length:] if length else b""


def grpc_request(given):
    request = service_pb2.ModelInferRequest(model_name=MODEL.name)
    for name, array in given.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        request.raw_input_contents.append(http_body({name: array})[1])
    return request


def from_http(head, tail):
    return read_infer(MODEL, head + tail, str(len(head)), LIMITS)[0]


def assert_refused_or_well_formed(read, *arguments):
    with at_most(lines=20_000, megabytes=1):
        try:
            inference = read(*arguments)
        except (RequestError, ApiError) as error:
            assert str(error) and getattr(error, "status", 400) < 500
            return
    for name, tensor in inference.inputs.items():
        assert tensor.ndim == 1 + len(inference.spec(name).dims)


SHAPES = st.tuples(st.integers(1, 3), st.integers(0, 3))
TENSORS = st.fixed_dictionaries(
    {
        "stop_words": arrays(object, SHAPES, elements=st.text(max_size=4)),
        "embedding_bias_weights": arrays(st.sampled_from(["<f2", "<f4", "<f8"]), SHAPES),
        "seed": arrays(st.sampled_from(["i1", "<u2", "<i4", "<u8"]), (2, 1)),
        "stream": arrays(bool, (2, 1)),
    }
)


@given(TENSORS)
def test_what_tritons_client_writes_is_read_and_written_alike(given):
    for inference in from_http(*http_body(given)), read_request(grpc_request(given), LIMITS):
        for name, array in given.items():
            found = inference.inputs[name]
            np.testing.assert_array_equal(found, array, strict=True)
            assert tensors.to_bytes(found) == http_body({name: array})[1]


HEAD, TAIL = http_body(GIVEN)
PLAIN, _ = http_body({name: GIVEN[name] for name in list(GIVEN)[:3]}, binary=False)


def damaged_head(head):
    return damaged_json(json.loads(head)).map(json.dumps).map(str.encode) | damaged_bytes(head)


@settings(max_examples=400)
@given(
    st.tuples(damaged_head(HEAD), st.just(TAIL))
    | st.tuples(damaged_head(PLAIN), st.just(b""))
    | st.tuples(st.just(HEAD), damaged_bytes(TAIL))
)
def test_damaged_http_bodies(parts):
    assert_refused_or_well_formed(from_http, *parts)


@settings(max_examples=200)
@given(st.data(), st.integers(0, len(GIVEN) - 1))
def test_damaged_grpc_requests(data, at):
    request = grpc_request(GIVEN)
    tensor, raw = request.inputs[at], request.raw_input_contents
    sizes = st.lists(st.sampled_from([-1, 0, 1, 2, 2**31, 2**63 - 1]), max_size=4)
    tensor.shape[:] = data.draw(st.just(list(tensor.shape)) | sizes)
    tensor.datatype = data.draw(st.sampled_from([tensor.datatype, "BF16", "INT64", "BYTES", ""]))
    raw[at] = data.draw(st.just(raw[at]) | damaged_bytes(raw[at]))
    assert_refused_or_well_formed(read_request, request, LIMITS)


@given(st.binary(max_size=16) | damaged_bytes(b"\x01\0\0\0a\0\0\0\0"))
def test_strings_are_accepted_only_as_the_client_spells_them(data):
    try:
        strings = tensors.from_bytes("x", "BYTES", data)
    except RequestError as error:
        assert str(error).startswith("x")
    else:
        assert data == (serialize_byte_tensor(strings).item() if len(strings) else b"")


@pytest.mark.parametrize("shape", [[1, 2**31, 0], [2**31, 0, 2**31]])
def test_an_empty_tensor_of_a_huge_shape_takes_no_memory(shape):
    tensor = {"name": "prompt_embedding_table", "datatype": "FP16", "shape": shape, "data": []}
    assert_refused_or_well_formed(from_http, json.dumps({"inputs": [tensor]}).encode(), b"")
