import asyncio
import json
import socket
import subprocess
import sys
import threading
from collections import Counter
from itertools import pairwise

import pytest
from aiohttp import web

from jaxllm.bench import load
from jaxllm.bench.load_figures import summarize
from jaxllm.bench.openai_client import Reply, Server
from jaxllm.bench.sse import EventParser
from tests.support.commands import run

DONE = "[DONE]"
TOKEN = {"choices": [{"index": 0, "text": "", "finish_reason": None}], "usage": None}
LAST = {"choices": [{"index": 0, "text": "a", "finish_reason": "length"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 7}}
GOOD = [TOKEN, TOKEN, LAST, USAGE, DONE]


class Mock:
    """Request n, the warm-up being 0, gets `script[n]`: a response, or a stream's events."""

    def __init__(self):
        self.script, self.default = {}, GOOD
        self.routes, self.bodies, self.keys, self.peers = [], [], [], set()
        self.num_open = self.most_open = 0

    async def handle(self, request):
        body = await request.json()
        events = self.script.get(len(self.bodies), self.default)
        self.bodies.append(body)
        self.routes.append(request.path)
        self.keys.append(request.headers.get("Authorization"))
        self.peers.add(request.transport.get_extra_info("peername"))
        if isinstance(events, web.Response):
            return events
        self.num_open += 1
        self.most_open = max(self.most_open, self.num_open)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in events:
            if callable(event):
                await event(request)
                continue
            self.num_open -= event == DONE
            text = json.dumps(event) if isinstance(event, dict) else event
            await response.write(text if isinstance(text, bytes) else f"data: {text}\n\n".encode())
        return response

    def bench(self, *arguments, status=0):
        return run("bench", "serve", "tiny", "--url", self.url, *arguments, status=status)

    def report(self, *arguments, status=0):
        return json.loads(self.bench("--json", *arguments, status=status).out)


@pytest.fixture
def mock():
    mock, app, loop = Mock(), web.Application(), asyncio.new_event_loop()
    app.add_routes(web.post(f"/v1/{r}", mock.handle) for r in ("completions", "chat/completions"))
    runner = web.AppRunner(app, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    mock.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield mock
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(runner.cleanup())
    loop.close()


async def hang(request):
    await asyncio.Event().wait()


async def drop(request):
    request.transport.close()
    await hang(request)


def delta(finish_reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def test_default_requests(mock):
    report = mock.report("--num-prompts=6", "--input-len=20", "--output-len=7", "--vocab-size=300")
    prompts = {tuple(body.pop("prompt")) for body in mock.bodies}
    assert len(prompts) == 7  # the warm-up has its own
    assert all(len(ids) == 20 and min(ids) >= 0 and max(ids) < 300 for ids in prompts)
    assert mock.bodies[-1] == {
        "model": "tiny",
        "max_tokens": 7,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert set(mock.routes) == {"/v1/completions"} and set(mock.keys) == {None}
    counts = "succeeded", "failed", "input_tokens", "output_tokens", "chunks", "without_usage"
    assert [report[f"num_{name}"] for name in counts] == [6, 0, 30, 42, 18, 0]


@pytest.mark.parametrize("flags", [[], ["--chat"]])
def test_prompts_are_fresh_unless_seeded(mock, flags):
    for seed in [], [], ["--seed=0"], ["--seed=0"]:
        mock.bench("--num-prompts=1", *flags, *seed)
    first, second, seeded, again = mock.bodies[1::2]
    assert first != second and seeded == again


@pytest.mark.parametrize("suffix", ["/", "/v1", "/v1/"])
def test_forms_of_the_url(mock, suffix):
    mock.url += suffix
    assert mock.report("--num-prompts=1")["num_succeeded"] == 1


def test_only_a_key_that_was_given_for_the_url_is_sent(mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "one")
    monkeypatch.setenv("JAXLLM_API_KEY", "one")
    mock.bench("--num-prompts=1")
    mock.bench("--num-prompts=1", "--api-key=two")
    assert mock.keys == [None] * 2 + ["Bearer two"] * 2


def test_extra_body(mock):
    extra = {"ignore_eos": None, "temperature": 1, "stream_options": {"more": True}}
    mock.bench("--num-prompts=1", "--extra-body", json.dumps(extra))
    body = mock.bodies[-1]
    assert "ignore_eos" not in body and body["temperature"] == 1
    assert body["stream_options"] == {"include_usage": True, "more": True}


@pytest.mark.parametrize(
    ("events", "num_chunks"),
    [
        ([delta(role="assistant", content=""), delta(content=""), delta("length")], 2),
        ([delta(role="assistant", content="a"), delta("length")], 2),
        ([delta("length", role="assistant", content="")], 1),
    ],
)
def test_a_role_alone_is_no_token(mock, events, num_chunks):
    mock.default = [*events, USAGE, DONE]
    assert mock.report("--chat", "--num-prompts=1", "--input-len=9")["num_chunks"] == num_chunks
    assert mock.routes[-1] == "/v1/chat/completions"
    assert len(mock.bodies[-1]["messages"][0]["content"].split()) == 9


def test_input_file(mock, tmp_path):
    path, talk = tmp_path / "prompts.jsonl", [{"role": "user", "content": "b"}]
    path.write_text(f'"a"\n{json.dumps({"messages": talk})}\n')
    assert mock.report("--input-file", path)["num_succeeded"] == 2
    mock.bench("--input-file", path, "--num-prompts=3", "--concurrency=1")
    sent = [body.get("prompt") or body["messages"] for body in mock.bodies]
    assert sent[-3:] == ["a", talk, "a"] and "a" not in sent[:2] and talk not in sent[:2]
    assert mock.routes[-2:] == ["/v1/chat/completions", "/v1/completions"]
    mock.bench("--input-file", path, "--num-prompts=1", "--chat")
    assert mock.bodies[-1]["messages"] == [{"role": "user", "content": "a"}]


def test_records_are_sent_with_their_own_settings_and_tools(mock, tmp_path):
    talk, tools = [{"role": "user", "content": "b"}], [{"type": "function", "function": {}}]
    own = {"messages": talk, "max_completion_tokens": 3, "temperature": 1}
    lines = [
        {"custom_id": "a", "url": "/v1/chat/completions", "body": own | {"model": "other"}},
        {"custom_id": "b", "url": "/v1/completions", "body": {"prompt": "c", "max_tokens": 2}},
        {"messages": talk, "tools": tools},
    ]
    (path := tmp_path / "batch.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (extra := tmp_path / "extra.json").write_text('{"stream_options": null, "ignore_eos": null}')
    mock.bench("--input-file", path, "--concurrency=1", "--chat", "--extra-body", extra)
    usual = {"model": "tiny", "stream": True, "temperature": 0}
    assert mock.bodies[-3:] == [
        usual | own,
        usual | {"prompt": "c", "max_tokens": 2},
        usual | {"messages": talk, "tools": tools, "max_tokens": 128},
    ]


@pytest.mark.parametrize("flags", [[], ["--chat"]])
def test_token_ids_in_a_file_are_no_conversation(mock, tmp_path, flags):
    (path := tmp_path / "prompts.jsonl").write_text("[1, 2, 3]\n[4]\n")
    mock.bench("--input-file", path, "--concurrency=1", *flags)
    assert [body["prompt"] for body in mock.bodies[-2:]] == [[1, 2, 3], [4]]
    assert mock.routes == ["/v1/completions"] * 3


@pytest.mark.parametrize(
    ("flag", "num_prompts", "num_clients"),
    [("--concurrency=3", 9, 3), ("--concurrency=120", 120, 120), ("--request-rate=1e4", 70, 70)],
)
def test_requests_in_flight(mock, flag, num_prompts, num_clients):
    barrier = asyncio.Barrier(num_clients)
    mock.script[0], mock.default = GOOD, [lambda request: barrier.wait(), *GOOD]
    mock.bench(flag, f"--num-prompts={num_prompts}", "--timeout=60")
    assert mock.most_open == num_clients
    assert len(mock.peers) <= num_clients + 1  # a client keeps its connection


@pytest.mark.parametrize(("arrivals", "starts"), [(None, [0, 5, 10]), ([0, 1, 2], [0, 1, 2])])
def test_latency_counts_from_the_scheduled_arrival(mock, monkeypatch, arrivals, starts):
    seen = []

    async def send(session, server, post, started):
        seen.append(started)

    monkeypatch.setattr(load, "send", send)
    monkeypatch.setattr(load.time, "perf_counter", lambda: 5 * len(seen))
    load.run(Server(mock.url, None, 1), [], [None] * 3, 1, arrivals)
    assert seen == starts


def test_without_usage_chunks_are_counted(mock):
    mock.default = [TOKEN, TOKEN, LAST, DONE]
    assert mock.report("--num-prompts=2")["num_output_tokens"] == 6
    assert "2 replies had no usage" in mock.bench("--num-prompts=2").out


@pytest.mark.parametrize(
    "events",
    [
        [b": ping\r\n\r\n", {**TOKEN, "padding": "x" * 3_000_000}, LAST, USAGE, DONE],
        [TOKEN, LAST, USAGE, b"data: [DONE]"],
        [TOKEN, LAST, USAGE, DONE, hang],
        [TOKEN, LAST | {"usage": USAGE["usage"], "error": None}, DONE],
    ],
)
def test_unusual_streams_succeed(mock, events):
    mock.script[1] = events
    report = mock.report("--num-prompts=1")
    assert (report["num_chunks"], report["num_output_tokens"]) == (2, 7)


def test_failures_are_counted_by_cause(mock):
    causes = {
        "HTTP 429: Too\u00e9 many": web.json_response(
            {"error": {"message": "Too\u00e9\nmany"}}, status=429
        ),
        "HTTP 502: Bad Gateway": web.Response(status=502),
        "HTTP 307: Temporary Redirect": web.Response(status=307, headers={"Location": "/"}),
        "not an event stream: application/json": web.json_response(LAST),
        "error event: It broke": [TOKEN, {"error": {"message": "It broke"}}, LAST, DONE],
        "incomplete stream: no [DONE]": [TOKEN, LAST, b'data: {"cho'],
        "incomplete stream: no finish reason": [TOKEN, USAGE, DONE],
        "incomplete stream: finish reason abort": [delta("abort"), USAGE, DONE],
        "malformed event: {": ["{", LAST, DONE],
        "malformed event: [1]": ["[1]", LAST, DONE],
        "connection: lost in mid-stream": [TOKEN, drop],
        "timeout: not finished in 3 s": [TOKEN, hang],
    }
    mock.script = dict(enumerate(causes.values(), 1))
    report = mock.report(f"--num-prompts={len(causes) + 1}", "--timeout=3", status=1)
    assert report["failures"] == dict.fromkeys(causes, 1)
    assert (report["num_succeeded"], report["num_output_tokens"]) == (1, 7)


def test_table_when_every_request_fails(mock):
    mock.script[0], mock.default = GOOD, [{"error": "full"}]
    result = mock.bench("--num-prompts=3", status=1)
    assert "0 requests succeeded and 3 failed" in result.out
    assert "3  error event: full" in result.out and "3 of 3 requests failed" in result.err


@pytest.mark.parametrize("body", [{"error": {"message": "No such model"}}, {"detail": "No such"}])
def test_a_refused_warm_up_ends_the_run(mock, body):
    mock.script[0] = web.json_response(body, status=404)
    [line] = mock.bench(status=2).err.splitlines()
    assert "HTTP 404: No such" in line and mock.url in line and len(mock.bodies) == 1


def test_nothing_listens():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}"
        [line] = run("bench", "serve", "tiny", "--url", url, status=2).err.splitlines()
    assert "connection: " in line and url in line


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--url={address}", "--url"),
        ("--url=http://{address}x", "--url"),
        ("--url=http://user:secret@{address}", "--url"),
        ("--extra-body=[]", "--extra-body"),
        ("--extra-body=no", "--extra-body"),
        ("--request-rate=0", "--request-rate"),
        ("--timeout=nan", "--timeout"),
        ("--api-key=a\nb", "API key"),
    ],
)
def test_bad_arguments(mock, flag, named):
    flag = flag.format(address=mock.url.removeprefix("http://"))
    assert named in mock.bench(flag, status=2).err
    assert not mock.bodies


@pytest.mark.parametrize(("flag", "unused"), [("--json", "jax"), ("--help", "aiohttp")])
def test_imports(mock, flag, unused):
    command = "-m", "jaxllm", "bench", "serve", "tiny", "--url", mock.url, "--num-prompts=1", flag
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *command], capture_output=True, text=True, check=True
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and unused not in imported


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_events_survive_any_cuts(end):
    stream = b"\xef\xbb\xbfdata: a\n\n: hi\n\nid: 1\ndata:b\ndata:  \xc3\x85\n\ndata:\n\ndata: c"
    stream = stream.replace(b"\n", end)
    for first in range(len(stream)):
        for second in range(first, len(stream)):
            parser = EventParser()
            reads = [stream[a:b] for a, b in pairwise([0, first, second, None]) if a != b]
            assert [e for read in reads for e in parser.feed(read)] == [
                b"a",
                b"b\n \xc3\x85",
            ]


def test_figures_of_given_times():
    replies = [
        Reply([0.1, 0.2, 0.5], 0.6, (10, 5)),
        Reply([0.2, 0.4], 0.4, None),
        Reply([0.6], 0.8, (20, 1)),
    ]
    figures = summarize(load.Run(replies, Counter(timeout=2), seconds=2, cpu_seconds=0.5))
    rates = [figures[f"{n}_per_second"] for n in ("requests", "output_tokens", "total_tokens")]
    assert rates == [1.5, 4, 19]
    assert (figures["client_cpu_share"], figures["num_failed"]) == (0.25, 2)
    for name, expected in {
        "time_to_first_token_ms": [300, 200, 520, 592, 600],
        "time_per_token_ms": [150, 150, 190, 199, 200],
        "chunk_gap_ms": [200, 200, 280, 298, 300],
        "end_to_end_ms": [600, 600, 760, 796, 800],
    }.items():
        names = "mean", "p50", "p90", "p99", "max"
        assert figures[name] == pytest.approx(dict(zip(names, expected, strict=True)))


def test_time_per_token_is_that_of_one_choice():
    reply = Reply([0.1, 0.1, 0.3, 0.3], 0.3, (1, 4), num_choices=2)
    figures = summarize(load.Run([reply], Counter(), 1, 1))
    assert figures["time_per_token_ms"]["mean"] == pytest.approx(200)
