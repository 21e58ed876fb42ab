"""`save_model` writes back what was loaded, whole or not at all."""

import copy
import errno
import json
import os
import pickle
import runpy
import shutil
import signal
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from safetensors.numpy import load_file, save_file

from jaxllm import (
    LLM,
    CheckpointError,
    ConfigError,
    ModelConfig,
    init_model,
    load_model,
    save_model,
)
from jaxllm.models import registry
from jaxllm.weights import live
from tests.models.test_multimodal import as_in_files, as_in_memory, write_wrapped
from tests.support.cluster import ROOT, free_port, running
from tests.support.engines import REFERENCES, SMALL, assert_same, compilations, greedy
from tests.support.qwen_vision import write_qwen_vision_model
from tests.support.tiny_models import (
    BASE,
    ONE_A_FAMILY,
    VARIANTS,
    make_tensors,
    with_fused_experts,
    write_model,
)
from tests.support.tokenizers import write_tokenizer
from tests.support.vision import write_vision_model


def tensors_of(folder):
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def snapshot(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def assert_holds(folder, expected):
    found = tensors_of(folder)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(found[name], tensor, name, strict=True)


def assert_round_trip(folder, **options):
    model = load_model(folder, **options)
    save_model(model, out := folder.with_name("out"))
    assert_holds(out, tensors_of(folder))
    assert replace(load_model(out).config, stored_dtype=model.config.stored_dtype) == model.config
    assert config_of(out)["dtype"] == "float32"


def doubled(model):
    return jax.tree.map(lambda leaf: 2 * np.asarray(leaf), model)


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load_model(tiny_folder)


@pytest.mark.parametrize(
    "name", [n if n in ONE_A_FAMILY else pytest.param(n, marks=pytest.mark.slow) for n in VARIANTS]
)
def test_every_family_is_saved_as_it_was_loaded(name, tmp_path):
    assert_round_trip(write_model(tmp_path / "in", **VARIANTS[name]))


@pytest.mark.parametrize(
    ("name", "size"), [("vicuna", 2), ("qwen3 bias", 4), ("phi4 mini", 4), ("qwen3 next", 4)]
)
def test_padding_and_shards_leave_no_trace(name, size, tmp_path):
    assert_round_trip(write_model(tmp_path / "in", **VARIANTS[name]), tensor_parallel_size=size)


def test_fused_experts_stay_fused(tmp_path):
    folder = write_model(tmp_path / "in", **VARIANTS["qwen3 moe"])
    save_file(with_fused_experts(tensors_of(folder)), folder / "model.safetensors")
    assert_round_trip(folder, tensor_parallel_size=2)


MULTIMODAL = {
    "gemma3": lambda folder: write_wrapped(folder, "gemma3", as_in_memory),
    "mistral3": lambda folder: write_wrapped(folder, "ministral3", as_in_files),
    "smolvlm": write_vision_model,
    "transposed experts": lambda folder: write_qwen_vision_model(folder, "qwen3-vl moe"),
    "draft layers": lambda folder: write_qwen_vision_model(folder, "qwen3.5"),
}


@pytest.mark.parametrize("name", MULTIMODAL)
def test_a_decoder_is_saved_with_its_towers(name, tmp_path):
    assert_round_trip(MULTIMODAL[name](tmp_path / "in"))


def test_a_touched_checkpoint_does_not_cost_the_trained_weights(tmp_path, caplog):
    expected = tensors_of(folder := write_vision_model(tmp_path / "in"))
    model = load_model(folder)
    os.utime(folder / "model.safetensors", (1, 1))
    save_model(model, tmp_path / "out")
    assert_holds(tmp_path / "out", expected)
    assert "has changed" in caplog.text


def test_a_tower_outlives_its_folder_unless_the_model_was_pickled(tmp_path):
    expected = tensors_of(folder := write_vision_model(tmp_path / "in"))
    model = load_model(folder)
    unpickled = pickle.loads(pickle.dumps(model))
    save_model(unpickled, tmp_path / "a")
    shutil.rmtree(folder)
    save_model(copy.deepcopy(model), tmp_path / "b")
    for name in "ab":
        assert_holds(tmp_path / name, expected)
    with pytest.raises(CheckpointError, match=str(folder)):
        save_model(unpickled, tmp_path / "c")


def test_a_sharded_trained_model_serves_with_its_tokenizer(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxllm.weights.saved_folder.SHARD_BYTES", 100_000)
    folder = shutil.copytree(tiny_folder, tmp_path / "in")
    (folder / "generation_config.json").write_text('{"eos_token_id": 7}')
    model, before = load_model(folder), snapshot(folder)
    shutil.rmtree(folder)
    layout = NamedSharding(jax.make_mesh((4,), ("data",)), PartitionSpec("data"))
    model = jax.tree.map(
        lambda x: jax.device_put(x, layout if len(x) % 4 == 0 else layout.update(spec=())), model
    )
    model = jax.jit(lambda model: jax.tree.map(lambda x: 1.5 * x, model))(model)
    save_model(model, out := tmp_path / "out")

    assert_holds(out, {name: 1.5 * tensor for name, tensor in tensors_of(tiny_folder).items()})
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) == len(list(out.glob("*.safetensors"))) > 2
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors_of(out).values())
    small = {p: text for p, text in before.items() if p.stem not in ("model", "config")}
    assert len(small) >= 3 and small.items() <= snapshot(out).items()
    chat = [{"role": "user", "content": "Hi"}]
    with LLM(out, **SMALL) as saved, LLM(model, tokenizer=str(out), **SMALL) as expected:
        assert_same(saved.chat(chat, greedy(6)), expected.chat(chat, greedy(6)))


def test_jit_keeps_each_models_own_files_and_compiles_once_for_equal_ones(tiny_folder, tmp_path):
    same, other = (shutil.copytree(tiny_folder, tmp_path / name) for name in ("same", "other"))
    write_tokenizer(other, template="{{ messages }}")
    step = jax.jit(lambda model: jax.tree.map(jnp.negative, model))
    step(load_model(tiny_folder))
    again = load_model(same)
    with compilations() as events:
        step(again)
    assert not events
    save_model(step(load_model(other)), out := tmp_path / "out")
    assert any(b"{{ messages }}" in content for content in snapshot(out).values())


def test_types(tmp_path):
    folder = write_model(tmp_path / "in", **VARIANTS["deepseek v3"], torch_dtype="float32")
    save_model(load_model(folder, dtype="bfloat16"), tmp_path / "a")
    save_model(load_model(folder), tmp_path / "b", dtype="bfloat16")
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
    assert config_of(tmp_path / "a").items() >= {("dtype", "bfloat16"), ("torch_dtype", "bfloat16")}
    found = tensors_of(tmp_path / "a")
    for name, tensor in tensors_of(folder).items():
        is_exact = name.endswith(("mlp.gate.weight", "correction_bias"))
        expected = tensor if is_exact else tensor.astype(jnp.bfloat16)
        np.testing.assert_array_equal(found[name], expected, name, strict=True)


def test_embeddings_that_only_claim_to_be_tied_are_saved_untied(tmp_path):
    folder = write_model(tmp_path / "in", tie_word_embeddings=True)
    save_file(make_tensors(BASE), folder / "model.safetensors")
    assert_round_trip(folder)
    assert config_of(tmp_path / "out")["tie_word_embeddings"] is False


def test_a_converted_folder_is_saved_as_a_plain_one(tmp_path):
    model = load_model(REFERENCES / "converted.v1")
    save_model(model, tmp_path / "out")
    for pair in zip(*map(jax.tree.leaves, (model, load_model(tmp_path / "out"))), strict=True):
        np.testing.assert_array_equal(*pair)


def test_a_users_model_needs_a_config_that_loads_it(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_BY_ARCHITECTURE", dict(registry._BY_ARCHITECTURE))
    family = runpy.run_path(str(ROOT / "examples/gpt2.py"))["GPT2"]
    sizes = {"hidden_size": 32, "num_layers": 1, "num_heads": 4, "max_positions": 24}
    config = ModelConfig.of(family, vocab_size=301, tied_embeddings=True, **sizes)
    model, out = init_model(config), tmp_path / "a"
    settings = {"n_embd": 32, "n_layer": 1, "n_head": 4, "n_positions": 24}
    with pytest.raises(ConfigError, match=r"GPT2 could not load .* config="):
        save_model(model, out)
    with pytest.raises(ConfigError, match="norm_eps=1e-05, and the model has 1e-06"):
        save_model(model, out, config=settings)
    save_model(model, out, config=settings | {"layer_norm_epsilon": 1e-6}, tokenizer=tiny_folder)
    assert tensors_of(out)["h.0.attn.c_attn.weight"].shape == (32, 96)
    assert (out / "tokenizer.json").read_bytes() == (tiny_folder / "tokenizer.json").read_bytes()
    np.testing.assert_array_equal(load_model(out)(np.arange(5)), model(np.arange(5)))
    assert_round_trip(out)

    monkeypatch.delattr(family, "read_config")
    with pytest.raises(ConfigError, match="GPT2 has no read_config"):
        save_model(model, tmp_path / "b")


def test_what_cannot_be_saved_is_named(model, tiny_folder, tmp_path):
    out = tmp_path / "out"
    resized, donated = nnx.clone(model), jax.tree.map(jnp.copy, model)
    resized.norm.weight = nnx.Param(jnp.ones(3))
    donated.embedding.get_value().delete()
    huge = jax.tree.map(lambda leaf: 1e6 * np.asarray(leaf), model)
    for given, options, reason in [
        (load_model(tiny_folder, quantization="int8"), {}, "quantised"),
        (load_model(write_vision_model(tmp_path / "in"), load_format="dummy"), {}, "vision tower"),
        (nnx.state(model), {}, "model must be a model from load_model"),
        (resized, {}, r"norm.weight has shape \(3,\)"),
        (donated, {}, "embedding is deleted"),
        (huge, {"dtype": "float16"}, "beyond float16's range"),
        (model, {"dtype": "int8"}, "dtype must be"),
        (model, {"config": {"vocab_size": 5}}, "vocab_size=5"),
        (model, {"config": [1]}, "config must be"),
        (model, {"tokenizer": tmp_path}, "no tokenizer files"),
    ]:
        with pytest.raises((CheckpointError, ConfigError), match=reason):
            save_model(given, out, **options)
    with pytest.raises(CheckpointError, match="outside jit"):
        jax.jit(lambda model: save_model(model, out))(model)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_only_an_earlier_save_is_replaced(model, tiny_folder, tmp_path, monkeypatch):
    original = shutil.copytree(tiny_folder, tmp_path / "original")
    with monkeypatch.context() as patch:
        patch.setattr("jaxllm.weights.saved_folder.SHARD_BYTES", 100_000)
        save_model(model, out := tmp_path / "out")
    (noted := shutil.copytree(out, tmp_path / "noted")).joinpath("notes.txt").touch()
    (linked := shutil.copytree(out, tmp_path / "linked")).joinpath("logs").symlink_to(original)
    before = snapshot(tmp_path)
    for folder, reason in [
        (linked, "also holds logs"),
        (original, "only a model that save_model wrote"),
        (noted, "also holds notes.txt"),
        (original / "config.json", "is a file"),
        (original / "config.json" / "x", "cannot be written"),
        ("/", "mount point"),
    ]:
        with pytest.raises(ConfigError, match=reason):
            save_model(model, folder)
    assert snapshot(tmp_path) == before
    save_model(doubled(load_model(out)), out)
    assert_holds(out, {name: 2 * tensor for name, tensor in tensors_of(original).items()})
    assert not (out / "model.safetensors.index.json").exists()


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(errno.ENOSPC, "No space"), ConfigError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_half_way_leaves_the_old_folder(fault, raised, model, tmp_path, monkeypatch):
    save_model(model, out := tmp_path / "out")
    before, calls = snapshot(tmp_path), iter(range(5))

    def failing(array):
        if next(calls, None) is None:
            raise fault
        return array

    monkeypatch.setattr(live, "to_host", failing)
    with pytest.raises(raised):
        save_model(doubled(model), out)
    assert snapshot(tmp_path) == before


def test_the_host_holds_a_few_parameters_at_a_time(tmp_path):
    folder = write_model(tmp_path / "in", num_hidden_layers=12, intermediate_size=2048)
    model = load_model(folder, tensor_parallel_size=2)  # shards are copied even on a CPU
    sizes = [leaf.nbytes for leaf in jax.tree.leaves(model)]
    save_model(model, tmp_path / "warm")
    model = load_model(folder, tensor_parallel_size=2)
    tracemalloc.start()
    try:
        save_model(model, tmp_path / "out")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(sizes) < peak < 5 * max(sizes) < sum(sizes) / 3


KILLED_HALF_WAY = """
import os, signal, sys, jaxllm, jaxllm.weights.live as live
calls = iter(range(5))
live.to_host = lambda x: os.kill(os.getpid(), signal.SIGKILL) if next(calls, None) is None else x
jaxllm.save_model(jaxllm.load_model(sys.argv[1]), sys.argv[1])
"""


@pytest.mark.slow
def test_a_killed_save_leaves_the_old_folder_and_the_next_clears_up(model, tmp_path):
    save_model(model, out := tmp_path / "out")
    before = snapshot(out)
    assert (
        subprocess.run([sys.executable, "-c", KILLED_HALF_WAY, out]).returncode == -signal.SIGKILL
    )
    assert snapshot(out) == before and len(list(tmp_path.iterdir())) == 2
    save_model(model, out)
    assert list(tmp_path.iterdir()) == [out]


TWO_PROCESSES = """
import sys, jax, jaxllm
port, rank, folder, out = sys.argv[1:]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
model = jaxllm.load_model(folder, tensor_parallel_size=2)
assert not model.embedding.get_value().is_fully_addressable
try:
    jaxllm.save_model(model, folder)
except jaxllm.ConfigError as error:
    print(error)
jaxllm.save_model(model, out)
jaxllm.load_model(out, tensor_parallel_size=2)
"""


@pytest.mark.slow
def test_processes_save_and_fail_together(tiny_folder, tmp_path):
    command, env = (sys.executable, "-c", TWO_PROCESSES, free_port()), {"JAX_NUM_CPU_DEVICES": "1"}
    with (
        running(*command, 0, tiny_folder, tmp_path / "out", env=env) as first,
        running(*command, 1, tiny_folder, tmp_path / "out", env=env) as second,
    ):
        assert first.wait(240) == second.wait(240) == 0
        assert "is not empty" in first.output() and "process 0 has the reason" in second.output()
    assert_holds(tmp_path / "out", tensors_of(tiny_folder))
