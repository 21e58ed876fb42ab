import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxllm import LLM, RequestError
from tests.support.adapters import write_lora
from tests.support.engines import SMALL, assert_same, compilations, greedy, tokens
from tests.support.features import VOCAB, table
from tests.support.tiny_models import BASE, make_tensors

IDS = list(range(10, 59))
OPTIONS = SMALL | {"dtype": "float32"}
EMBEDDING = make_tensors(BASE)["model.embed_tokens.weight"]


@pytest.fixture(scope="module")
def small(tiny_folder):
    with LLM(tiny_folder, max_loras=2, **OPTIONS) as llm:
        yield llm


def with_table(rows, ids=None):
    return {"prompt_token_ids": ids or list(range(VOCAB, VOCAB + len(rows))), "prompt_table": rows}


def sharded(rows):
    mesh = Mesh(
        np.array(jax.devices()).reshape(2, 2), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2
    )
    return jax.device_put(rows, NamedSharding(mesh, PartitionSpec("a", "b")))


@pytest.mark.parametrize(
    ("place", "size"),
    [
        (np.asarray, 1),
        (lambda rows: jax.device_put(rows, jax.devices()[-1]), 1),
        (sharded, 2),
        pytest.param(jnp.asarray, 1, marks=pytest.mark.gpu),
    ],
)
def test_the_first_request_may_carry_a_table_of_the_models_own_rows(place, size, llm, tiny_folder):
    ids = np.random.default_rng(0).integers(296, size=150)
    mixed = np.where(np.arange(150) % 9, VOCAB + ids, ids).tolist()
    with LLM(tiny_folder, tensor_parallel_size=size, **OPTIONS) as fresh:
        [result] = fresh.generate(with_table(place(EMBEDDING), mixed), greedy(12, logprobs=0))
    assert result.prompt_token_ids == mixed
    assert_same([result], llm.generate(ids, greedy(12, logprobs=0)))


def test_a_table_on_a_device_stays_there_and_is_copied(small, llm, monkeypatch):
    rows, fetched, device_get = jnp.asarray(table(7, 70)), [], jax.device_get
    with monkeypatch.context() as patch:
        patch.setattr(jax, "device_get", lambda tree: fetched.extend(tree) or device_get(tree))
        [request] = small._engine.requests.from_prompts(with_table(rows), greedy(8))
    assert all(isinstance(block.rows, jax.Array) for block in request.prompt.blocks)
    assert sum(array.nbytes for array in fetched) < rows.nbytes / 4
    rows.delete()  # as a trainer's next step would
    assert_same(
        small._collect(lambda: [request], False), llm.generate(with_table(table(7, 70)), greedy(8))
    )


def test_equal_tables_share_kv_and_others_do_not(small, llm):
    a, b, late = table(1, 48), table(2, 48), table(1, 48)
    late[21, 63] = np.nextafter(late[21, 63], 9)
    prompts = [with_table(rows) for rows in (a, b, a.astype("f8"), jnp.asarray(a), late)]
    prompts.append(with_table(a[::-1], list(range(VOCAB + 47, VOCAB - 1, -1))))
    results = [small.generate(prompt, greedy(8))[0] for prompt in prompts]
    assert [result.num_cached_tokens for result in results] == [0, 0, 44, 44, 20, 44]
    assert_same(results, llm.generate(prompts, greedy(8)))


def test_equal_adapters_share_kv_and_others_do_not(small, llm, adapters, tmp_path):
    first, second, _, soft = adapters
    names = [None, first, second, soft, shutil.copytree(first, tmp_path / "copy"), soft, None]
    prompts = [{"prompt_token_ids": IDS, "adapter": name} for name in names]
    results = [small.generate(prompt, greedy(8))[0] for prompt in prompts]
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, 0, 48, 46, 48]
    assert len({str(ids) for ids in tokens(results)}) == 4
    assert_same(results, llm.generate(prompts, greedy(8)))


def test_an_adapter_that_is_rewritten_is_read_again(small, llm, adapters, tmp_path):
    prompt = {"prompt_token_ids": IDS[::-1], "adapter": write_lora(tmp_path, seed=9)}
    small.generate(prompt, greedy(8))
    write_lora(tmp_path, seed=2)
    [result] = small.generate(prompt, greedy(8))
    assert result.num_cached_tokens == 0
    assert_same([result], llm.generate(prompt | {"adapter": adapters[2]}, greedy(8)))


def test_adapters_come_and_go_beside_a_stream_with_no_compilation(small, llm, tmp_path):
    names = [write_lora(tmp_path / str(r), seed=r, r=r) for r in (1, 3, 8, 16, 5)]
    prompts = [{"prompt": "Hi", "adapter": name} for name in names * 2]
    prompts += [with_table(table(0, rows)) for rows in (1, 65)]
    expected = llm.generate(prompts, greedy(10))
    small.warmup()
    with compilations() as events:
        stream = small.stream(prompts[0], greedy(200))
        ids = next(stream).outputs[0].token_ids
        assert_same(small.generate(prompts, greedy(10)), expected)
        ids += [i for delta in stream for i in delta.outputs[0].token_ids]
    assert (events, [[ids]]) == ([], tokens(llm.generate(prompts[0], greedy(200))))


def test_chat_takes_an_adapter_for_each_conversation(small, adapters):
    hi = [{"role": "user", "content": "Hi"}]
    results = small.chat([hi, hi], greedy(8), adapter=[adapters[0], None])
    prompts = [
        {"prompt_token_ids": results[0].prompt_token_ids, "adapter": a} for a in (adapters[0], None)
    ]
    assert_same(results, small.generate(prompts, greedy(8)))
    assert len({str(ids) for ids in tokens(results)}) == 2


def test_bad_values_are_refused_and_harm_nobody(small, llm, adapters, tmp_path):
    deleted, nan = jnp.zeros((2, 64)), table(0)
    deleted.delete()
    nan[3, 5] = np.nan
    other = write_lora(tmp_path / "other", BASE | {"hidden_size": 32})
    bad = [
        (with_table(np.zeros((4, 63))), r"prompt_table must have the shape \(rows, 64\)"),
        (with_table(np.zeros(64), [320]), "prompt_table must have the shape"),
        (with_table(np.zeros((4, 64), int)), "prompt_table must hold floating-point"),
        (with_table([[1.0], []]), "prompt_table is not an array"),
        (with_table(nan), "prompt_table: row 3 is not finite"),
        (with_table(jnp.asarray(nan)), "prompt_table: row 3 is not finite"),
        (with_table(np.full((1, 64), 1e300)), "row 0 is not finite as float32"),
        (with_table(deleted, [320]), "prompt_table is deleted"),
        (with_table(table(0), [5, 330]), r"prompt_token_ids\[1\] must be an integer from 0 to 329"),
        ({"prompt_token_ids": [320]}, "from 0 to 319"),
        ({"prompt": "Hi", "adapter": other}, "adapter"),
        ({"prompt": "Hi", "adapter": write_lora(tmp_path / "wide", r=32)}, "max_lora_rank"),
        ({"prompt": "Hi", "adapter": tmp_path / "absent"}, "adapter .* does not exist"),
        ({"prompt_token_ids": [1] * 252, "adapter": adapters[-1]}, "prompt has 258 tokens"),
        ({"prompt": "Hi", "images": [np.zeros((4, 4, 3), np.uint8)]}, "reads only text"),
    ]
    stream = small.stream("Hi", greedy(200))
    ids = next(stream).outputs[0].token_ids
    for prompt, message in bad:
        with pytest.raises(RequestError, match=message):
            small.generate(prompt, greedy(4))
    with pytest.raises(RequestError, match="prompt_table is being traced"):
        jax.jit(lambda rows: small.generate(with_table(rows)))(table(0))
    ids += [i for delta in stream for i in delta.outputs[0].token_ids]
    assert [[ids]] == tokens(llm.generate("Hi", greedy(200)))


def test_an_engine_without_a_bank_refuses_loras(tiny_folder, adapters):
    with (
        LLM(tiny_folder, max_loras=0, **OPTIONS) as llm,
        pytest.raises(RequestError, match="max_loras=0"),
    ):
        llm.generate({"prompt": "Hi", "adapter": adapters[0]})


@pytest.mark.parametrize("where", ["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
def test_in_bfloat16(where, llm, tiny_folder, adapters):
    prompts = [
        with_table(rows) | {"adapter": adapters[0]} for rows in (table(3), jnp.asarray(table(3)))
    ]
    params = greedy(1, return_generation_logits=True)
    with LLM(tiny_folder, **SMALL | {"dtype": "bfloat16"}) as rounded:
        results = rounded.generate(prompts, params)
    exact, plain = (
        r.outputs[0].generation_logits
        for r in llm.generate([prompts[0], with_table(table(3))], params)
    )
    assert results[1].num_cached_tokens == 8
    for result in results:
        assert (
            np.abs(result.outputs[0].generation_logits - exact).mean()
            < np.abs(plain - exact).mean() / 5
        )
