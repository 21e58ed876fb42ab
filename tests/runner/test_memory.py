import os
import subprocess
import sys
from unittest.mock import Mock

import jax
import numpy as np
import pytest

from jaxllm import LLM, ConfigError, Medusa
from jaxllm.config import EngineOptions
from jaxllm.runner import allocation, devices, memory
from jaxllm.runner.forward import GAP_BYTES
from jaxllm.runner.programs import Programs
from jaxllm.runner.state import StepSpec
from tests.support.engines import SMALL, assert_same, greedy, runner_of, weights_of
from tests.support.heads import write_heads
from tests.support.tiny_models import write_config


def fragment(monkeypatch, most_pages):
    """No piece of free memory holds more pages of `SMALL`. Lists the sizes that were tried."""
    allocate, tried = allocation.zeros, []

    def zeros(shapes):
        if getattr(shapes, "ndim", 0) == 5:
            tried.append(shapes.shape[1] // 4 - 1)
            if tried[-1] > most_pages:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return allocate(shapes)

    monkeypatch.setattr(allocation, "zeros", zeros)
    return tried


def test_the_pool_shrinks_until_it_fits(monkeypatch, tiny_folder, llm):
    tried = fragment(monkeypatch, 40)
    with LLM(tiny_folder, **SMALL | {"kv_cache_tokens": None}) as other:
        pages = other.stats().kv_pages_total
        assert (tried[::2], pages) == ([260, 227, 173, 101, 50, 25], 25)
        assert_same(other.generate([1], greedy(None)), llm.generate([1], greedy(4 * pages - 1)))


GIB = 2**30


def card(monkeypatch, limit, used):
    """One of 79 GiB. JAX has claimed `limit` GiB of it, and arrays hold `used` of those."""
    monkeypatch.setattr(memory, "card_memory", lambda _: ((78 - limit) * GIB, 79 * GIB))
    stats = {"bytes_limit": limit * GIB, "pool_bytes": limit * GIB, "bytes_in_use": used * GIB}
    return Mock(platform="gpu", memory_stats=lambda: stats)


@pytest.mark.parametrize(("gib", "count"), [(60, 1), (75, 0)])
def test_a_limit_on_jax_is_logged_once(monkeypatch, caplog, gib, count):
    device = card(monkeypatch, gib, 0)
    with caplog.at_level("INFO", "jaxllm"):
        memory.note_jax_limit(device, EngineOptions())
        assert memory.bytes_beside((), device, EngineOptions()) <= gib * GIB
    assert caplog.text.count(f"limited to {gib}.00 GiB of the card's 79.00 GiB") == count


@pytest.mark.parametrize(
    ("limit", "trainer", "expected"), [(71, 45, 26), (59, 45, 14), (71, 10, 39.5), (71, 0, 39.5)]
)
def test_a_trainers_arrays_are_no_part_of_the_engines_share(monkeypatch, limit, trainer, expected):
    options = EngineOptions(gpu_memory_utilization=0.5)
    assert memory.bytes_beside((), card(monkeypatch, limit, trainer), options) == expected * GIB
    loaded = card(monkeypatch, limit, trainer + 5)
    assert memory._available_bytes(loaded, options, 5 * GIB) == (expected - 5) * GIB


def test_a_refusal_beside_a_trainer_names_what_holds_the_memory(monkeypatch):
    layout = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    weights = jax.ShapeDtypeStruct((15, GIB), np.int8, sharding=layout)
    with pytest.raises(ConfigError, match=r"XLA_CLIENT_MEM_FRACTION.*other arrays hold 45\.00 GiB"):
        memory.check_weights_fit(
            weights, card(monkeypatch, 59, 45), EngineOptions(gpu_memory_utilization=0.5)
        )


GROWING = {"ALLOCATOR": "cuda_async", "PREALLOCATE": "false", "MEM_FRACTION": "0.95"}


@pytest.mark.parametrize(
    ("share", "given", "expected"),
    [
        (0.5, {}, GROWING),
        (0.9, {}, {"MEM_FRACTION": "0.9"}),
        (0.5, {"MEM_FRACTION": "0.6"}, {"MEM_FRACTION": "0.6"}),
        (0.5, {"ALLOCATOR": "bfc"}, {"ALLOCATOR": "bfc", "MEM_FRACTION": "0.5"}),
    ],
)
def test_an_engine_that_starts_jax_leaves_room_for_a_trainer(share, given, expected, monkeypatch):
    def settings():
        return {k.split("CLIENT_")[1]: v for k, v in os.environ.items() if "_CLIENT_" in k}

    monkeypatch.setattr(os, "environ", {f"XLA_PYTHON_CLIENT_{k}": v for k, v in given.items()})
    monkeypatch.setattr(devices, "has_memory_pools", lambda: True, raising=False)
    monkeypatch.setattr(jax, "local_devices", lambda: [settings()])
    assert devices.start_jax(EngineOptions(gpu_memory_utilization=share)) == expected
    assert settings() == given


def test_cudas_allocator_joins_what_it_has_claimed_with_what_is_free(monkeypatch):
    monkeypatch.setattr(memory, "card_memory", lambda _: (38 * GIB, 79 * GIB))
    monkeypatch.setattr(memory, "memory_pool_bytes", lambda _: 40 * GIB)
    stats = {"bytes_limit": 75 * GIB, "bytes_in_use": 15 * GIB}
    device = Mock(platform="gpu", memory_stats=lambda: stats)
    assert memory.bytes_beside((), device, EngineOptions()) == 60 * GIB


BESIDE_A_TRAINER = """
import sys, jax, jax.numpy as jnp, jaxllm
from jaxllm.runner.cuda_driver import card_memory
from tests.support.engines import greedy, runner_of
folder, order = sys.argv[1:]

def hold(share):
    count = int(share * card_memory(jax.devices()[0])[1]) >> 28
    return jax.block_until_ready([jnp.ones(2**28, jnp.int8) for _ in range(count)])

def trainer(share):
    return jaxllm.load_model(folder, dtype="float32", load_format="dummy"), hold(share)

if order == "JAX first":
    jax.devices()
if order != "engine first":
    model, state = trainer(45 / 79)
llm = jaxllm.LLM(folder, load_format="dummy", gpu_memory_utilization=0.5, max_loras=0)
free, total = card_memory(jax.devices()[0])
pool = runner_of(llm).state.pool.nbytes / total
print(order, "pool", pool, "of", total / 2**30, "GiB; free", free / total)
assert {"JAX first": 0.15, "trainer first": 0.3, "engine first": 0.45}[order] < pool < 0.5
if order == "engine first":
    assert free > 0.48 * total  # another process may have the other half
    model, state = trainer(0.4)
for _ in range(2):
    assert len(llm.generate([1, 2], greedy(4))[0].outputs[0].token_ids) == 4
    llm.sleep()
    hold(0.9 * pool)
    llm.update_weights(model)
    llm.wake_up()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["JAX first", "trainer first", "engine first"])
def test_the_manuals_way_beside_a_trainer(order, tmp_path, pytestconfig, request):
    """It needs the whole card, so no other test may start JAX in this process."""
    if any(item.originalname != request.node.originalname for item in request.session.items):
        pytest.skip("run it in a process of its own")
    write_config(tmp_path, head_dim=128, num_key_value_heads=8, max_position_embeddings=2**15)
    environment = {name: value for name, value in os.environ.items() if "_CLIENT_" not in name}
    command = [sys.executable, "-c", BESIDE_A_TRAINER, tmp_path, order]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath, env=environment)


WEIGHTS_IN_THE_POOLS_GAP = """
import sys, jax, jaxllm
from tests.support.engines import greedy, runner_of

def answer():
    return llm.generate([1, 2], greedy(4))[0].outputs[0].token_ids

def address():
    return max(runner_of(llm).programs.leaves, key=lambda x: x.size).unsafe_buffer_pointer()

llm = jaxllm.LLM(sys.argv[1], load_format="dummy", max_loras=0, max_num_seqs=64)
llm.sleep(level=2)
model = jaxllm.load_model(sys.argv[1], load_format="dummy", dtype="bfloat16")
llm.update_weights(model)
for array in jax.tree.leaves(model):
    array.delete()
before = address()
llm.wake_up()
assert address() != before and len(answer()) == 4
"""


@pytest.mark.gpu
def test_it_wakes_after_an_update_from_arrays_that_took_the_weights_place(tmp_path, pytestconfig):
    heads = {"head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 2**17}
    write_config(tmp_path, hidden_size=4096, intermediate_size=2**16, **heads)
    environment = {name: value for name, value in os.environ.items() if "_CLIENT_" not in name}
    environment["XLA_CLIENT_MEM_FRACTION"] = "0.2"
    command = [sys.executable, "-c", WEIGHTS_IN_THE_POOLS_GAP, tmp_path]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath, env=environment)


def test_the_step_is_budgeted_with_adapters(llm, monkeypatch):
    def program(_, key):
        size = GIB * getattr(key, "has_adapters", False)
        return Mock(memory_analysis=lambda: Mock(temp_size_in_bytes=size))

    monkeypatch.setattr(StepSpec, "on_gpu", True)
    monkeypatch.setattr(Programs, "compile", lambda *_: None)
    monkeypatch.setattr(Programs, "__getitem__", program)
    assert GIB < memory.working_bytes(runner_of(llm).spec, weights_of(llm)) < 1.1 * GIB


def test_an_exact_pool_that_does_not_fit_is_refused(monkeypatch, tiny_folder):
    fragment(monkeypatch, 40)
    with pytest.raises(ConfigError, match="1024 tokens; lower kv_cache_tokens"):
        LLM(tiny_folder, **SMALL)


def test_no_smaller_pool_is_tried_if_none_can_fit(monkeypatch, tiny_folder):
    tried = fragment(monkeypatch, 0)
    with pytest.raises(ConfigError, match="lower max_num_batched_tokens"):
        LLM(tiny_folder, **SMALL | {"kv_cache_tokens": None})
    assert tried == [260, 1]


@pytest.mark.parametrize(
    ("places", "fences"),
    [
        ([5, 6, 7, 8], [5, 7]),
        ([9, 1, 2.5, 3.5, 20, 21, 22], [20, 22]),  # holes of odd sizes come first
        ([1, 30, 29, 28], [30, 28]),
        (range(0, 900, 3), [39, 45]),  # an allocator that never puts two side by side
    ],
)
def test_the_gap_is_fenced_at_both_ends(places, fences, monkeypatch):
    blocks = {}

    def put(*_):
        block = blocks[places[len(blocks)]] = Mock()
        block.unsafe_buffer_pointer.return_value = int(places[len(blocks) - 1] * GAP_BYTES)
        return Mock(block_until_ready=lambda: block)

    monkeypatch.setattr(jax, "device_put", put)
    assert list(allocation.leave_gap(None, 16 * GAP_BYTES)) == [blocks[place] for place in fences]
    assert [place for place, block in blocks.items() if not block.delete.called] == fences


@pytest.mark.gpu
def test_the_gap_has_its_size_among_holes():
    arrays = [jax.device_put(np.zeros(3 * GAP_BYTES // 2, np.int8)) for _ in range(20)]
    del jax.block_until_ready(arrays)[::2]
    fences = allocation.leave_gap(jax.devices()[0], 2**29)
    before, after = (fence.unsafe_buffer_pointer() for fence in fences)
    assert abs(after - before) == 2 * GAP_BYTES


@pytest.mark.real_compiler
def test_a_full_drafted_batch_runs_beside_a_scored_prompt_with_a_large_vocabulary(tmp_path):
    write_config(tmp_path, vocab_size=151936, hidden_size=16)
    heads = Medusa(write_heads(tmp_path / "heads", {}, medusa_num_heads=2), [[0, 0]])
    with LLM(tmp_path, load_format="dummy", drafter=heads, **SMALL) as llm:
        params = greedy(8, logprobs=5, prompt_logprobs=5, top_p=0.9, repetition_penalty=1.1)
        *short, longest = llm.generate([[1], [2], [3], [151935] * 255], params)
        assert llm.stats().num_drafted_tokens > 0
    assert [len(result.outputs[0].logprobs) for result in (*short, longest)] == [8, 8, 8, 1]
    assert [len(entry) >= 5 for entry in longest.prompt_logprobs[1:]] == [True] * 254
