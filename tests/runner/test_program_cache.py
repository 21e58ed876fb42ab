import os
import subprocess
import sys
from functools import partial

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxllm import LLM, NGram
from jaxllm.runner.program_cache import DiskProgramCache
from tests.support.engines import SMALL, assert_same, compilations, greedy, runner_of
from tests.support.tiny_models import write_config, write_model


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Programs are cached here, on a CPU too."""
    on_disk = partial(DiskProgramCache, tmp_path / "cache")
    monkeypatch.setattr("jaxllm.runner.programs.open_program_cache", on_disk)
    return tmp_path / "cache"


@pytest.fixture
def without_jax_cache_on_cpu():
    """On a CPU, a program that came from JAX's own cache cannot be stored again."""
    was_on = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", jax.default_backend() == "gpu")
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", was_on)
    compilation_cache.reset_cache()


def generate(model, **options):
    """The result, and whether the engine had to trace anything for it."""
    with LLM(model, **SMALL | options) as llm, compilations() as events:
        return llm.generate([1, 2, 3], greedy(6)), bool(events)


def test_a_second_engine_in_the_process_traces_nothing(tiny_folder):
    expected, _ = generate(tiny_folder)
    results, traced = generate(tiny_folder)
    assert_same(results, expected)
    assert not traced


@pytest.mark.usefixtures("without_jax_cache_on_cpu")
@pytest.mark.parametrize("drafter", [None, pytest.param(NGram(), marks=pytest.mark.gpu)])
def test_a_second_start_traces_nothing_and_survives_damage(drafter, folder, tiny_folder, caplog):
    caplog.set_level("INFO", "jaxllm")
    expected, traced = generate(tiny_folder, drafter=drafter)
    assert traced
    for is_damaged in False, True, False:
        for file in folder.iterdir() if is_damaged else ():
            file.write_bytes(file.read_bytes()[:-1])
        results, traced = generate(tiny_folder, drafter=drafter)
        assert_same(results, expected)
        assert traced == is_damaged
    assert "checksum" in caplog.text


@pytest.mark.gpu
def test_a_new_process_loads_a_stored_mosaic_kernel(tmp_path):
    write_config(tmp_path, head_dim=64, max_position_embeddings=512)
    options = "load_format='dummy', max_num_batched_tokens=384, max_num_seqs=1"
    script = f"import jaxllm; jaxllm.LLM({str(tmp_path)!r}, {options})"  # prepares its largest step
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    environment.pop("MOSAIC_GPU_RUNTIME_LIB_PATH", None)  # importing Mosaic has set it here
    for _ in range(2):
        log = subprocess.check_output(
            [sys.executable, "-c", script], env=environment, stderr=subprocess.STDOUT, text=True
        )
    assert "Compiling again" not in log and "JIT session error" not in log


def test_whatever_shapes_a_program_changes_its_name(folder, tmp_path, monkeypatch):
    def name(options=None, **config):
        with LLM(write_model(tmp_path / "model", **config), **SMALL | (options or {})) as llm:
            return runner_of(llm).programs._cache.name("a key")

    names = [name(), name(rope_theta=5.0), name(rms_norm_eps=0.1), name(mlp_bias=True)]
    changes = {"drafter": NGram(), "dtype": "float16", "block_size": 8, "tensor_parallel_size": 2}
    names += [name({option: value}) for option, value in changes.items()]
    assert name() == names[0]
    with jax.default_matmul_precision("bfloat16"):
        names.append(name())
    monkeypatch.setattr("jaxllm.runner.program_cache.code_digest", lambda: "another release")
    names.append(name())
    assert len(set(names)) == len(names)


def test_a_folder_that_cannot_be_written(folder, tiny_folder, llm):
    folder.touch()
    assert_same(generate(tiny_folder)[0], llm.generate([1, 2, 3], greedy(6)))
