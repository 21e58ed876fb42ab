"""The manual's examples run, on tiny stand-ins for the models that they name."""

import json
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import jax
import pytest
from PIL import Image

from jaxllm import LLM, SamplingParams, load_model
from jaxllm.cli.main import _COMMANDS
from jaxllm.cli.tensorrt_llm.table import CONVERT, GENERATE
from tests.support.adapters import write_lora
from tests.support.commands import run
from tests.support.engines import SMALL, SMOL
from tests.support.heads import make_heads, without_projections, write_heads
from tests.support.servers import KEY, ROOT, SMALL_FLAGS, serving
from tests.support.tiny_models import BASE, write_model
from tests.support.tokenizers import write_tokenizer
from tests.support.vision import picture, write_vision_model

PAGES = {page.name: page for page in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")))}
# Of these commands, only the flags of our own are checked.
NOT_QUICK = {
    "the tests and their references": r"scripts/test|pytest|tests\.references",
    "measurements": r"benchmarks|bench \w+ (llama|vicuna|my-model)",
    "several machines": r"--tensor-parallel-size 16",
    "another environment": r"^pip install|^lm_eval",
    "the fixture starts the server": r"jaxllm serve",
}
FEWER = {
    "medusa": ("--num-prompts=8", "--max-tokens=40"),
    "bench": ("--input-len=8", "--output-len=8"),
}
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
        write_vision_model(Path("HuggingFaceTB/SmolVLM-256M-Instruct"))
        write_heads(Path("heads"), without_projections(make_heads(hidden=576)))
        Image.fromarray(picture(40, 30)).save("cat.jpg")
        for name in "french", "legal":
            write_lora(Path("adapters", name), BASE)
    return folder


@pytest.mark.parametrize("page", pages_with("python"))
@pytest.mark.slow
def test_python(page, python_folder, tiny_folder, server, monkeypatch):
    monkeypatch.chdir(python_folder)
    started = []

    def start(llm, model, original=LLM.__init__, **options):
        original(llm, model, **SMALL | options)
        started.append(llm)

    monkeypatch.setattr(LLM, "__init__", start)
    # What a page takes for granted.
    given = {"LLM": LLM, "SamplingParams": SamplingParams, "load_model": load_model, "jax": jax}
    given |= {"MODEL": tiny_folder, "messages": [{"role": "user", "content": "Hi"}]}
    given |= {"steps": 2, "prompts": ["Hi"], "train_step": lambda model, results: model}
    given |= {"llm": LLM(SMOL)} if page in ("decoding.md", "prompts.md") else {}
    for code in blocks(page, "python"):
        code = code.replace("localhost:8000", server.address).replace('"any"', repr(KEY))
        exec(code.replace("make_mesh((2, 4)", "make_mesh((2, 2)"), given)
    assert started or given["answer"].choices
    for llm in started:
        llm.close()


@pytest.mark.parametrize("page", pages_with("sh"))
@pytest.mark.slow
def test_shell(page, tiny_folder, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxllm.bench.bandwidth.peak_gigabytes_per_second", lambda device: 50.0)
    for name in SMOL, "MODEL", "vicuna-7b-v1.3":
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
                assert "Usage" in run(*words[words.index("jaxllm") + 1 :], "--help").out
            continue
        match words:
            case ["jaxllm", "convert", *rest]:
                assert "Wrote" in run("convert", *rest).err
            case ["jaxllm", command, *rest]:
                assert run(command, *rest, *FEWER.get(command, ()), *small).out
            case ["curl", url, "-d", body]:
                assert server.post(url.removeprefix("localhost:8000"), **json.loads(body))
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
    assert not named - known
