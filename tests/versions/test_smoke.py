"""A little of everything, which `scripts/test-versions` runs at the extreme versions."""

import json
import re
import subprocess
import sys
import tomllib
from http.client import HTTPConnection
from pathlib import Path

import jax
import pytest

from jaxllm import LLM, NGram, SamplingParams, load_model, save_model
from jaxllm.outputs import chosen_logprobs
from tests.support.engines import SMALL, assert_equals_recording, assert_same, greedy, recorded
from tests.support.tiny_models import VARIANTS, write_model
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


def test_the_lowest_pins_are_the_floors(request):
    """Others may need more of a package than we do, so this names those that matter most."""
    root = request.config.rootpath
    needs = tomllib.loads((root / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = dict(re.findall(r"([\w-]+)>=([\d.]+)", " ".join(needs)))
    pins = dict(re.findall(r"(.+)==(.+)", Path(root, "tests/versions/lowest.txt").read_text()))
    for name in "jax", "flax", "transformers", "tokenizers", "safetensors", "llguidance":
        assert pins[name] in (floors[name], f"{floors[name]}.0")


@pytest.mark.parametrize("name", ["llama3", "qwen3.5 moe"])
def test_families_equal_their_recordings(name, tmp_path):
    records, options = recorded(name), {"drafter": NGram(), "tensor_parallel_size": 2}
    with LLM(write_model(tmp_path, **VARIANTS[name]), **SMALL | options) as llm:
        results = llm.generate([record["prompt"] for record in records], greedy(24, logprobs=5))
    assert_equals_recording(results, records)


def test_training_saving_and_converting(tiny_folder, tmp_path):
    model, params = load_model(tiny_folder), SamplingParams(regex="[a-k]{6}", seed=0, logprobs=0)
    gradient = jax.grad(lambda model: model.logprobs(jax.numpy.arange(9)).sum())(model)
    model = jax.tree.map(lambda weight, step: weight + 0.01 * step, model, gradient)
    save_model(model, tmp_path / "saved")
    subprocess.run(
        [sys.executable, "-m", "convert", tmp_path / "saved", tmp_path / "converted"], check=True
    )
    with LLM(tiny_folder, **SMALL) as llm, LLM(tmp_path / "converted", **SMALL) as fresh:
        llm.update_weights(model)
        chat = [{"role": "user", "content": "Hi"}]
        assert_same(results := llm.chat(chat, params), fresh.chat(chat, params))
    assert re.fullmatch("[a-k]{6}", results[0].outputs[0].text)


def test_batch_invariance_knows_this_versions_primitives(tiny_folder):
    options, ids = {"dtype": "float32", "batch_invariant": True}, list(range(20))
    with LLM(tiny_folder, **SMALL, **options) as llm:
        [output] = llm.generate(ids, greedy(4, logprobs=0))[0].outputs
    score = jax.jit(lambda model: model.logprobs(jax.numpy.array(ids + output.token_ids)))
    assert score(load_model(tiny_folder, **options))[-4:].tolist() == chosen_logprobs(output)


def test_the_server(tiny_folder, llm, tmp_path):
    command = sys.executable, "-m", "jaxllm", "serve", tiny_folder, "--port=0", "--max-num-seqs=2"
    with (
        (log := tmp_path / "log").open("w") as file,
        subprocess.Popen(command, stderr=file) as server,
    ):
        try:
            found = eventually(
                lambda: re.search(r"http://(\S+)", log.read_text()) or server.poll(), "the server"
            )
            assert server.poll() is None, log.read_text()
            connection = HTTPConnection(found[1], timeout=300)
            body = {"prompt": "Hi", "max_tokens": 5, "temperature": 0, "ignore_eos": True}
            connection.request("POST", "/v1/completions", json.dumps(body))
            [choice] = json.load(connection.getresponse())["choices"]
            connection.close()
        finally:
            server.terminate()
    assert choice["text"] == llm.generate("Hi", greedy(5))[0].outputs[0].text
