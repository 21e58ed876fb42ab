"""Finds the fields of each protocol in the code, and builds requests with one of them inflated."""

import asyncio
import copy
import json
import struct
from collections import Counter
from dataclasses import fields
from functools import cache, reduce
from operator import getitem
from typing import NamedTuple
from unittest.mock import Mock, patch

import numpy as np
from tritonclient.grpc import service_pb2

from jaxllm import RequestError, SamplingParams
from jaxllm.inputs.openai_request import Fields
from jaxllm.tokenizer.tokenizer import Tokenizer
from serve.engine.wire import ModelInfo
from serve.http.app import make_app
from serve.limits import MAX_JSON_VALUES
from serve.service import Service
from serve.settings import Settings
from serve.triton.models import MODELS
from tests.support.servers import CHAT, COMPLETIONS, MESSAGES, RESPONSES

NEW = "a_field_added_later"
MOST_VALUES = MAX_JSON_VALUES - 1000  # any more would be refused before they are parsed
_HOLE = "<hole>"
_FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["a"]}}}
_CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_FUNCTION = {
    "name": "f",
    "description": "d",
    "strict": False,
    "parameters": {"properties": {"a": {}}},
}
_CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": "b", "reasoning_content": "c", "tool_calls": [_CALL]},
    ],
    "chat_template_kwargs": {"opening": ""},
}
_TOOLS = {"tools": [{"type": "function", "function": _FUNCTION}]}
_NAMED = {"tool_choice": {"type": "function", "function": {"name": "f"}}}
_BRIEF = {"max_tokens": 1, "stream_options": {}}
_SCHEMA = {"format": {"type": "json_schema", "schema": {"enum": ["a"]}}}
_ITEMS = [
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a"}]},
    {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
    {"role": "user", "content": "a"},
]
_BLOCKS = [
    {"type": "thinking", "thinking": "a", "signature": "b"},
    {"type": "text", "text": "a"},
    {"type": "tool_use", "id": "a", "name": "f", "input": {}},
]
_RESPONSE = {"input": _ITEMS, "instructions": "a", "max_output_tokens": 1}
_MESSAGE = {"messages": [{"role": "assistant", "content": _BLOCKS}], "system": "a", "max_tokens": 1}
# Valid requests. They need only open each nested object, since the code tells what it reads there.
EXAMPLES = [
    (COMPLETIONS, {"prompt": ["a"]} | _BRIEF),
    (COMPLETIONS, {"prompt": "a", "response_format": _FORMAT} | _BRIEF),
    (CHAT, _CHAT | _BRIEF),
    (CHAT, {"messages": [{"role": "user", "content": "a"}]} | _BRIEF | _TOOLS | _NAMED),
    (RESPONSES, _RESPONSE | {"text": _SCHEMA, "previous_response_id": None}),
    (MESSAGES, _MESSAGE | {"output_config": _SCHEMA, "stop_sequences": ["a"]}),
    ("/tokenize", {"prompt": "a"}),
    ("/tokenize", _CHAT | _TOOLS),
    ("/detokenize", {"tokens": [5]}),
]
_REQUIRED = {"text_input": "a", "max_tokens": 1, "input_ids": 5}
_REQUIRED |= {"input_lengths": 1, "request_output_len": 1}


def _repeated(item, count):
    return b"[%b]" % b",".join([item] * max(1, count))


def _keys(size, count):
    width = max(7, size // count - 5)
    return b"{%b}" % b",".join(b'"%0*d":0' % (width, at) for at in range(count))


# Each gives a JSON value of about `size` bytes, with at most about `count` values.
SHAPES = {
    "text": lambda size, count: b'"%b"' % (b"ab c" * (size // 4)),
    "wide text": lambda size, count: '"🦔'.encode() + b" " * size + b'"',
    "special tokens": lambda size, count: b'"%b"' % (b"<s>" * (size // 3)),
    "numbers": lambda size, count: _repeated(b"257", min(count, size // 4)),
    "words": lambda size, count: _repeated(b'"%b"' % (b"x" * 12), min(count, size // 15)),
    "long words": lambda size, count: _repeated(b'"%b"' % (b"<s>" * (size // 200)), 64),
    "objects": lambda size, count: _repeated(b'{"a":"bc"}', min(count // 3, size // 11)),
    "many keys": lambda size, count: _keys(size, max(1, min(count // 2, size // 12))),
    "long key": lambda size, count: b'{"%b":0}' % (b"k" * size),
    "deep": lambda size, count: _repeated(
        b'{"a":' * 50 + b"0" + b"}" * 50, min(count // 101, size // 302)
    ),
    "too deep": lambda size, count: b"[" * min(count, size // 2) + b"]" * min(count, size // 2),
    "huge number": lambda size, count: b"9" * size,
    "huge numbers": lambda size, count: _repeated(b"9" * 4000, min(count, size // 4001)),
}


class JsonField(NamedTuple):
    route: str
    example: dict
    path: tuple
    name: str  # of the limit that applies

    @property
    def shapes(self):
        """A list of valid items also gets longer, half of the time."""
        holder = self._holder(self.example)
        is_list = isinstance(holder, dict) and isinstance(holder.get(self.path[-1]), list)
        return (*SHAPES, *["more items"] * len(SHAPES) * is_list)

    def request(self, shape, size, count):
        holder, key = self._holder(body := copy.deepcopy(self.example)), self.path[-1]
        if shape in SHAPES:
            value = json_value(shape, size, count)
        else:
            items = json.dumps(holder[key]).encode()[1:-1]
            values = 1 + sum(map(items.count, b",:[{"))
            value = _repeated(items, min(size // (len(items) + 1), count // values))
        holder[key] = _HOLE
        return json.dumps(body).encode().replace(json.dumps(_HOLE).encode(), value), {}

    def _holder(self, body):
        return reduce(getitem, self.path[:-1], body)


@cache
def json_value(shape, size, count):
    return SHAPES[shape](size, count)


class BinaryField(NamedTuple):
    """An input as raw bytes, over HTTP, or over gRPC if the route is a method's name."""

    route: str
    model: str
    name: str
    shapes: tuple = ("one row", "many rows", "many entries")

    @property
    def path(self):
        return self.model, self.name

    def request(self, shape, size, count):
        model = MODELS[self.model]
        given = {n: _tensor(model.inputs[n], _REQUIRED[n]) for n in model.required}
        given[self.name] = _large_tensor(model.inputs[self.name], shape, size, count)
        heads = [{"name": n, "datatype": t[0], "shape": t[1]} for n, t in given.items()]
        tails = [data for *_, data in given.values()]
        if not self.route.startswith("/"):
            request = {"model_name": self.model, "inputs": heads, "raw_input_contents": tails}
            return service_pb2.ModelInferRequest(**request).SerializeToString(), {}
        for head, tail in zip(heads, tails, strict=True):
            head["parameters"] = {"binary_data_size": len(tail)}
        text = json.dumps({"inputs": heads}).encode()
        return b"".join([text, *tails]), {"inference-header-content-length": str(len(text))}


def _tensor(spec, value):
    if spec.datatype == "BYTES":
        return "BYTES", [1, 1], struct.pack("<I", len(value)) + value.encode()
    return "INT32", [1, 1], np.int32(value).tobytes()


def _large_tensor(spec, shape, size, count):
    """Of the narrowest type, which has the most values."""
    rows = 1024 if shape == "many rows" else 1
    if spec.datatype == "BYTES":
        entries = max(1, min(count, size // 16)) if shape == "many entries" else rows
        word = (b"<s>" * (size // 3))[: max(1, size // entries - 4)]
        return "BYTES", [rows, entries // rows], (struct.pack("<I", len(word)) + word) * entries
    datatype, width = {"B": ("BOOL", 1), "F": ("FP16", 2)}.get(spec.datatype[0], ("INT8", 1))
    inner = {(2, -1): [2, -1], (-1, -1): [-1, 1 if shape == "many entries" else 64]}
    dims = [rows, *inner.get(spec.dims, [-1])]
    dims[dims.index(-1)] = max(1, size // width // -int(np.prod(dims)))
    return datatype, dims, b"\1" * (width * int(np.prod(dims)))


class ProtobufField(NamedTuple):
    """A field at any depth of a gRPC request, written as bytes, which take far less room."""

    route: str
    numbers: tuple
    path: tuple
    name: str
    shapes: tuple = ("one record", "many records")

    def request(self, shape, size, count):
        last = self.numbers[-1]
        empty = _record(last, b"")
        data = (
            _record(last, b"\1" * size) if shape == "one record" else empty * (size // len(empty))
        )
        for number in reversed(self.numbers[:-1]):
            is_input = (self.path[0], number, len(self.numbers) > 2) == ("inputs", 5, True)
            head = _record(1, b"input_ids") + _record(2, b"INT32") if is_input else b""
            data = _record(number, head + data)
        return _record(1, b"tensorrt_llm") + data, {}


def _record(number, data):
    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    return varint(number << 3 | 2) + varint(len(data)) + data


def _paths(value, path=()):
    """Of all that is in a JSON value, and of one more key in each object."""
    if isinstance(value, dict):
        yield (*path, NEW)
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from _paths(item, (*path, key))


def _paths_that_are_read(app, route, body):
    """Serves the request in this process, as far as the engine, and notes the fields read."""
    paths, take, messages = [], Fields.take, [{"type": "http.request", "more_body": False}]

    def noting(self, key, *default):
        steps = (self._prefix + key).replace("[", ".").replace("]", "").split(".")
        paths.append(tuple(int(step) if step.isdigit() else step for step in steps))
        return take(self, key, *default)

    async def receive():
        if not messages:
            await asyncio.Future()
        return messages.pop() | {"body": json.dumps(body).encode()}

    scope = {"type": "http", "method": "POST", "path": route, "headers": [], "query_string": b""}
    with patch.object(Fields, "take", noting):
        asyncio.run(app(scope | {"server": ("127.0.0.1", 0)}, receive, lambda _: asyncio.sleep(0)))
    return paths


def _holds(body, path):
    try:
        reduce(getitem, path[:-1], body)
    except KeyError:
        return False
    return True


def _openai_fields(folder):
    info = dict.fromkeys(ModelInfo._fields) | {"vocab_size": 320, "hidden_size": 64}
    info |= {
        "max_model_len": 256,
        "num_slots": 1,
        "experts_per_token": 0,
        "defaults": SamplingParams(),
    }
    engine = Mock(info=ModelInfo(**info | {"tokenizer": Tokenizer.load(folder)}), failure=None)
    engine.open_outputs, engine.submit.side_effect = Counter(), RequestError
    settings = dict.fromkeys(field.name for field in fields(Settings))
    settings |= {"names": ("tiny",), "adapters": {}, "allowed_origins": (), "max_queue": 1}
    settings |= {"max_body_bytes": 2**20, "client_timeout": 300, "api_keys": ()}
    app, found = make_app(Service(Settings(**settings), engine)), {}
    for route, body in EXAMPLES:
        # These go on to read a chat request, whose fields are found on that route.
        is_translated = route in (RESPONSES, MESSAGES)
        read = () if is_translated else _paths_that_are_read(app, route, body)
        for path in *_paths(body), *read:
            if _holds(body, path):
                name = "messages" if is_translated and path[0] == "input" else path[0]
                found.setdefault((route, path), JsonField(route, body, path, name))
    return found.values()


def _triton_fields():
    """An input that several models have is taken from the first."""
    owners = {name: model for model in reversed(MODELS.values()) for name in model.inputs}
    for name, model in owners.items():
        route, spec = f"/v2/models/{model.name}", model.inputs[name]
        flat = {each: _REQUIRED[each] for each in model.required}
        yield JsonField(f"{route}/generate", flat, (name,), name)
        body = _infer_body(model, {name: None} | flat | {name: None})
        body["inputs"][0]["datatype"] = spec.datatype
        yield JsonField(f"{route}/infer", body, ("inputs", 0, "data"), name)
        yield BinaryField(f"{route}/infer", model.name, name)
        yield BinaryField("ModelInfer", model.name, name)
    flat = {"text_input": "a", "max_tokens": 1}
    body = flat | {"id": "a", "parameters": {"bad_words": ["b"], "priority": 0}}
    for path in _paths(body):
        name = path[1] if path[0] == "parameters" and path[1:] else path[0]
        yield JsonField("/v2/models/ensemble/generate_stream", body, path, name)
    body = _infer_body(MODELS["ensemble"], flat) | {"id": "a", "parameters": {"priority": 0}}
    body["outputs"] = [{"name": "text_output", "parameters": {"binary_data": False}}]
    for path in _paths(body):
        if path[:2] != ("inputs", 1) and "data" not in path:
            yield JsonField("/v2/models/ensemble/infer", body, path, path[0])


def _infer_body(model, values):
    def tensor(name, value):
        head = {"name": name, "datatype": model.inputs[name].datatype, "shape": [1, 1]}
        return head | {"data": [value], "parameters": {}}

    return {"inputs": [tensor(*item) for item in values.items()]}


def _protobuf_fields(method, descriptor, numbers=(), path=()):
    for field in descriptor.fields:
        own = (*numbers, field.number), (*path, field.name)
        yield ProtobufField(method, *own, field.name)
        if field.message_type:
            yield from _protobuf_fields(method, field.message_type, *own)
    yield ProtobufField(method, (*numbers, 99), (*path, NEW), NEW)


def all_fields(folder):
    from serve.triton.grpc_server import _SERVICE, _Servicer

    found = [*_openai_fields(folder), *_triton_fields()]
    for method in _SERVICE.methods:
        if hasattr(_Servicer, method.name):
            found += _protobuf_fields(method.name, method.input_type)
    return found
