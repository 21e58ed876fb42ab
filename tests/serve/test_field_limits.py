"""Each field of each protocol is inflated in turn. No request may cost much more than its parsing.

Work is the CPU time of the server, the engine and their children, so it includes tokenizers and
regular expressions. It is measured against this machine's time to parse the same value.
"""

import gzip
import json
import random
import re
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from pydantic_core import from_json
from tritonclient.grpc import service_pb2

from jaxllm import RequestError, SamplingParams
from jaxllm.checks import Checks
from serve.field_limits import FieldLimits
from tests.support.inflation import (
    EXAMPLES,
    MOST_VALUES,
    NEW,
    SHAPES,
    JsonField,
    all_fields,
    json_value,
)
from tests.support.servers import CHAT, COMPLETIONS, GENERATE, RESPONSES

FULL_SIZE = 2**25 - 2**13  # leaves room in the body for the other fields
MOST_MIB = 400
MARGIN = 10
LIMITS = FieldLimits(context=256, vocab_size=320)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")


@pytest.fixture(scope="module")
def fields(tiny_folder):
    yield all_fields(tiny_folder)
    json_value.cache_clear()


@cache
def seconds_to_parse(shape, size, count):
    value = json_value(shape, size, count) if shape in SHAPES else b""
    begun = time.thread_time()
    with suppress(ValueError):
        from_json(value)
    return time.thread_time() - begun


def call(server, channel, route, data, headers):
    """Returns the error's text, if any. No answer may be a fault, or echo a large value."""
    if route.startswith("/"):
        answer = server.call(route, data, headers)
        error = "" if answer.status == 200 else answer.text
        most = 2**16 + len(data) * (route == RESPONSES)  # which repeats a request's settings
        assert answer.status < 500 and (route.endswith("tokenize") or len(answer.text) < most)
    else:
        method = channel.unary_unary(f"/inference.GRPCInferenceService/{route}")
        try:
            reply, error = method(data, metadata=server.headers.items()), ""
        except grpc.RpcError as refusal:
            assert refusal.code().name in ("INVALID_ARGUMENT", "NOT_FOUND"), refusal
            return refusal.details()
        assert len(reply) < 2**16
        if route == "ModelStreamInfer":
            error = service_pb2.ModelStreamInferResponse.FromString(reply).error_message
    assert len(error) < 2000 and "has a fault" not in error
    return error


class Meter:
    def __init__(self, server, channel):
        self._server, self._channel = server, channel
        self._processes = psutil.Process(server.process.pid), server.engine_process
        # The first step and the first grammar compile, which is no field's cost.
        server.post(COMPLETIONS, prompt="a" * 200, max_tokens=2, regex="a+", bad_words=["b"])
        self._idle = self._mib("VmRSS")
        self.faults = []

    def send(self, field, shape, size, count=MOST_VALUES, margin=MARGIN):
        request = field.request(shape, size, count)
        # The second term stands for carrying a body, whatever is in it.
        parsing = seconds_to_parse(shape, size, count)
        parsing += seconds_to_parse("numbers", FULL_SIZE, MOST_VALUES)
        for _ in range(2):  # the first time, a step may have had to be compiled
            for process in self._processes:
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
            resident = self._mib("VmRSS")
            before = self._seconds()
            error = call(self._server, self._channel, field.route, *request)
            ratio = (self._seconds() - before) / parsing
            peaks = self._mib("VmHWM") - resident
            if ratio <= margin:
                break
        # The allocator keeps some of what is freed, in each thread. Garbage would not stop there.
        assert max(self._mib("VmRSS") - self._idle) < 3 * MOST_MIB
        if ratio > margin or max(peaks) > MOST_MIB:
            costs = f"{ratio:.0f} times the parsing, {peaks} MiB"
            self.faults.append(f"{field.route} {field.path}, {shape}: {costs}: {error:.200}")

    def _seconds(self):
        total = 0
        for process in self._processes[0], *self._processes[0].children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
        return total

    def _mib(self, name):
        """Of the server's process and of the engine's."""
        texts = (Path(f"/proc/{process.pid}/status").read_text() for process in self._processes)
        return np.array([int(re.search(rf"{name}:\s*(\d+)", text)[1]) // 1024 for text in texts])


@pytest.fixture
def channel(plain_server):
    with grpc.insecure_channel(plain_server.grpc_address) as channel:
        yield channel


@pytest.fixture
def meter(plain_server, channel):
    return Meter(plain_server, channel)


def test_the_fields_are_found_in_the_code(fields, plain_server):
    for route, body in EXAMPLES:
        plain_server.post(route, **body)
    found = {(field.route, *field.path) for field in fields}
    for route in COMPLETIONS, CHAT:
        assert {(route, name) for name in vars(SamplingParams())} <= found
        assert (route, "stream_options", "include_usage") in found
    assert (COMPLETIONS, "response_format", "json_schema", "strict") in found
    assert ("ModelStreamInfer", "inputs", "contents", "int_contents") in found
    assert LIMITS.stated.keys() <= {field.name for field in fields}


def test_every_field_is_small_unless_a_limit_says_otherwise(fields, plain_server, channel):
    rng = random.Random(0)
    for field in fields:
        request = field.request(rng.choice(field.shapes), 2**15, MOST_VALUES)
        error = call(plain_server, channel, field.route, *request)
        if isinstance(field, JsonField) and field.name not in LIMITS.stated:
            assert re.search("limit|must be an? |out of range", error), (field.path, error)


@on_linux
@pytest.mark.slow
def test_every_field_at_the_size_of_the_body_limit(fields, meter):
    rng = random.Random(1)
    for field in fields:
        meter.send(field, rng.choice(field.shapes), FULL_SIZE)
    assert not meter.faults, "\n".join(meter.faults)


@on_linux
@pytest.mark.slow
def test_large_fields_just_within_their_limits(fields, meter):
    """These pass the first check and are put to use, which is more work than parsing."""
    rng = random.Random(2)
    for field in fields:
        if limit := LIMITS.stated.get(field.name):
            count = min(limit.values, limit.entries, MOST_VALUES) * 7 // 8
            size = min(max(limit.characters, 4 * limit.values) * 7 // 8, FULL_SIZE)
            meter.send(field, rng.choice(field.shapes), size, count, margin=3 * MARGIN)
    assert not meter.faults, "\n".join(meter.faults)


def test_a_refusal_names_the_field_and_its_own_limit(plain_server):
    for name, value, limit in [
        ("cache_salt", "s" * 31 * 2**20, 1024),
        ("bad_words", ["x"] * 10**6, 1024),
        ("stop", ["x"] * 300, 64),
        ("user", "u" * 5000, 4096),
        ("logit_bias", dict.fromkeys(range(321), 1), 320),
        (NEW, [0] * 5000, 4096),
    ]:
        body = {"prompt": ["a", "b"], "n": 128, "max_tokens": 1, name: value}
        data = gzip.compress(json.dumps(body).encode(), 1)
        answer = plain_server.call(COMPLETIONS, data, {"content-encoding": "gzip"})
        assert answer.status == 400 and answer.body["error"]["param"] == name
        assert re.search(rf"limit (is|of) {limit}\b", answer.text), answer.text
    body = {"text_input": "a", "max_tokens": 1, "parameters": {"bad_words": ["x"] * 10**6}}
    assert (
        "bad_words has 1000000 entries, and the limit is 1024"
        in plain_server.call(GENERATE, body).text
    )


def test_large_valid_fields_are_within_their_limits():
    limits = FieldLimits(context=2**20, vocab_size=262_208)
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "x" * 1000}]
    properties = {f"p{at}": {"type": "string", "description": "d" * 100} for at in range(50)}
    function = {"name": "f", "description": "d" * 4000, "parameters": {"properties": properties}}
    image = {"type": "image_url", "image_url": {"url": "data:;base64," + "A" * 30_000_000}}
    for name, value, count in [
        ("prompt", "word " * 2**20, 1),
        ("prompt", [[5] * 2000] * 1000, 1 + 1000 * 2001),
        ("messages", turn * 4000, 1 + 4000 * 12),
        ("messages", [{"role": "user", "content": [image]}], 8),
        ("tools", [{"type": "function", "function": function}] * 128, 1 + 128 * 157),
        ("logit_bias", dict.fromkeys(map(str, range(262_208)), -1), 1 + 262_208),
        ("metadata", {f"{at:064}": "v" * 512 for at in range(16)}, 17),
    ]:
        assert limits.check(name, value) == count


def test_an_error_shows_only_the_start_of_a_value():
    value = "x" * 100
    for _ in range(6):
        value = [value] * 6
    with pytest.raises(RequestError, match=r"^n must be an integer .{,330}$"):
        Checks(RequestError).integer("n", value, 0)
