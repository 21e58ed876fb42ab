"""Clients that go away, a full queue, signals, and an engine that stops."""

import json
import queue
import select
import signal
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.commands import run
from tests.support.marks import with_drafts_too
from tests.support.servers import (
    COMPLETIONS,
    GENERATE,
    MESSAGES,
    RESPONSES,
    ROOT,
    SMALL_FLAGS,
    joined,
    read,
    serving,
)
from tests.support.triton import streaming
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

SHORT = {"prompt": "Rivers", "max_tokens": 30, "ignore_eos": True, "seed": 1}
LONG = SHORT | {"max_tokens": 240, "n": 2}
LONG_TEXT = {"text_input": "Rivers", "max_tokens": 240, "end_id": -1}


@contextmanager
def with_faults(folder, tmp_path, *flags):
    """`server.fault` is a file: "hang" holds up every step, and "raise" ends the loop."""
    (fault := tmp_path / "fault").write_text("")
    env = {"FAULT_FILE": str(fault), "PYTHONPATH": f"{Path(__file__).parent / 'faults'}:{ROOT}"}
    with serving(folder, *SMALL_FLAGS, *flags, env=env) as server:
        server.fault = fault
        yield server


@pytest.fixture(scope="module")
def held(tiny_folder, tmp_path_factory):
    """With room for 4 running and 4 waiting outputs."""
    with with_faults(tiny_folder, tmp_path_factory.mktemp("held"), "--max-queue=4") as server:
        yield server
        assert "Traceback" not in server.log


def wait_for_outputs(server, count):
    eventually(lambda: server.metric("open_outputs") == count, f"{count} open outputs")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [COMPLETIONS, GENERATE])
def test_hanging_up_in_the_queue_or_the_prompt(held, path, stream):
    before = held.metric("generated_tokens_total")
    hung_up = held.metric("requests_total", status="499")
    body = (
        LONG | {"prompt": "x" * 100}
        if path == COMPLETIONS
        else LONG_TEXT | {"num_return_sequences": 2}
    )
    path += "_stream" * (stream and path == GENERATE)
    held.fault.write_text("hang")
    connections = [held.open(path, body | {"stream": stream}) for _ in range(4)]
    wait_for_outputs(held, 8)
    for connection in connections:
        connection.close()
    eventually(lambda: held.metric("requests_total", status="499") == hung_up + 4, "the hang-ups")
    held.fault.write_text("")
    held.wait_until_idle()
    assert held.metric("generated_tokens_total") - before <= 8


@pytest.mark.parametrize("stream", [False, True])
@with_drafts_too
def test_hanging_up_while_decoding(server, stream):
    before = server.metric("generated_tokens_total")
    with closing(server.open(COMPLETIONS, LONG | {"n": 128, "stream": stream})):
        eventually(lambda: server.metric("generated_tokens_total") > before, "a token")
    server.wait_until_idle()
    assert server.metric("generated_tokens_total") - before < 128 * 240 / 2


def test_hanging_up_is_noticed_behind_a_pipelined_request(held):
    held.fault.write_text("hang")
    hung_up = held.metric("requests_total", status="499")
    with closing(held.open(COMPLETIONS, LONG)) as connection:
        wait_for_outputs(held, 2)
        connection.sock.sendall(b"GET /health HTTP/1.1\r\n\r\n")
    eventually(lambda: held.metric("requests_total", status="499") > hung_up, "the hang-up")
    held.fault.write_text("")
    held.wait_until_idle()


def test_a_large_answer_is_open_until_it_has_been_read(plain_server):
    def num_done():
        return plain_server.metric("requests_total", route="completion", status="200")

    before = num_done()
    request = LONG | {"n": 12, "return_generation_logits": True}
    with closing(plain_server.open(COMPLETIONS, request)) as connection:
        response = connection.getresponse()
        assert num_done() == before
        assert len(read(response).body["choices"]) == 12
    eventually(lambda: num_done() == before + 1, "the request to end")


def test_a_full_queue_answers_at_once(held):
    expected = held.post(COMPLETIONS, **SHORT, n=7)["choices"]
    assert held.call(COMPLETIONS, SHORT | {"n": 9}).status == 400  # it could never fit
    held.fault.write_text("hang")
    first = held.open(COMPLETIONS, SHORT | {"n": 7})
    wait_for_outputs(held, 7)
    answer = held.call(COMPLETIONS, SHORT | {"n": 2})
    assert (answer.status, answer.headers["retry-after"]) == (429, "1")
    assert answer.body["error"]["type"] == "rate_limit_error"
    last = held.open(COMPLETIONS, SHORT)
    wait_for_outputs(held, 8)
    assert held.call(GENERATE, LONG_TEXT).status == 429
    with streaming(held) as stream:
        stream.send("ensemble", **LONG_TEXT)
        with pytest.raises(InferenceServerException, match="the queue is full"):
            stream.next()
    held.fault.write_text("")
    assert read(first.getresponse()).body["choices"] == expected
    assert read(last.getresponse()).body["choices"] == expected[:1]


def test_every_replica_adds_room(tiny_folder):
    with serving(tiny_folder, *SMALL_FLAGS, "--data-parallel-size=2", "--max-queue=0") as server:
        assert len(server.post(COMPLETIONS, **SHORT, n=8)["choices"]) == 8
        refused = server.call(COMPLETIONS, SHORT | {"n": 9})
        assert "the limit is 8" in refused.body["error"]["message"]


def test_clients_that_stop_reading_or_sending_are_dropped(tiny_folder):
    with serving(tiny_folder, *SMALL_FLAGS, "--client-timeout=1") as server:
        expected = server.post(COMPLETIONS, **SHORT)["choices"]
        head = (
            f"POST {COMPLETIONS} HTTP/1.1\r\nauthorization: {server.headers['authorization']}\r\n"
        )
        body = json.dumps(LONG | {"n": 128, "stream": True, "return_generation_logits": True})
        with server.socket(receive_buffer=4096) as client:
            client.sendall(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
            eventually(lambda: server.metric("requests_total", status="499"), "the drop")
            server.wait_until_idle()
        assert server.metric("generated_tokens_total") < 128 * 240

        with server.socket() as silent, server.socket() as in_head, server.socket() as in_body:
            in_head.sendall(head.encode())
            in_body.sendall(f"{head}content-length: 10\r\n\r\n{{".encode())
            assert silent.recv(100) == in_head.recv(100) == b""
            assert in_body.recv(100).startswith(b"HTTP/1.1 408")

        with server.socket() as dripping:
            dripping.sendall(f"{head}content-length: 100\r\n\r\n".encode())
            for _ in range(100):
                if select.select([dripping], [], [], 0.2)[0]:
                    break
                dripping.sendall(b" ")
            assert dripping.recv(100).startswith(b"HTTP/1.1 408")

        with grpc.insecure_channel(server.grpc_address) as channel:
            infer = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
            unsent = queue.SimpleQueue()
            call = infer.future(iter(unsent.get, None), 60, server.headers.items())
            assert "--client-timeout" in call.details()
            unsent.put(None)

        with server.socket() as idle, idle.makefile("rb") as answers:
            idle.sendall(b"GET /health HTTP/1.1\r\n\r\n")
            assert answers.readline().startswith(b"HTTP/1.1 200")
            idle.sendall(b"\r\n")  # which is no request, but stops the keep-alive timer
            assert b"HTTP" not in answers.read()

        with streaming(server, reads=False) as stream:
            many = {"num_return_sequences": 128, "return_generation_logits": True}
            stream.send("ensemble", **LONG_TEXT, **many, stream=True)
            eventually(lambda: server.metric("requests_total", route="grpc_stream"), "the drop")
            assert server.metric("requests_total", route="grpc_stream", status="408") == 1
            server.wait_until_idle()
        assert server.post(COMPLETIONS, **SHORT)["choices"] == expected
        assert "Traceback" not in server.log


def open_one_of_each(server, stream):
    """Returns a function that reads the five HTTP answers."""
    server.fault.write_text("hang")
    whole = server.open(COMPLETIONS, SHORT)
    streams = (COMPLETIONS, SHORT | {"stream": True}), (f"{GENERATE}_stream", LONG_TEXT)
    chat = [{"role": "user", "content": "a"}]
    streams += ((RESPONSES, {"input": chat, "max_output_tokens": 2, "stream": True}),)
    streams += ((MESSAGES, {"messages": chat, "max_tokens": 2, "stream": True}),)
    # A stream's head says that the engine has taken it. Until then, an error is a plain answer.
    heads = [server.open(*each).getresponse() for each in streams]
    assert [head.status for head in heads] == [200] * 4
    stream.send("ensemble", **LONG_TEXT)
    wait_for_outputs(server, 6)
    return lambda: map(read, [whole.getresponse(), *heads])


def assert_all_fail(answers, stream, status, message):
    whole, chunks, events, response, blocks = answers()
    assert whole.status == status and message in whole.body["error"]["message"]
    assert message in chunks.body[-1]["error"]["message"]
    assert message in events.body[-1]["error"]
    assert response.body[-1]["type"] == "response.failed"
    assert message in response.body[-1]["response"]["error"]["message"]
    assert blocks.body[-1]["type"] == "error" and message in blocks.body[-1]["error"]["message"]
    with pytest.raises(InferenceServerException, match=message):
        stream.next()


def assert_ends(server, status):
    assert server.process.wait(120) == status
    assert not server.engine_process.is_running()


def test_sigterm_lets_open_requests_finish(tiny_folder, tmp_path):
    with with_faults(tiny_folder, tmp_path, "--drain-timeout=600") as server:
        expected = server.post(COMPLETIONS, **SHORT)["choices"]
        text = server.post(GENERATE, **LONG_TEXT)["text_output"]
        with streaming(server) as stream:
            answers = open_one_of_each(server, stream)
            server.engine_process.terminate()  # as a supervisor would, which signals both
            server.process.terminate()
            eventually(lambda: server.call("/health").status == 503, "health to turn")
            assert server.call("/v2/health/ready").status == 400
            assert server.call("/v2/health/live").status == 200
            assert server.call(COMPLETIONS, SHORT).status == 503
            server.fault.write_text("")
            whole, chunks, events, response, blocks = (each.body for each in answers())
            assert response[-1]["response"]["usage"] and blocks[-1]["type"] == "message_stop"
            assert whole["choices"] == joined(chunks)["choices"] == expected
            assert events[0]["text_output"] == text
            assert stream.next().as_numpy("text_output").tolist() == [text.encode()]
        assert_ends(server, 0)
        assert "Traceback" not in server.log


@pytest.mark.parametrize("timeout", [0.1, 600])
def test_draining_ends_at_its_timeout_or_a_second_signal(tiny_folder, tmp_path, timeout):
    with with_faults(tiny_folder, tmp_path, f"--drain-timeout={timeout}") as server:
        with streaming(server) as stream:
            answers = open_one_of_each(server, stream)
            server.process.send_signal(signal.SIGINT)
            if timeout == 600:
                eventually(lambda: "Waiting for" in server.log, "the drain")
                server.process.send_signal(signal.SIGINT)
            assert_all_fail(answers, stream, 503, "shutting down")
        assert_ends(server, 0)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "a planted fault"),
        ("kill", "signal 9"),
        ("hang", "not advanced"),
        ("freeze", "not advanced"),
    ],
)
def test_when_the_engine_stops_every_request_is_told(tiny_folder, tmp_path, fault, message):
    timeout = 4 if message == "not advanced" else 600
    with with_faults(tiny_folder, tmp_path, f"--stall-timeout={timeout}") as server:
        assert server.call("/health").status == 200
        with streaming(server) as stream:
            answers = open_one_of_each(server, stream)
            if fault == "kill":
                server.engine_process.kill()
            elif fault == "freeze":
                server.engine_process.suspend()
            else:
                server.fault.write_text(fault)
            eventually(lambda: server.call("/health").status == 503, "health to turn")
            assert_all_fail(answers, stream, 500, message)
        assert_ends(server, 1)
        assert message in server.log.splitlines()[-1]


def test_the_engine_does_not_outlive_a_killed_server(tiny_folder):
    with serving(tiny_folder, *SMALL_FLAGS) as server:
        server.post(COMPLETIONS, prompt="a", regex="b", max_tokens=0)
        processes = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()

        def is_gone(process):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE

        eventually(lambda: all(map(is_gone, processes)), "every process to end")


def test_mistakes_at_the_start_give_one_line(tiny_folder, tmp_path):
    def last_line(*arguments):
        command = [sys.executable, "-m", "jaxllm", "serve", *map(str, arguments)]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert (ended.returncode, "Traceback" in ended.stderr) == (2, False), ended.stderr
        return ended.stderr.splitlines()[-1]

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "cannot listen" in last_line(tiny_folder, f"--port={port}")
        assert "--grpc-port" in last_line(tiny_folder, "--port=0", f"--grpc-port={port}")
    assert "config.json" in last_line(tmp_path, "--port=0")
    assert "adapter" in last_line(tiny_folder, "--port=0", f"--adapter=a={tmp_path}")
    for flag in "--api-key=", "--adapter=a", "--tool-format=xml", "--max-body-mb=0":
        assert flag.split("=")[0] in run("serve", tiny_folder, "--port=0", flag, status=2).err
    assert "one origin" in run("serve", tiny_folder, "--allowed-origins=example.org", status=2).err
