"""After an update, an engine equals one that was started on the new weights."""

import asyncio
import gc
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file, save_file

from jaxllm import LLM, AsyncLLM, CheckpointError, EngineError, load_model
from jaxllm.quantization.config import KINDS
from jaxllm.runner.allocation import allocate
from jaxllm.weights import overwrite
from jaxllm.weights.tensors import list_tensors
from tests.support import commands
from tests.support.engines import (
    SMALL,
    assert_same,
    compilations,
    greedy,
    runner_of,
    tokens,
    weights_of,
)
from tests.support.quantized_models import write_quantized_model
from tests.support.tiny_models import changed, write_changed, write_model
from tests.support.updates import OPTIONS, PARAMS, PROMPT
from tests.support.vision import write_vision_model
from tests.support.waiting import eventually

UP, NORM = "model.layers.1.mlp.up_proj.weight", "model.norm.weight"
ON_GPU = pytest.mark.gpu


def sharded(tensors, *axes, **options):
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[::-1])
    layout = partial(NamedSharding, mesh, **options)
    return {name: jax.device_put(t, layout(P(*axes[: t.ndim]))) for name, t in tensors.items()}


def assert_same_weights(llm, other):
    ours, theirs = (jax.tree.leaves(weights_of(each).model) for each in (llm, other))
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(np.float32(a), np.float32(b), rtol=1e-6)


SOURCES = {
    "NumPy": lambda new, folder: new,
    "one device": lambda new, folder: jax.device_put(new, jax.devices()[-1]),
    "by rows": lambda new, folder: sharded(new, ("data", "model")),
    "in blocks": lambda new, folder: sharded(new, "data", "model"),
    "by columns": lambda new, folder: sharded(new, None, "model"),
    "offloaded": lambda new, folder: sharded(new, "data", memory_kind="pinned_host"),
    "Flax": lambda new, folder: load_model(folder, dtype="float32"),
    "Flax on 4": lambda new, folder: load_model(folder, tensor_parallel_size=4),
    "folder": lambda new, folder: folder,
}


@pytest.mark.parametrize(
    ("engine", "source"),
    [(size, source) for size in (1, 4) for source in SOURCES]
    + [pytest.param(1, source, marks=ON_GPU) for source in ("one device", "Flax", "folder")],
    indirect=["engine"],
)
def test_an_update_equals_a_fresh_start(engine, source, new, new_folder, expected, monkeypatch):
    monkeypatch.setattr(overwrite, "_BLOCK_SIZE", 2**11)  # several for most tensors
    monkeypatch.setattr(overwrite, "_MOST_BYTES_AHEAD", 2**14)
    weights = SOURCES[source](new, new_folder)
    assert_same(engine.generate(PROMPT, PARAMS), expected["old"])
    assert engine.generate(PROMPT, PARAMS)[0].num_cached_tokens > 0
    engine.update_weights(weights)
    with compilations() as events:
        engine.update_weights(weights)
        [result] = engine.generate(PROMPT, PARAMS)
    assert_same([result], expected["new"])
    assert (result.num_cached_tokens, events) == (0, [])


@pytest.mark.parametrize(
    ("engine", "source"),
    [(4, "in blocks"), (4, "Flax")]
    + [pytest.param(1, source, marks=ON_GPU) for source in ("one device", "Flax")],
    indirect=["engine"],
)
def test_no_array_goes_through_the_host(engine, source, new, new_folder, monkeypatch):
    weights, kind, sizes = SOURCES[source](new, new_folder), type(jnp.zeros(1)), []

    def watched(read):
        def watcher(array, *rest, **options):
            if isinstance(array, kind):
                sizes.append(array.size)
            return read(array, *rest, **options)

        return watcher

    monkeypatch.setattr(kind, "_value", property(watched(kind._value.fget)))
    for name in "array", "asarray", "ascontiguousarray":  # these read a CPU's arrays directly
        monkeypatch.setattr(np, name, watched(getattr(np, name)))
    engine.update_weights(weights)
    assert set(sizes) == {1}  # whether a block is finite
    np.array(jnp.ones(5))  # planted trips show
    jnp.ones(7).tolist()
    assert set(sizes) == {1, 5, 7}


@pytest.mark.parametrize("source", ["mapping", pytest.param("mapping", id="GPU", marks=ON_GPU)])
def test_the_engine_keeps_its_buffers_and_shares_none(source, engine, new, expected):
    def addresses():
        return [leaf.unsafe_buffer_pointer() for leaf in runner_of(engine).programs.leaves]

    before, arrays = addresses(), jax.tree.map(jnp.array, new)
    engine.update_weights(arrays)
    jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)(arrays)
    assert arrays[UP].is_deleted()
    assert addresses() == before
    assert_same(engine.generate(PROMPT, PARAMS), expected["new"])


def test_some_tensors_may_be_left_out(engine, new, expected):
    names = sorted(new)  # fused parts fall on both sides
    for half in names[::2], names[1::2]:
        assert tokens(engine.generate(PROMPT, PARAMS)) != tokens(expected["new"])
        engine.update_weights({name: new[name].astype(np.float64) for name in half})
    assert_same(engine.generate(PROMPT, PARAMS), expected["new"])


def deleted(array):
    (array := jnp.array(array)).delete()
    return array


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda new: new | {"model.layers.2.mlp.up_proj.weight": new[UP]}, "no place.*layers.2"),
        (lambda new: new | {UP: new[UP].T}, rf"{UP} has shape \(64, 96\)"),
        (lambda new: new | {UP: new[UP].astype(np.int32)}, f"{UP} has the unsupported type int32"),
        (lambda new: new | {NORM: jnp.array(new[NORM]).at[5].set(jnp.nan)}, f"finite.*: {NORM}$"),
        (lambda new: new | {UP: np.full_like(new[UP], np.inf)}, f"not finite.*: {UP}$"),
        (lambda new: new | {UP: deleted(new[UP])}, f"{UP} is deleted"),
        (lambda new: new | {UP: None}, f"{UP} must be a JAX or NumPy array"),
        (lambda new: {"model": new}, "model must be a JAX or NumPy array"),
        (lambda new: {3: new[UP]}, "name must be a string"),
        (lambda new: nnx.State({"layers": new}), "Flax state; give nnx.merge"),
        (lambda new: {}, "no tensors"),
        (lambda new: list(new.items()), "weights must be a mapping"),
        (lambda new: "/no/such/folder", "does not exist"),
    ],
)
def test_a_bad_update_changes_nothing(spoil, named, engine, new, expected):
    engine.generate(PROMPT, PARAMS)
    with pytest.raises(CheckpointError, match=named):
        engine.update_weights(spoil(new))
    [result] = engine.generate(PROMPT, PARAMS)
    assert_same([result], expected["old"])
    assert result.num_cached_tokens > 0


@pytest.mark.parametrize(
    ("name", "rows", "named"),
    [
        ("value_head", 1, "no place for: value_head"),
        ("embedding", 312, r"embedding has shape \(312, 64\)"),
        ("embedding", 328, r"embedding has shape \(328, 64\)"),
    ],
)
def test_a_model_that_was_rebuilt_is_refused(name, rows, named, engine, new_folder, expected):
    setattr(model := load_model(new_folder), name, nnx.Param(jnp.ones((rows, 64))))
    with pytest.raises(CheckpointError, match=named):
        engine.update_weights(model)
    assert_same(engine.generate(PROMPT, PARAMS), expected["old"])


def test_other_models_and_damaged_folders_change_nothing(engine, new_folder, expected, tmp_path):
    other = write_model(tmp_path / "other", attention_bias=True, rope_theta=500.0)
    for weights in other, load_model(other):
        with pytest.raises(CheckpointError, match="another model: its rope"):
            engine.update_weights(weights)
    with pytest.raises(CheckpointError, match="being traced"):
        jax.jit(lambda norm: engine.update_weights({NORM: norm}))(jnp.ones(64))

    commands.run("convert", new_folder, converted := tmp_path / "converted")
    chunk = max((converted / "weights" / NORM).rglob("c/*"))
    whole = chunk.read_bytes()
    chunk.write_bytes(whole[:20] + bytes([whole[20] ^ 1]) + whole[21:])
    with pytest.raises(CheckpointError, match=NORM):
        engine.update_weights(converted)
    assert_same(engine.generate(PROMPT, PARAMS), expected["old"])
    chunk.write_bytes(whole)
    engine.update_weights(converted)
    assert_same(engine.generate(PROMPT, PARAMS), expected["new"])


def test_open_requests_finish_on_the_old_weights_and_later_ones_wait(
    engine, llm, new, expected, monkeypatch
):
    thread, may_step = engine._engine.replicas.threads[0], threading.Event()
    step = thread.loop.step
    monkeypatch.setattr(thread.loop, "step", lambda: may_step.wait(0.01) and step())
    with ThreadPoolExecutor() as threads:
        early = threads.submit(engine.generate, [PROMPT] * 6, greedy(40))  # more than the slots
        eventually(lambda: engine.stats().num_waiting == 6, "the early requests")
        update = threads.submit(engine.update_weights, new)
        eventually(lambda: thread._pause, "the update to wait")
        late, dropped = (threads.submit(engine.generate, PROMPT, PARAMS) for _ in range(2))
        eventually(lambda: engine.stats().num_waiting == 8, "the late requests")
        engine.abort(next(iter(thread._held)))
        eventually(lambda: late.done() or dropped.done(), "the abort")
        late, dropped = sorted([late, dropped], key=lambda future: future.done())
        assert not update.done()
        may_step.set()
    update.result()
    assert dropped.result()[0].outputs[0].finish_reason == "abort"
    assert_same(early.result(), llm.generate(PROMPT, greedy(40)) * 6)
    assert_same(late.result(), expected["new"])


def test_a_file_that_is_replaced_while_an_update_waits(
    engine, new, new_folder, expected, tmp_path, monkeypatch
):
    folder = shutil.copytree(new_folder, tmp_path / "new")
    thread, may_step = engine._engine.replicas.threads[0], threading.Event()
    step = thread.loop.step
    monkeypatch.setattr(thread.loop, "step", lambda: may_step.wait(0.01) and step())
    with ThreadPoolExecutor() as threads:
        threads.submit(engine.generate, PROMPT, PARAMS)
        eventually(lambda: engine.stats().num_waiting, "the open request")
        update = threads.submit(engine.update_weights, folder)
        eventually(lambda: thread._pause, "the update to wait")
        save_file(new, folder / "next", {"note": "a longer header" * 9})
        (folder / "next").rename(folder / "model.safetensors")
        may_step.set()
    with pytest.raises(CheckpointError, match=r"model\.safetensors changed while it was read"):
        update.result()
    assert_same(engine.generate(PROMPT, PARAMS), expected["old"])
    engine.update_weights(folder)
    assert_same(engine.generate(PROMPT, PARAMS), expected["new"])


def test_no_request_gets_a_mix_while_threads_swap(engine, old, new, expected):
    allowed, done = [tokens(results) for results in expected.values()], threading.Event()

    def ask():
        answers = []
        while not done.is_set():
            answers.append(tokens(engine.generate(PROMPT, PARAMS)))
        return answers

    with ThreadPoolExecutor() as threads:
        askers = [threads.submit(ask) for _ in range(3)]
        try:
            for weights in [new, old] * 5:
                engine.update_weights(weights)
        finally:
            done.set()
    assert {allowed.index(answer) for asker in askers for answer in asker.result()} == {0, 1}


def test_a_copy_that_breaks_off_stops_the_engine(tiny_folder, new, monkeypatch):
    with LLM(tiny_folder, **OPTIONS) as llm:
        monkeypatch.setattr(overwrite, "paste", None)
        for call in partial(llm.update_weights, new), partial(llm.generate, PROMPT), llm.sleep:
            with pytest.raises(EngineError, match="stopped while copying new weights"):
                call()


@pytest.mark.parametrize(
    ("kind", "size"), [*((k, 2) for k in KINDS), *(pytest.param(k, 1, marks=ON_GPU) for k in KINDS)]
)
def test_a_quantised_engine_rounds_an_update(kind, size, tiny_folder, new, new_folder, tmp_path):
    options = SMALL | {"quantization": kind, "tensor_parallel_size": size}
    with LLM(tiny_folder, **options) as llm, LLM(new_folder, **options) as fresh:
        for weights in jax.tree.map(jnp.array, new), new_folder:
            llm.update_weights(tiny_folder)
            llm.update_weights(weights)
            assert_same_weights(llm, fresh)
        with pytest.raises(CheckpointError, match=f"not finite.*{UP}"):
            llm.update_weights({UP: jnp.array(new[UP]).at[3, 3].set(jnp.nan)})
        assert_same_weights(llm, fresh)


@pytest.mark.parametrize("nan", [b"\x7f", b"\xff"])
@pytest.mark.parametrize("name", ["fp8-block", "compressed-fp8-dynamic"])
def test_a_stored_fp8_nan_changes_nothing(name, nan, tmp_path):
    folder, _ = write_quantized_model(tmp_path, name)
    with LLM(folder, **SMALL) as llm, LLM(folder, **SMALL) as untouched:
        stored = list_tensors({folder / "model.safetensors": None})[UP]
        with stored.path.open("r+b") as file:
            file.seek(stored.offset)
            file.write(nan)
        with pytest.raises(CheckpointError, match=f"{UP} has values that are not finite"):
            llm.update_weights(folder)
        assert_same_weights(llm, untouched)


def test_a_format_that_needs_calibration_takes_only_its_like(tmp_path):
    folder, _ = write_quantized_model(tmp_path, "gptq-desc-act")
    tensors, file = load_file(folder / "model.safetensors"), folder / "model.safetensors"
    with LLM(folder, **SMALL) as llm:
        save_file({n: t if "g_idx" in n else np.roll(t, 1) for n, t in tensors.items()}, file)
        llm.update_weights(folder)
        with LLM(folder, **SMALL) as fresh:
            assert_same_weights(llm, fresh)
        shape = weights_of(llm).model.config.ffn_size, weights_of(llm).model.config.hidden_size
        with pytest.raises(CheckpointError, match=r"int4 in groups of .* desc_act; give a folder"):
            llm.update_weights({UP.replace("1", "0"): np.ones(shape, np.float32)})


@pytest.mark.parametrize("vocab_size", [321, 12])
def test_tied_embeddings_and_a_padded_vocabulary(vocab_size, tmp_path):
    folder = write_model(tmp_path / "old", tie_word_embeddings=True, vocab_size=vocab_size)
    new_folder = write_changed(folder, tmp_path / "new")
    new, options = load_file(new_folder / "model.safetensors"), SMALL | {"dtype": "float16"}
    table, options = new["model.embed_tokens.weight"], options | {"tensor_parallel_size": 4}
    with LLM(folder, **options) as llm, LLM(new_folder, **options) as fresh:
        model = load_model(new_folder, tensor_parallel_size=4)
        for weights in new | {"lm_head.weight": jnp.array(table)}, model:
            llm.update_weights({"lm_head.weight": table + 1})
            llm.update_weights(weights)
            assert_same_weights(llm, fresh)
        with pytest.raises(CheckpointError, match=r"lm_head\.weight unlike"):
            llm.update_weights(new | {"lm_head.weight": table + 1})
        with pytest.raises(CheckpointError, match="not finite as float16"):
            llm.update_weights({NORM: new[NORM] * 1e6})


def test_a_vision_models_decoder_may_change_but_not_its_tower(tmp_path):
    folder = write_vision_model(tmp_path)
    with LLM(folder, **SMALL) as llm:
        old = load_file(folder / "model.safetensors")
        new = old | changed({name: t for name, t in old.items() if "text_model" in name})
        with pytest.raises(CheckpointError, match="changes the vision tower"):
            llm.update_weights(changed(old))
        save_file(new, folder / "model.safetensors")
        with LLM(folder, **SMALL) as fresh:
            for weights in new, folder:
                llm.update_weights(old)
                llm.update_weights(weights)
                assert_same_weights(llm, fresh)
            for file in folder.glob("tokenizer*"):
                file.unlink()
            with LLM(folder, load_format="dummy", **SMALL) as towerless:
                towerless.update_weights(folder)
                assert_same_weights(towerless, fresh)


def test_a_refusal_lets_go_of_the_arrays(engine):
    reference = weakref.ref(array := jnp.full(64, jnp.nan))
    gc.disable()
    try:
        with suppress(CheckpointError):
            engine.update_weights({NORM: array})
        del array
        assert reference() is None
    finally:
        gc.enable()


def test_a_trainer_may_outlive_the_main_thread(tiny_folder):
    program = f"""
import threading, jaxllm
llm = jaxllm.LLM({str(tiny_folder)!r}, kv_cache_tokens=256)
def train():
    threading.main_thread().join()
    llm.sleep(), llm.update_weights({str(tiny_folder)!r}), llm.wake_up()
    print("Done")
threading.Thread(target=train).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "Done\n"


@pytest.mark.parametrize("engine", [1, 4, pytest.param(1, id="GPU", marks=ON_GPU)], indirect=True)
def test_sleep_frees_the_pool_and_wake_up_restores_it(engine, new, expected):
    stream, device = engine.stream(PROMPT, PARAMS), jax.devices()[0]
    first, size = next(stream), runner_of(engine).state.pool.nbytes
    awake = device.memory_stats()
    for _ in range(2):
        engine.sleep()
    ids = [i for delta in (first, *stream) for i in delta.outputs[0].token_ids]
    assert [[ids]] == tokens(expected["old"])
    assert runner_of(engine).state.pool.is_deleted()
    if awake:
        assert device.memory_stats()["bytes_in_use"] <= awake["bytes_in_use"] - size
    for call in partial(engine.generate, PROMPT), engine.warmup:
        with pytest.raises(EngineError, match="asleep; call wake_up"):
            call()
    with compilations() as events:
        for _ in range(2):
            engine.wake_up()
        [result] = engine.generate(PROMPT, PARAMS)
    assert_same([result], expected["old"])
    assert (result.num_cached_tokens, events) == (0, [])

    engine.sleep()
    engine.update_weights(new)
    with pytest.raises(EngineError, match="asleep"):
        engine.generate(PROMPT)
    engine.wake_up()
    assert_same(engine.generate(PROMPT, PARAMS), expected["new"])


@pytest.mark.parametrize("num_failures", [1, 2])
def test_restored_weights_make_way_for_the_pool(num_failures, engine, new, expected, monkeypatch):
    """If even that does not help, the weights are kept for the next try."""
    engine.sleep(level=2)
    engine.update_weights(new)
    tries = iter([lambda *_: None] * num_failures + [allocate])
    monkeypatch.setattr("jaxllm.runner.executor.allocate", lambda *given: next(tries)(*given))
    if num_failures == 2:
        with pytest.raises(EngineError, match="stays asleep"):
            engine.wake_up()
    engine.wake_up()
    assert_same(engine.generate(PROMPT, PARAMS), expected["new"])


def test_weights_lost_on_the_way_stop_the_engine_with_the_cause(tiny_folder, new, monkeypatch):
    with LLM(tiny_folder, **SMALL) as llm:
        llm.sleep(level=2)
        llm.update_weights(new)
        monkeypatch.setattr("jaxllm.runner.executor.allocate", lambda *_: None)
        monkeypatch.setattr(jax, "device_put", lambda *_: 1 / 0)
        for _ in range(2):
            with pytest.raises(EngineError, match="stopped while waking: ZeroDivision"):
                llm.wake_up()


def test_without_room_the_engine_stays_asleep_until_there_is(engine, expected, monkeypatch):
    engine.sleep()
    with monkeypatch.context() as patch:
        patch.setattr("jaxllm.runner.executor.allocate", lambda *_: None)
        with pytest.raises(EngineError, match="stays asleep"):
            engine.wake_up()
    with pytest.raises(EngineError, match="is asleep"):
        engine.generate(PROMPT)
    engine.wake_up()
    assert_same(engine.generate(PROMPT, PARAMS), expected["old"])


def test_asyncio_and_a_closed_engine(tiny_folder, new, expected):
    async def main():
        async with AsyncLLM(tiny_folder, **OPTIONS) as llm:
            await llm.sleep()
            arrays = jax.tree.map(jnp.array, new)
            update = asyncio.create_task(llm.update_weights(arrays))
            await asyncio.sleep(0)
            update.cancel()
            with pytest.raises(asyncio.CancelledError):
                await update
            jax.tree.map(lambda array: array.delete(), arrays)  # as a trainer's donation would
            await llm.wake_up()
            assert_same(await llm.generate(PROMPT, PARAMS), expected["new"])
        with pytest.raises(EngineError, match="closed"):
            await llm.update_weights(new)

    asyncio.run(main())
