import contextlib
import errno
import fcntl
import io
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from jaxllm import LLM, SamplingParams
from jaxllm.engine.loop import EngineLoop
from jaxllm.engine.output.request_state import RequestState as EngineJob
from tests.support.commands import run
from tests.support.engines import greedy

SEEDED = ["--seed=3", "--max-tokens=6", "--ignore-eos"]
SMALL = ["--max-num-seqs=4", "--max-num-batched-tokens=16", "--kv-cache-tokens=1024"]
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def user(content):
    return {"role": "user", "content": content}


def batch_line(name, **body):
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "other", **body}}


class RequestState:
    def __init__(self, model, folder):
        self.model, self.input, self.output = model, folder / "in.jsonl", folder / "out.jsonl"
        self.write({"id": "a", "prompt": "A"}, {"prompt": ""}, "B", {"id": 7, "prompt": [5, 6]})

    def write(self, *records):
        self.input.write_text("\n".join(map(json.dumps, records)))

    def print(self, *flags, **more):
        return run("generate", self.model, "--input-file", self.input, *SEEDED, *flags, **more)

    def run(self, *flags, **more):
        return self.print("--output-file", self.output, *flags, **more)

    def results(self):
        lines = [json.loads(line) for line in self.output.read_text().splitlines()]
        by_id = {line["id"]: line for line in lines}
        assert len(by_id) == len(lines)
        return by_id

    def refusal(self, *flags):
        before = self.output.read_bytes()
        error = self.run(*flags, status=2).err.splitlines()[-1]
        assert self.output.read_bytes() == before
        return error


@pytest.fixture
def job(tiny_folder, llm, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxllm.LLM", lambda model, **options: contextlib.nullcontext(llm))
    return RequestState(tiny_folder, tmp_path)


def test_results_carry_ids_or_positions(job, llm):
    printed = [json.loads(line) for line in job.run("--json").out.splitlines()]
    assert [line["id"] for line in printed] == ["a", 2, 7]
    assert job.results() == {line["id"]: line for line in printed}
    params = SamplingParams(seed=3, max_tokens=6, ignore_eos=True)
    expected = llm.chat([[user("A")], [user("B")]], params) + llm.generate([5, 6], params)
    assert [line["outputs"][0]["text"] for line in printed] == [r.outputs[0].text for r in expected]
    assert job.print().out == "\n\n".join(r.outputs[0].text for r in expected) + "\n"
    ids = [json.loads(line)["id"] for line in job.print("Hi", "--json").out.splitlines()]
    assert ids == ["argument 0", "a", 2, 7]


def test_the_truncation_flag_reaches_a_batch_request(job):
    job.write(batch_line("long", prompt=[5] * 999))
    [line] = job.print("--json", "--truncate-prompt-tokens=-1").out.splitlines()
    assert len(json.loads(line)["outputs"][0]["token_ids"]) == 6


def test_an_interrupted_job_has_printed_what_it_finished(job, llm):
    class Interrupting(io.StringIO):
        def flush(self):
            if self.getvalue():
                raise KeyboardInterrupt

    job.write(*({"id": f"r{i}", "prompt": "A"} for i in range(200)))
    before = llm.stats().num_generated_tokens
    job.print("--json", stdout=(out := Interrupting()), status=130)
    assert json.loads(out.getvalue().splitlines()[0])["id"] == "r0"
    assert llm.stats().num_generated_tokens - before < 100 * 6


def test_only_a_window_of_requests_is_open(job, llm, monkeypatch):
    submit, sizes = llm._engine.replicas.submit, []

    def counting(requests, *rest):
        sizes.append(len(requests))
        submit(requests, *rest)

    monkeypatch.setattr(llm._engine.replicas, "submit", counting)
    job.write(*([5, 6] for _ in range(100)))
    job.run("--max-tokens=1")
    assert sorted(job.results()) == list(range(100))
    assert max(sizes) == 32


@pytest.mark.parametrize(("whole", "more"), [(0, 3), (0, 40), (1, 0), (1, 40), (2, -1)])
def test_a_cut_file_resumes_to_the_same_lines(whole, more, job):
    job.run()
    expected, lines = job.results(), job.output.read_text().splitlines(keepends=True)
    os.truncate(job.output, len("".join(lines[:whole])) + more)
    assert len(job.run("--json").out.splitlines()) == 3 - whole
    assert job.results() == expected


def test_a_full_disk_loses_no_whole_line(job, monkeypatch):
    write = os.write

    def until_full(descriptor, data):
        if not os.path.samestat(os.fstat(descriptor), job.output.stat()):
            return write(descriptor, data)
        if job.output.read_bytes().partition(b"\n")[2]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[:50])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", until_full)
        assert "No space left on device. Its whole lines are kept" in job.run(status=2).err
    assert "has 1 of 3 records" in job.run().err
    assert job.results().keys() == {"a", 2, 7}


def test_a_finished_job_loads_no_model_and_takes_new_records(job, monkeypatch, tmp_path):
    job.write("A", "B")
    job.run()
    job.model = shutil.copytree(job.model, tmp_path / "moved")
    with monkeypatch.context() as patch:
        patch.setattr("jaxllm.LLM", None)
        assert "has 2 of 2 records" in job.run("--max-num-seqs=2", "--enable-expert-parallel").err
    job.write("A", "B", "C")
    assert json.loads(job.run("--json").out)["id"] == 2


def test_two_jobs_are_never_mixed(job, adapters, tmp_path):
    job.model = shutil.copytree(job.model, tmp_path / "model")
    job.write("A", "B")
    job.run()
    with job.output.open("a") as file:
        file.write('{"id": 2, "pro')
    for flag in "--temperature=0.5", "--raw", "--quantization=int8":
        assert "line 1 was written with other settings" in job.refusal(flag)
    assert "another model, adapter" in job.refusal("--adapter", adapters[0])
    job.write("A", "C")
    assert "the id 1, whose input changed" in job.refusal()
    job.write("A")
    assert "the id 1, which the input does not have" in job.refusal()
    job.write("A", "B")
    weights = job.model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert "another model" in job.refusal()


@pytest.mark.parametrize("text", ["my notes", "a\nb\n", '{"id": 2, "prompt": "B"}', "[1]\n"])
def test_another_file_is_left_alone(text, job):
    job.output.write_text(text)
    assert "line 1 is not a result" in job.refusal()


def test_an_output_that_cannot_be_used_is_refused_first(job, monkeypatch, tmp_path):
    monkeypatch.setattr("jaxllm.LLM", None)
    with job.output.open("a") as held:
        assert "where this command's printing goes" in job.run(stdout=held, status=2).err
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run is writing" in job.refusal()
    job.output.unlink()
    job.output.symlink_to(job.input)
    assert "is the input file" in job.refusal()
    for path, reason in (tmp_path, "regular file"), (job.input / "a", "cannot be written"):
        job.output = path
        assert reason in job.run(status=2).err
    job.write({"id": 1, "prompt": "A"}, "B")
    assert "line 2 have the same id, 1" in job.run(status=2).err


def test_a_record_that_fails_loses_no_other(job, llm, monkeypatch):
    start = EngineJob.__init__

    def failing(self, request, *rest):
        if request.prompt.token_ids == [5, 6]:
            raise MemoryError("no room")
        start(self, request, *rest)

    job.write("A", [5, 6], "B")
    with monkeypatch.context() as patch:
        patch.setattr(EngineJob, "__init__", failing)
        done = job.run("--json", status=1)
    assert "1 of 3 records failed" in done.err
    assert "no room" in json.loads(done.out.splitlines()[1])["error"]
    assert job.results().keys() == {0, 2}
    job.run()
    assert job.results().keys() == {0, 1, 2}


def test_an_engine_that_stops_leaves_the_finished_lines(job, monkeypatch):
    step, steps = EngineLoop.step, itertools.count()

    def failing(loop):
        if next(steps) == 20:
            raise RuntimeError("the device is gone")
        step(loop)

    job.write(*(batch_line(i, prompt=[5], max_tokens=200 if i else 1) for i in range(20)))
    with monkeypatch.context() as patch:
        patch.setattr("jaxllm.LLM", LLM)
        patch.setattr(EngineLoop, "step", failing)
        assert "the device is gone" in job.run(*SMALL, status=1).err.splitlines()[-1]
    assert job.results().keys() == {0}


KILLED = """
import threading, jaxllm.cli.main
from jaxllm.cli.output_file import OutputFile
append, calls = OutputFile.append, []
def stalling(*arguments):
    calls.append(append(*arguments))
    if len(calls) == 5:
        print("stalled", flush=True)
        threading.Event().wait()
    return calls[-1]
OutputFile.append = stalling
jaxllm.cli.main.main()
"""


def test_a_killed_job_resumes(job, tmp_path):
    job.write(*({"id": f"r{i}", "prompt": chr(65 + i)} for i in range(20)))
    flags = "--input-file", job.input, "--output-file", job.output, "--json", *SEEDED, *SMALL
    command = [sys.executable, "-c", KILLED, "generate", job.model, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert b"stalled\n" in process.stdout
            assert "another run is writing" in job.refusal()
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert len(job.results()) == 5
    assert len(job.run("--json").out.splitlines()) == 15
    resumed, job.output = job.results(), tmp_path / "unbroken.jsonl"
    job.run()
    assert resumed == job.results()


def test_openai_batch_lines_have_their_own_settings(job, llm):
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [42]}}}
    job.write(
        batch_line("a", messages=[user("A")], max_completion_tokens=3, temperature=0, user="u"),
        batch_line("b", prompt="B", max_tokens=2, n=2),
        batch_line("c", messages=[user("C")], response_format=schema),
        batch_line("d", messages=[user("D")], logprobs=True, top_logprobs=2, tools=TOOLS),
    )
    assert "The records name other" in job.run().err
    a, b, c, d = (job.results()[name] for name in "abcd")
    assert a["outputs"][0]["text"] == llm.chat([user("A")], greedy(3))[0].outputs[0].text
    assert (b["prompt"], [len(output["token_ids"]) for output in b["outputs"]]) == ("B", [2, 2])
    assert c["outputs"][0]["text"] == "42"
    assert '"add"' in d["prompt"] and len(d["outputs"][0]["logprobs"][0]) >= 2
    assert "line 4: logprobs needs --json" in job.print(status=2).err


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"messages": [user("A")], "audio": {}}, "audio: not supported"),
        ({"messages": [user("A")], "temperature": -1}, "temperature must be"),
        (
            {"messages": [user("A")], "response_format": {"type": "xml"}},
            "response_format.type must",
        ),
        ({"prompt": "A", "tools": TOOLS}, "tools: not supported"),
        ({"prompt": "A", "echo": True}, "echo: not supported"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(body, named, job):
    job.write("A", batch_line("a", **body))
    assert f"line 2: {named}" in job.run(status=2).err
    assert not job.results()


def test_a_chat_record_with_tools_gets_its_call(job):
    use = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    job.write({"messages": [user("A")], **use})
    job.run("--max-tokens=100")
    [result] = job.results().values()
    assert '"add"' in result["prompt"]
    [call] = result["outputs"][0]["tool_calls"]
    assert call["function"] == {"name": "add", "arguments": "{}"}


def test_every_role_reaches_the_prompt(job):
    picky = (
        "{% for m in messages if m.role in ('system', 'user') %}[{{ m.role }}]{{ m.content }}"
        "{% endfor %}"
    )
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "User", "content": "Hi"}]
    job.write({"messages": messages, "chat_template_kwargs": {"chat_template": picky}})
    assert json.loads(job.print("--json").out)["prompt"] == "[system]Be brief.[user]Hi"
    messages[0]["role"] = "critic"
    job.write({"messages": messages, "chat_template_kwargs": {"chat_template": picky}})
    assert "line 1: messages[0]" in job.print(status=2).err


def test_flags_that_take_a_document_take_its_file(job, llm, tmp_path, monkeypatch):
    (file := tmp_path / "a.json").write_text('{"enum": [42]}', "utf-8-sig")
    assert run("generate", job.model, "A", "--json-schema", file).out == "42\n"
    file.write_text('start: "yes"')
    assert run("generate", job.model, "A", "--grammar", file).out == "yes\n"
    assert "a.json is not JSON" in job.print("--json-schema", file, status=2).err
    assert "there is no file 'b.json'" in job.print("--json-schema=b.json", status=2).err
    file.write_text('{"64": 100}')
    assert run("generate", job.model, "A", "--logit-bias", file, *SEEDED).out == "aaaaaa\n"

    trees = []

    def start(model, drafter):
        trees.append(drafter.choices)
        return contextlib.nullcontext(llm)

    monkeypatch.setattr("jaxllm.LLM", start)
    for flag, text in ("--medusa-choices", "[[0, 1]]"), ("--medusa_choices", '{"choices": [[2]]}'):
        file.write_text(text)
        job.print(flag, file)
    assert trees == [((0, 1),), ((2,),)]
