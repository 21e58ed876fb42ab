import contextlib
import dataclasses
import io
import json
import logging
import signal
import subprocess
import sys

import pytest
from PIL import Image
from tqdm import tqdm

import jaxllm
from jaxllm import SamplingParams
from jaxllm.cli.log import pace
from jaxllm.config import EngineOptions
from tests.support.commands import run
from tests.support.engines import greedy
from tests.support.tiny_models import write_config
from tests.support.vision import picture, write_vision_model

GREEDY = ["--temperature", "0", "--max-tokens", "12", "--ignore-eos"]
SMALL = ["--max-num-seqs", "4", "--max-num-batched-tokens", "16", "--kv-cache-tokens", "1024"]


def user(content):
    return {"role": "user", "content": content}


def test_generate_as_a_process(tiny_folder, llm):
    command = [sys.executable, "-m", "jaxllm", "generate", tiny_folder, "[b]Hi", *GREEDY, *SMALL]
    done = subprocess.run(command, capture_output=True, check=True)
    assert done.stdout.decode() == llm.chat([user("[b]Hi")], greedy(12))[0].outputs[0].text + "\n"
    assert [line.split()[0] for line in done.stderr.decode().splitlines()] == [
        "Running",
        "Loaded",
        "KV",
        "Compiling",
    ]


def test_streams_in_an_encoding_that_does_not_suit_the_text(tiny_folder, llm, monkeypatch):
    out = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\na\n"), "utf-8"))
    assert "valid Unicode" in run("chat", tiny_folder, *GREEDY, *SMALL, stdout=out).err
    answer = llm.chat([user("a")], greedy(12))[0].outputs[0].text
    assert not answer.isascii()
    assert out.buffer.getvalue() == answer.encode("ascii", "backslashreplace") + b"\n"


def test_generate_raw_json(tiny_folder, llm):
    flags = "--raw", "--json", "--logprobs", 1, "--stop", "zz", "--stop", "e"
    out = run("generate", tiny_folder, "a", "b", *flags, *GREEDY, *SMALL).out
    expected = llm.generate(["a", "b"], greedy(12, stop=["zz", "e"]))
    for line, result in zip(out.splitlines(), expected, strict=True):
        [output] = json.loads(line)["outputs"]
        assert output["text"] == result.outputs[0].text
        assert len(output["logprobs"]) == len(result.outputs[0].token_ids)


def test_chat_keeps_the_history_and_survives_a_bad_turn(tiny_folder, llm, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"a\n\n{'x' * 300}\nb\n"))
    captured = run("chat", tiny_folder, *GREEDY, *SMALL)
    first = llm.chat([user("a")], greedy(12))[0].outputs[0].text
    history = [user("a"), {"role": "assistant", "content": first}, user("b")]
    assert captured.out == f"{first}\n{llm.chat(history, greedy(12))[0].outputs[0].text}\n"
    assert "max_model_len" in captured.err


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["generate", "./absent", "Hi"], "absent"),
        (["generate", "./absent", "Hi", "--top-p", "2"], "top_p"),
        (["generate", "./absent", "Hi", "--top-k", "x"], "--top-k"),
        (["generate", "./absent", "Hi", "--dtype", "int3"], "dtype"),
        (["generate", "./absent", "Hi", "--bogus"], "--bogus"),
        (["generate", "./absent"], "prompts"),
        (["bench", "latency", "./absent", "--max-tokens", "3"], "--output-len"),
        (["bench", "latency", "./absent", "--trace", "/dev/null/x"], "--trace"),
        (["generate", "./absent", "Hi", "--logit-bias", "{"], "--logit-bias"),
        (["generate", "./absent", "Hi", "--prompt-logprobs", "0"], "needs --json"),
        (["bench", "latency", "./absent", "--beam-width", "2"], "beam_width"),
        (["frobnicate"], "frobnicate"),
        (["generate", "./absent", "Hi", "--drafter", "eagle"], "--drafter"),
        (["generate", "./absent", "Hi", "--drafter", "ngram", "--medusa", "x"], "exclude"),
        (["generate", "./absent", "Hi", "--medusa-choices", "[[0"], "not json"),
        (["generate", "./absent", "Hi", "--medusa-choices", "null"], "choices"),
        (["generate", "./absent", "Hi", "--medusa-choices", "[[0], [-1]]"], "choices[1][0]"),
        (["generate", "./absent", "Hi", "--medusa-num-heads", "0"], "num_heads"),
        (["medusa", "train", "./absent", "out", "--prompts", "nowhere.txt"], "nowhere.txt"),
        (["medusa", "train", "./absent", "out", "--prompts", "a", "--text", "b"], "not both"),
        (["medusa", "train", "./absent", "out", "--learning-rate", "nan"], "--learning-rate"),
        (["medusa", "tree", "./absent", "--drafter", "ngram"], "--drafter"),
    ],
)
def test_a_mistake_gives_one_line_and_status_2(arguments, named):
    captured = run(*arguments, status=2)
    [line] = captured.err.splitlines()
    assert named in line.lower()
    assert not captured.out


def test_every_setting_is_a_flag(monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 250)
    out = run("generate", "--help").out
    fields = dataclasses.fields(SamplingParams) + dataclasses.fields(EngineOptions)
    missing = [field.name for field in fields if f"--{field.name.replace('_', '-')} " not in out]
    assert missing == ["mesh"]  # an object of the caller's process, which no text can name


def test_a_users_own_convert_module_hides_nothing(tmp_path):
    (tmp_path / "convert.py").write_text("raise RuntimeError")
    command = [sys.executable, "-m", "jaxllm", "medusa", "train", "--help"]
    assert b"resume" in subprocess.run(command, cwd=tmp_path, capture_output=True).stdout


def test_a_result_in_the_same_file_as_the_progress_has_its_own_line(monkeypatch):
    monkeypatch.setattr("sys.stderr", both := io.StringIO())
    for index in tqdm(range(2), **pace() | {"delay": 0, "mininterval": 0}):
        print({"id": index}, file=both)
    lines = both.getvalue().split("\n")
    assert [line for line in lines if "id" in line] == ["{'id': 0}", "{'id': 1}"]
    assert "2/2" in lines[-2]


def test_the_log_does_not_run_into_a_progress_bar(monkeypatch):
    def command():
        with tqdm(total=1):
            logging.getLogger("jaxllm").info("news")

    monkeypatch.setattr("jaxllm.cli.text.chat", command)
    assert "news" in run("chat").err.splitlines()


def test_with_no_command_the_help_is_shown():
    assert "convert" in run().out
    assert "throughput" in run("bench").out
    assert run("--version").out == f"jaxllm {jaxllm.__version__}\n"


STUCK = """
import signal, threading, jaxllm.cli.main, jaxllm.engine.loop
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
def step(self):
    print("stuck", flush=True)
    threading.Event().wait()
jaxllm.engine.loop.EngineLoop.step = step
jaxllm.cli.main.main()
"""


def test_ctrl_c_is_seen_whichever_thread_it_reaches(tiny_folder):
    stuck = STUCK.replace(
        'print("stuck", flush=True)',
        "threading.Event().wait(0.2); signal.pthread_kill(threading.get_ident(), signal.SIGINT)",
    )
    command = [sys.executable, "-c", stuck, "generate", tiny_folder, "Hi", *SMALL]
    assert subprocess.run(command, capture_output=True, timeout=120).returncode == 130


def test_ctrl_c_does_not_wait_for_a_step(tiny_folder):
    command = [sys.executable, "-c", STUCK, "generate", tiny_folder, "Hi", *SMALL]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"stuck\n"
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 130
        finally:
            process.kill()
        assert b"Traceback" not in process.stderr.read()


def test_ctrl_c_before_a_command_has_loaded(monkeypatch):
    def interrupt(command):
        raise KeyboardInterrupt

    monkeypatch.setattr("jaxllm.cli.main._load", interrupt)
    assert not run("generate", "x", "Hi", status=130).err


def test_importing_starts_nothing():
    code = "import sys, jaxllm.cli.main; assert not {'jax', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("kind", "flag"), [("latency", "--batch-size"), ("throughput", "--num-prompts")]
)
def test_bench(kind, flag, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxllm.bench.bandwidth.peak_gigabytes_per_second", lambda device: 50.0)
    command = ["bench", kind, write_config(tmp_path), "--load-format", "dummy", flag, 3, *SMALL]
    command += ["--input-len", 4, "--output-len", 20, "--repeats", 1]
    report = json.loads(run(*command, "--json", "--trace", tmp_path / "trace").out)
    [figures] = report["runs"]
    assert report["random_weights"]
    assert figures["num_requests"] == 3
    assert figures["mean_context"] == {"latency": 14, "throughput": 13.5}[kind]
    assert figures["bandwidth_share"] == figures["gigabytes_per_second"] / 50
    assert list((tmp_path / "trace").rglob("*.xplane.pb"))
    assert "ms/token" in run(*command).out


def test_controls_and_adapters_as_flags(tiny_folder, llm, adapters):
    flags = ["--logit-bias", '{"5": 4}', "--bad-words", "a", "--adapter", adapters[0], "--json"]
    flags += ["--json-schema", '{"type": "string"}', "--return-generation-logits"]
    [output] = json.loads(run("generate", tiny_folder, "Hi", *flags, *GREEDY, *SMALL).out)[
        "outputs"
    ]
    params = greedy(12, logit_bias={5: 4}, bad_words="a", json_schema={"type": "string"})
    assert (
        output["token_ids"]
        == llm.chat([user("Hi")], params, adapter=adapters[0])[0].outputs[0].token_ids
    )
    assert [len(row) for row in output["generation_logits"]] == [320] * len(output["token_ids"])
    assert "adapter" in run("chat", tiny_folder, "--adapter", "./absent", *SMALL, status=2).err


def test_an_image_as_a_flag(tmp_path):
    folder, answers = write_vision_model(tmp_path / "model"), []
    for seed in range(2):
        Image.fromarray(picture(40, 30, seed)).save(file := tmp_path / f"{seed}.png")
        answers.append(run("generate", folder, "Hi", "--image", file, *GREEDY, *SMALL).out)
    assert answers[0] != answers[1]


def test_an_image_that_cannot_be_shown(llm, monkeypatch):
    monkeypatch.setattr("jaxllm.LLM", lambda model: contextlib.nullcontext(llm))
    assert (
        "'nope.png' does not exist" in run("generate", "x", "Hi", "--image=nope.png", status=2).err
    )
    assert "--image needs a model" in run("generate", "x", "Hi", "--image", __file__, status=2).err


def test_an_input_file(tiny_folder, llm, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxllm.LLM", lambda model: contextlib.nullcontext(llm))
    history = [user("a"), {"role": "assistant", "content": "b"}, user("c")]
    lines = [json.dumps(line) for line in ({"prompt": [5, 6]}, {"messages": history}, "d")]
    (file := tmp_path / "in.jsonl").write_text("\r\n\r\n".join(lines), "utf-8-sig")
    out = run("generate", tiny_folder, "Hi", "--input-file", file, "--json", *GREEDY).out
    first, second, third = llm.chat([[user("Hi")], history, [user("d")]], greedy(12))
    expected = [first, *llm.generate([5, 6], greedy(12)), second, third]
    found = [json.loads(line)["outputs"][0]["token_ids"] for line in out.splitlines()]
    assert found == [result.outputs[0].token_ids for result in expected]

    for bad in "x" * 300, [999], [{"role": "narrator", "content": "a"}], [["a"]]:
        file.write_text(f'"a"\n\n{json.dumps(bad)}')
        assert "line 3: " in run("generate", tiny_folder, "--input-file", file, status=2).err
    flags = "--input-file", file, "--stop-token-ids", 999
    assert "line" not in run("generate", tiny_folder, *flags, status=2).err
