"""The manual's examples run, on tiny stand-ins for the models that they name."""

import json
import random
import re
import shlex
import shutil
from contextlib import chdir
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from jaxllm import LLM, SamplingParams, load_model
from jaxllm.cli.main import _COMMANDS
from jaxllm.cli.tensorrt_llm.table import CONVERT, GENERATE
from tests.support.adapters import write_lora
from tests.support.commands import run
from tests.support.engines import SMALL, SMOL, assert_same, distance, greedy, runner_of
from tests.support.heads import make_heads, write_heads
from tests.support.pooling import write_pooling_model
from tests.support.servers import CHAT, KEY, ROOT, SMALL_FLAGS, serving
from tests.support.tiny_models import BASE, VARIANTS, write_model
from tests.support.tokenizers import write_tokenizer
from tests.support.vision import picture, write_vision_model

PAGES = {page.name: page for page in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")))}
# Of these commands, only the flags of our own are checked.
NOT_QUICK = {
    "the tests and their references": r"scripts/test|pytest|tests\.references",
    "measurements": r"benchmarks|bench \w+ (llama|vicuna|my-model|.*--load-format dummy)",
    "several machines": r"--tensor-parallel-size 16",
    "another environment": r"^pip install|^lm_eval",
    "routers, of which test_fleet.py runs the first": r"^vllm-router|^helm",
    "the fixture starts the server": r"jaxllm serve",
}
QUANTIZING = "quantization", "kv_cache_dtype"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SKYWORK = "Skywork/Skywork-Reward-V2-Qwen3-0.6B"
WIDE = {"vocab_size": 49152, "hidden_size": 576, "tie_word_embeddings": True, "head_dim": 8}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


@pytest.fixture(scope="module")
def server(tiny_folder):
    with serving(tiny_folder, *SMALL_FLAGS, f"--served-model-name={SMOL}") as server:
        yield server


@pytest.fixture(scope="module")
def python_folder(tmp_path_factory, tiny_folder):
    """A folder that is named like a hub id is taken in its place."""
    with chdir(folder := tmp_path_factory.mktemp("python")):
        write_tokenizer(write_model(Path(SMOL), **WIDE, max_position_embeddings=512))
        write_tokenizer(write_model(Path(GRANITE), **VARIANTS["granite moe"]))
        write_vision_model(Path("HuggingFaceTB/SmolVLM-256M-Instruct"))
        write_tokenizer(write_pooling_model(Path("Qwen/Qwen3-Embedding-0.6B"), "qwen3 embedding"))
        write_tokenizer(write_pooling_model(Path(SKYWORK), "qwen3 reward"))
        shutil.copytree(SMOL, SMOL.replace("135M", "1.7B"))
        Image.fromarray(picture(40, 30)).save("cat.jpg")
        for name in "french", "legal":
            write_lora(Path("adapters", name), BASE)
    return folder


def answer_to(llm, prompt, **settings):
    return llm.generate(prompt, SamplingParams(**settings))[0].outputs[0]


def check_readme(page):
    deltas = page.results
    assert page.printed == "".join(delta.outputs[0].text for delta in deltas) != ""
    assert sum(len(delta.outputs[0].token_ids) for delta in deltas) == 50


def check_agents(page):
    first, second, message = page.first.usage, page.second.usage, page.message.usage
    assert message.input_tokens == first.input_tokens < second.input_tokens
    assert message.output_tokens > 0 and page.verdict in (True, False)


def check_async_rollouts(page):
    assert len(page.versions) == 200 and page.versions == sorted(page.versions)
    assert (page.versions[0], page.llm.weight_version, page.llm.is_paused()) == (0, 2, False)


def check_batch_invariance(page):
    assert page.logprobs[-8:].tolist() == page.sampled and max(page.sampled) < 0


def check_vllm(page):
    assert len(page.printed.split()) == 2 and set(page.printed.split()) <= {"yes", "no"}


def check_chat(page):
    [output] = page.result.outputs
    assert page.printed == f"{output.tool_calls}\n"
    assert re.search(r'{"name": "weather"', output.text)


def check_decoding(page):
    [result] = page.results
    assert re.match(r'\s*{\s*"city"\s*:\s*"', result.outputs[0].text)


def check_embeddings(page):
    similarity, reward = map(float, page.printed.split())
    assert -1 < similarity < 1 and len(page.query.outputs.embedding) == 32
    assert page.result.outputs.probs == [pytest.approx(1 / (1 + np.exp(-reward)))]


def check_lora_training(page):
    *_, live, saved = page.results
    assert_same([live], [saved])
    assert page.llm.generate(page.prompt, page.params)[0].outputs[0].cumulative_logprob != (
        live.outputs[0].cumulative_logprob
    )


def check_speculative_decoding(page):
    [output], stats = page.results[0].outputs, page.llm.stats()
    assert float(page.printed) == stats.tokens_per_step >= 1 and stats.num_drafted_tokens > 0
    assert len(output.token_ids) - output.num_steps == stats.num_accepted_tokens


def check_openai(page):
    [choice], usage = page.answer.choices, page.answer.usage
    assert (page.answer.model, choice.message.role) == (SMOL, "assistant")
    assert choice.message.content and usage.prompt_tokens > len("Why is the sky blue?") / 2
    assert (choice.finish_reason == "length") == (usage.total_tokens == 256)


def check_own_model(page):
    [output] = page.results[0].outputs
    assert len(output.token_ids) == 8 and output.token_ids[0] == page.logits[0, -1].argmax()


def check_parallelism(page):
    assert [runner_of(page.llm, at).spec.mesh.size for at in (0, 1)] == [2, 2]
    assert_same(page.llm.generate("Hi", greedy(8)), LLM(page.MODEL).generate("Hi", greedy(8)))


def check_prompts(page):
    with_table, with_image, french, plain, legal = page.results
    assert with_table.prompt_token_ids == page.prompt["prompt_token_ids"]
    assert len(with_image.prompt_token_ids) > 2 * len(legal.prompt_token_ids)
    assert french.prompt == plain.prompt == "Hello"
    for [output] in (result.outputs for result in (with_table, french, plain, legal)):
        assert (len(output.token_ids) == 20) or output.finish_reason == "stop"


def check_python(page):
    llm = LLM(SMOL)
    first = answer_to(llm, "Once upon", temperature=0, max_tokens=50).text
    streamed = answer_to(llm, "Once upon", seed=1, max_tokens=50).text
    assert page.printed == f"{first}\n{streamed}" and first != streamed
    assert page.hidden.shape == (1, 4, 576)
    assert all(0 < np.abs(leaf).max() < np.inf for leaf in jax.tree.leaves(page.gradient))


def check_saving(page):
    assert load_model("trained").config.stored_dtype == "bfloat16"
    assert page.results[0].outputs[0].text


def check_trainable_model(page):
    texts = page.ids[0, :4], page.ids[0, 4:7]
    alone = jax.jit(lambda model: sum(model.logprobs(text).sum() for text in texts))(page.model)
    assert page.value == pytest.approx(-float(alone), abs=1e-3) and 0 < float(page.printed) < 4


def check_training(page):
    *sampled, replayed = page.results
    [output] = replayed.outputs
    assert len(output.routed_experts) == len(page.ids) - 1
    assert page.logprob == pytest.approx(output.cumulative_logprob, abs=1e-3)
    assert np.abs(page.gradient.layers[0].moe.router.weight[...]).max() > 0
    assert len(sampled) == page.steps
    for outputs in (result.outputs for result in sampled):
        assert [len(o.logprobs) for o in outputs] == [len(o.token_ids) for o in outputs]
        assert len({tuple(output.token_ids) for output in outputs}) == 8


# The changelog's one example needs a saved state, and `test_released_states.py` runs it.
@pytest.mark.parametrize("page", [page for page in pages_with("python") if page != "CHANGELOG.md"])
@pytest.mark.slow
def test_python(page, python_folder, tiny_folder, request, monkeypatch, capsys):
    """Runs a page's examples, and then the `check_` function that is named after the page."""
    started, results = [], []

    def start(llm, model, original=LLM.__init__, **options):
        original(llm, model, **SMALL | options)
        started.append(llm)

    def recording(method):
        def call(*arguments, **options):
            found = method(*arguments, **options)
            if isinstance(found, list):
                results.extend(found)
                return found
            return (results.append(delta) or delta for delta in found)

        return call

    server = request.getfixturevalue("server") if page in ("agents.md", "openai.md") else None
    monkeypatch.chdir(python_folder)
    monkeypatch.setattr(LLM, "__init__", start)
    # An example with no seed could end early by chance.
    seeds = SimpleNamespace(randbits=random.Random(0).getrandbits)
    monkeypatch.setattr("jaxllm.inputs.requests.secrets", seeds)
    # What a page takes for granted.
    given = {"LLM": LLM, "SamplingParams": SamplingParams, "load_model": load_model, "jax": jax}
    given |= {"MODEL": tiny_folder, "messages": [{"role": "user", "content": "Hi"}]}
    given |= {"steps": 2, "prompts": ["Hi"], "train_step": lambda model, results: model}
    given |= {"llm": LLM(SMOL)} if page in ("decoding.md", "prompts.md") else {}
    with monkeypatch.context() as patch:
        for name in "generate", "chat", "stream":
            patch.setattr(LLM, name, recording(getattr(LLM, name)))
        for code in blocks(page, "python"):
            if server:
                code = code.replace("localhost:8000", server.address).replace('"any"', repr(KEY))
            if page == "batch-invariance.md":  # its matmuls are slow on the wide stand-in
                code = code.replace(SMOL, str(tiny_folder))
            exec(code.replace("make_mesh((2, 4)", "make_mesh((2, 2)"), given)
    check = globals()[f"check_{Path(page).stem.lower().replace('-', '_')}"]
    check(SimpleNamespace(**given | {"results": results, "printed": capsys.readouterr().out}))
    for llm in started:
        llm.close()


def check_generate(words, small):
    """Runs `jaxllm generate` with a seed, and compares what it prints with what Python gives."""
    if "--engine_dir" in words:
        printed = run("generate", *words, *small).out
        assert re.findall(r'^Input .*: "<s>(.*)"$', printed, re.M) == ["Once upon", "Twice"]
        with LLM(words[1], **SMALL) as llm:
            first = answer_to(llm, "Once upon", temperature=0, max_tokens=3).text
        assert f'Output [Text 0 Beam 0]: "{first[:1]}' in printed
        assert re.search(r"^batch_size: 2, avg latency of \d+ iterations: : [\d.]+", printed, re.M)
        return
    flags = dict(pairwise(words))
    options = {name: flags.get(f"--{name.replace('_', '-')}") for name in QUANTIZING}
    params = SamplingParams(seed=0, max_tokens=int(flags.get("--max-tokens", 32)))
    prompts = (
        Path(flags["--input-file"]).read_text().split() if "--input-file" in flags else [words[1]]
    )
    with LLM(words[0], **SMALL | options) as llm:
        results = llm.chat([[{"role": "user", "content": text}] for text in prompts], params)
    texts = [result.outputs[0].text for result in results]
    printed = run("generate", *words, "--seed=0", f"--max-tokens={params.max_tokens}", *small).out
    assert all(texts) and printed == "\n\n".join(texts) + "\n"
    if "--output-file" in flags:
        records = map(json.loads, Path(flags["--output-file"]).read_text().split("\n")[:-1])
        assert {r["id"]: r["outputs"][0]["text"] for r in records} == dict(enumerate(texts))


def check_medusa_command(words, printed):
    folder = Path(words[words.index("--medusa") + 1] if words[0] == "tree" else words[2])
    assert re.search(r"^ +0( +[\d.]+%){5}$", printed, re.M)  # the first head's accuracy
    written = Path(re.search(r"^Wrote (.*)", printed, re.M)[1])
    assert written.parent.samefile(folder)
    if words[0] == "tree":
        assert [0] in json.loads(written.read_text())["choices"]
    else:
        assert load_file(written)["0.0.linear.weight"].shape == (64, 64)


def check_answer(path, body, answer, llm):
    if path == CHAT:
        [choice], [result] = answer["choices"], llm.chat(body["messages"], greedy(1))
        assert choice["message"]["role"] == "assistant" and choice["message"]["content"]
        assert answer["usage"]["prompt_tokens"] == len(result.prompt_token_ids)
    else:
        text = answer_to(llm, body["text_input"], temperature=0, max_tokens=body["max_tokens"]).text
        assert answer["text_output"] == body["text_input"] + text


@pytest.mark.parametrize("page", pages_with("sh"))
@pytest.mark.slow
def test_shell(page, tiny_folder, llm, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxllm.bench.bandwidth.peak_gigabytes_per_second", lambda device: 50.0)
    for name in SMOL, SMOL.replace("135M", "1.7B"), "MODEL", "vicuna-7b-v1.3":
        shutil.copytree(tiny_folder, name)
    for name in ["medusa-vicuna-7b-v1.3"] + ["heads"] * (page == "convert.md"):
        write_heads(Path(name), make_heads(num_heads=5))
    for name in "prompts.txt", "other-prompts.txt":
        Path(name).write_text("\n".join("abcdefgh"))
    small = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]

    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line.replace("$MODEL", SMOL).replace("scripts/jaxllm", "jaxllm"), True)
        if any(re.search(pattern, line) for pattern in NOT_QUICK.values()):
            if "jaxllm" in words:
                command, *rest = words[words.index("jaxllm") + 1 :]
                assert re.search(rf"Usage:.* jaxllm {command} ", run(command, *rest, "--help").out)
            continue
        match words:
            case ["jaxllm", "convert", *rest]:
                folder = re.search("^Wrote (.*): ", run("convert", *rest).err, re.M)[1]
                assert Path(folder) in map(Path, rest)
                logits = [load_model(each)(np.arange(9)) for each in (folder, tiny_folder)]
                assert distance(*logits) < 0.05  # INT8 or float16
            case ["jaxllm", "generate", *rest]:
                check_generate(rest, small)
            case ["jaxllm", "medusa", *rest]:
                flags = "--num-prompts=8", "--max-tokens=40", *small
                check_medusa_command(rest, run("medusa", *rest, *flags).out)
            case ["jaxllm", "drafter", *rest]:
                flags = "--num-prompts=8", "--max-tokens=40", "--epochs=1", *small
                assert f"Wrote {rest[2]}" in run("drafter", *rest, *flags).out
            case ["jaxllm", "bench", *rest]:
                printed = run("bench", *rest, "--input-len=8", "--output-len=8", *small).out
                assert "ms/token" in printed and re.search(r"^ *1 +8 +8 +[\d.]+ ", printed, re.M)
            case ["curl", url, "-d", body]:
                path, body = url.removeprefix("localhost:8000"), json.loads(body)
                check_answer(path, body, server.post(path, **body), llm)
            case _:
                assert words == [f"MODEL={SMOL}"]


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_lead_somewhere(page):
    text = PAGES[page].read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[page].parent / (file or page)
        headings = re.findall("^#+ (.*)", target.read_text().lower(), re.M)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings)]
    folders = "jaxllm|serve|convert|pallas_kernels|tests|benchmarks|examples"
    for path in re.findall(rf"`((?:{folders})/[\w./]*)`", text):
        assert (ROOT / path).exists(), path
    for module in re.findall(r"python -m ((?:benchmarks|tests)[\w.]+)", text):
        assert (ROOT / f"{module.replace('.', '/')}.py").is_file(), module


def test_every_flag_that_is_named_exists(monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 250)
    helps = [run(*command.split(), "--help").out for command in ("", *_COMMANDS)]
    scripts = [script.read_text() for script in ROOT.glob("benchmarks/*.py")]
    known = {*re.findall(r"--([\w-]+)", "".join(helps + scripts)), *CONVERT, *GENERATE}
    named = {
        flag for page in PAGES.values() for flag in re.findall(r"`--([\w-]+)", page.read_text())
    }
    assert sorted(named - known) == []
