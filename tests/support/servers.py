"""A real `jaxllm serve` process, and plain ways to talk to it."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from functools import cached_property
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
KEY, OTHER_KEY = "sesame", "barley"
ORIGIN = "http://localhost:3000"
# Few buckets, so that little has to be compiled.
SMALL_FLAGS = ("--max-num-seqs=4", "--max-num-batched-tokens=16", "--block-size=4")
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
GENERATE = "/v2/models/ensemble/generate"


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


@contextmanager
def serving(folder, *flags, env=None, cwd=ROOT, command=(sys.executable, "-m", "jaxllm")):
    """The model is called "tiny", and every route that may want a key does."""
    own = "--port=0", "--grpc-port=0", "--served-model-name=tiny"
    own += f"--api-key={OTHER_KEY}", f"--api-key={KEY}"
    with tempfile.NamedTemporaryFile("w+") as log:
        process = subprocess.Popen(
            [*command, "serve", str(folder), *own, *map(str, flags)],
            stderr=log,
            cwd=cwd,
            env=os.environ | (env or {}),
        )
        try:
            yield Server(process, Path(log.name))
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(60)
            process.kill()
            print(Path(log.name).read_text())


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log

        def ports():
            found = re.findall(r"Serving \S+ on (?:http://)?127\.0\.0\.1:(\d+)", self.log)
            assert len(found) == 2 or process.poll() is None, self.log
            return found if len(found) == 2 else None

        self.grpc_port, self.port = map(int, eventually(ports, "the server to start"))
        self.address, self.grpc_address = f"127.0.0.1:{self.port}", f"127.0.0.1:{self.grpc_port}"
        [self.engine_process] = psutil.Process(process.pid).children()

    @property
    def log(self):
        return self._log.read_text()

    @property
    def headers(self):
        return {"authorization": f"Bearer {KEY}"}  # new each time, since tritonclient adds to it

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=f"http://{self.address}/v1", api_key=KEY, max_retries=0)

    def open(self, path, body=None, headers=None):
        """Sends the request, and returns its connection. A body that is not bytes goes as JSON."""
        connection = HTTPConnection(self.address, timeout=300)
        data = json.dumps(body) if isinstance(body, dict | list) else body
        connection.request(
            "GET" if body is None else "POST", path, data, self.headers | (headers or {})
        )
        return connection

    def call(self, path, body=None, headers=None):
        connection = self.open(path, body, headers)
        try:
            return read(connection.getresponse())
        finally:
            connection.close()

    def post(self, path, **body):
        answer = self.call(path, body)
        assert answer.status == 200, answer.text
        return answer.body

    def socket(self, receive_buffer=None):
        client = socket.socket()
        if receive_buffer:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        client.settimeout(300)
        client.connect(("127.0.0.1", self.port))
        return client

    def metric(self, name, **labels):
        """Summed over any labels that are not given."""
        families = text_string_to_metric_families(self.call("/metrics").text)
        samples = (s for family in families for s in family.samples if s.name == f"jaxllm_{name}")
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def wait_until_idle(self):
        names = "open_outputs", "sequences_running", "sequences_waiting", "kv_pages_used"
        eventually(lambda: not any(map(self.metric, names)), "all pages to be free")


def read(response):
    """`body` is the JSON, or the list of a stream's events."""
    text, kind = response.read().decode(), response.getheader("content-type", "")
    body = strict_json(text) if kind == "application/json" else None
    if kind in ("text/event-stream; charset=utf-8", "text/event-stream"):
        body = [_event(event) for event in text.split("\n\n") if event]
    return SimpleNamespace(status=response.status, headers=response.headers, text=text, body=body)


def _event(text):
    """An event has a name just if its data has a type, and then they are equal."""
    name, _, data = text.rpartition("\n")
    if (data := data.removeprefix("data: ")) == "[DONE]":
        return data
    event = strict_json(data)
    assert name == (f"event: {event['type']}" if "type" in event else "")
    return event


def joined(chunks):
    """The choices and usage of an OpenAI stream, put together as a client would."""
    assert chunks[-1] == "[DONE]"
    choices, usage = {}, None
    for chunk in chunks[:-1]:
        usage = chunk.get("usage") or usage
        for choice in chunk["choices"]:
            whole = choices.setdefault(choice["index"], {})
            assert not whole.get("finish_reason"), "a choice went on after its end"
            _merge(whole, choice)
    for choice in choices.values():
        if "delta" in choice:
            choice["message"] = choice.pop("delta")
    return {"choices": [choices[index] for index in sorted(choices)], "usage": usage}


def _merge(whole, part):
    for key, value in part.items():
        if key == "tool_calls":
            calls = whole.setdefault(key, [])
            for call in map(dict, value):
                if (index := call.pop("index")) == len(calls):
                    calls.append({})
                _merge(calls[index], call)
        elif isinstance(value, dict):
            whole[key] = whole.get(key) or {}
            _merge(whole[key], value)
        elif isinstance(value, str | list) and whole.get(key):
            whole[key] = whole[key] + value
        elif value is not None or key not in whole:
            whole[key] = value


def comparable(value):
    """Leaves out what differs from one run to the next, and lets numbers differ by rounding."""
    if isinstance(value, dict):
        fleeting = "id", "created", "object", "model", "prompt_tokens_details"
        return {key: comparable(item) for key, item in value.items() if key not in fleeting}
    if isinstance(value, list):
        return list(map(comparable, value))
    return _Rounded(value) if isinstance(value, float) else value


class _Rounded(float):
    __hash__ = None

    def __eq__(self, other):
        return isinstance(other, int | float) and abs(self - other) <= 1e-3


def both_ways(server, path, **body):
    """The unstreamed answer, after checking that a stream joins to it."""
    whole = server.post(path, **body)
    chunks = server.post(path, **body, stream=True, stream_options={"include_usage": True})
    assert comparable(joined(chunks)) == comparable(whole)
    return whole
