import re
import sys
from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxllm import LLM, DraftModel, Medusa, NGram, SamplingParams
from jaxllm.runner.program_keys import CopyPlan, Forward, SampleAndDraft, Write
from jaxllm.runner.programs import Programs
from jaxllm.speculative.tree import usual_tree
from pallas_kernels.target import Target
from tests.support.drafters import Oracle, llm_with_drafter
from tests.support.engines import (
    COLLECTIVE,
    SMALL,
    assert_same,
    compilations,
    greedy,
    random_requests,
    runner_of,
    weights_of,
)
from tests.support.features import table
from tests.support.heads import make_heads, write_heads
from tests.support.tiny_drafters import write_pair
from tests.support.tiny_models import write_config


def test_only_forward_takes_the_layers(llm):
    programs = runner_of(llm).programs
    in_layers = len(jax.tree.leaves(programs.weights.model.layers))
    all_leaves, outer = map(programs.leaves_for, (Forward(1, 1), SampleAndDraft(1, False, True)))
    assert len(all_leaves) - len(outer) == in_layers > 0


@pytest.mark.parametrize("where", ["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
def test_the_program_without_processors_serves_only_requests_with_none(where, llm, monkeypatch):
    without = [{}, {"min_p": 0.3}, {"temperature": 0}]
    needing = [{"top_k": 2}, {"top_p": 0.3}, {"repetition_penalty": 3.0}, {"regex": "[ab]+"}]
    needing += [{"top_p_decay": 0.5}, {"temperature": 0.5, "logprobs_mode": "processed"}]
    programs, keys = runner_of(llm).programs, []

    def sampler_for(*rows, **needs):
        keys.append(Programs.sampler_for(programs, *rows, **needs))
        return keys[-1]

    monkeypatch.setattr(programs, "sampler_for", sampler_for)
    for fields in without + needing:
        params, outputs = SamplingParams(max_tokens=4, seed=1, logprobs=3, **fields), []
        for fewest_rows in 1000, 1:
            monkeypatch.setattr("jaxllm.runner.programs._FEWEST_ROWS_UNPROCESSED", fewest_rows)
            keys.clear()
            outputs += llm.generate([5, 6], params)[0].outputs
        assert keys[0].has_processors == (fields in needing)
        general, found = outputs
        assert found.token_ids == general.token_ids
        assert found.cumulative_logprob == pytest.approx(general.cumulative_logprob, abs=1e-5)
        assert list(map(list, found.logprobs)) == list(map(list, general.logprobs))


def check_nothing_compiles_after_warmup(folder, adapter, **options):
    with LLM(folder, **SMALL | {"kv_cache_tokens": 128} | options) as llm:
        llm.warmup()
        count = llm.stats().num_compilations
        with compilations() as events:
            for seed in range(4):
                llm.generate(*random_requests(seed, count=1 + 3 * seed))
            for length in range(1, 20):
                llm.generate([length] * length, greedy(3, n=1 + length % 4))
            llm.generate({"prompt_token_ids": [5] * 20, "adapter": adapter}, greedy(3))
        assert (events, llm.stats().num_compilations) == ([], count)

        programs = runner_of(llm).programs
        del programs._compiled[CopyPlan(is_short=True)]  # a planted compilation must show
        programs._cache = None
        with compilations() as events:
            llm.generate("Hi", greedy(1))
        assert any("backend_compile" in event for event in events)


@pytest.mark.parametrize("size", [1, 2, pytest.param(1, id="GPU", marks=pytest.mark.gpu)])
def test_nothing_compiles_after_warmup(size, tiny_folder, adapters, usual_buckets):
    check_nothing_compiles_after_warmup(tiny_folder, adapters[0], tensor_parallel_size=size)


@pytest.mark.parametrize("size", [2, pytest.param(1, marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_nothing_compiles_after_warmup_with_heads(size, tiny_folder, adapters, tmp_path):
    drafter = Medusa(write_heads(tmp_path, make_heads()), [[0, 0], [1], [2], [3]])
    check_nothing_compiles_after_warmup(
        tiny_folder, adapters[0], drafter=drafter, tensor_parallel_size=size
    )


def test_penalties_and_tables_compile_nothing_when_sharded(tiny_folder):
    with_table = {"prompt_token_ids": [5, 322, 7, 321], "prompt_table": table(0)}
    penalised = greedy(3, repetition_penalty=1.3, frequency_penalty=1, prompt_logprobs=1)
    with LLM(
        tiny_folder, **SMALL | {"kv_cache_tokens": 128, "max_loras": 0}, tensor_parallel_size=2
    ) as llm:
        llm.warmup()
        with compilations() as events:
            for count in range(1, 5):
                llm.generate([with_table, "Hi", with_table, [5] * 30][:count], penalised)
    assert events == []


def test_warmup_does_not_disturb_running_requests(llm, tiny_folder):
    with LLM(tiny_folder, **SMALL, max_loras=0) as other:
        stream = other.stream("Hi", greedy(250))
        ids = next(stream).outputs[0].token_ids
        other.warmup()
        ids += [i for delta in stream for i in delta.outputs[0].token_ids]
    assert ids == llm.generate("Hi", greedy(250))[0].outputs[0].token_ids


@pytest.mark.parametrize("drafter", [None, Oracle.knowing], ids=["plain", "trees"])
def test_the_host_is_one_step_ahead(drafter, tiny_folder, monkeypatch):
    from jaxllm.runner.runner import PendingResult, Runner

    calls = []
    for owner, name in (Runner, "forward"), (Runner, "sample_and_draft"), (PendingResult, "read"):

        def logged(*args, name=name, original=getattr(owner, name)):  # noqa: B008
            calls.append(name)
            return original(*args)

        monkeypatch.setattr(owner, name, logged)
    with llm_with_drafter(tiny_folder, drafter and drafter([]), **SMALL) as llm:
        llm.generate("Hi", greedy(3))
    assert calls == [
        "forward",
        "sample_and_draft",
        *["forward", "read", "sample_and_draft"] * 2,
        "read",
    ]


def test_a_steady_batch_is_copied_only_when_it_gets_a_page(llm, monkeypatch):
    runner, launched = runner_of(llm), Counter()
    launch, page_size = runner.launch, runner.spec.limits.page_size

    def counted(key, *arguments):
        launched[type(key)] += 1
        return launch(key, *arguments)

    monkeypatch.setattr(runner, "launch", counted)
    llm.generate([[5, 6]] * 3, greedy(3 * page_size - 2))
    assert launched[Forward] == 3 * page_size - 2
    assert launched[CopyPlan] == 3 * 2  # for each page, the step that gets it and the one after


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(("num_tokens", "lora"), [(1, False), (16, False), (16, True)])
@pytest.mark.slow
def test_a_layer_holds_two_all_reduces_and_no_other_collective(size, num_tokens, lora, tmp_path):
    def collectives(layers):
        write_config(tmp_path, num_hidden_layers=layers, attention_bias=True, mlp_bias=True)
        with LLM(tmp_path, load_format="dummy", tensor_parallel_size=size, **SMALL) as llm:
            text = runner_of(llm).programs[Forward(num_tokens, min(num_tokens, 4), lora)].as_text()
        return Counter(re.findall(COLLECTIVE, text))

    # The one outside the layers joins the embedding, which is sharded by token id.
    assert [collectives(1), collectives(3)] == [{"all-reduce": 1 + 2}, {"all-reduce": 1 + 6}]


def check_no_program_copies_the_pool(folder, dtype):
    options = SMALL | {"kv_cache_tokens": 2**20, "dtype": dtype}
    with llm_with_drafter(folder, Oracle.knowing([]), **options) as llm:
        runner = runner_of(llm)
        address = runner.state.pool.unsafe_buffer_pointer()
        llm.warmup()
        for key in runner.programs.all_keys(with_adapters=True):
            report = runner.programs[key].memory_analysis()
            assert report.temp_size_in_bytes < runner.state.pool.nbytes / 2, key
        assert runner.state.pool.unsafe_buffer_pointer() == address


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.real_compiler
def test_no_program_copies_the_pool(dtype, tiny_folder, usual_buckets):
    check_no_program_copies_the_pool(tiny_folder, dtype)


@pytest.mark.parametrize("name", ["plain", "dflash", "eagle3"])
@pytest.mark.parametrize(
    "device",
    [
        pytest.param("CPU", marks=pytest.mark.real_compiler),
        pytest.param("GPU", marks=pytest.mark.gpu),
    ],
)
def test_no_draft_network_copies_the_pool(name, device, tmp_path):
    target, own = write_pair(name, tmp_path)
    options = SMALL | {"kv_cache_tokens": 2**16}
    with LLM(target, drafter=DraftModel(own, tree_size=8), **options) as llm:
        runner = runner_of(llm)
        for key in runner.programs.forward_for(16, 1), runner.programs.sampler_for(1, True, True):
            report = runner.programs[key].memory_analysis()
            assert report.temp_size_in_bytes < runner.state.pool.nbytes / 2, key


@pytest.mark.gpu
def test_no_program_copies_the_pool_on_gpu(tiny_folder):
    check_no_program_copies_the_pool(tiny_folder, "bfloat16")


def test_more_page_edits_than_one_packet_holds(llm, tiny_folder):
    prompts = [[*range(200), i] for i in range(8)]
    with LLM(tiny_folder, block_size=1, max_num_seqs=8) as other:
        assert_same(other.generate(prompts, greedy(4)), llm.generate(prompts, greedy(4)))


@pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux only")
@pytest.mark.slow
def test_the_sharded_step_lowers_for_cuda_with_the_kernel(tiny_folder):
    with LLM(
        tiny_folder, tensor_parallel_size=2, dtype="bfloat16", drafter=NGram(), **SMALL
    ) as llm:
        programs = Programs(replace(runner_of(llm).spec, target=Target(90, 132)), weights_of(llm))
        for key in (
            Forward(16, 4, True),
            SampleAndDraft(4, drafts=True, is_plain=False),
            Write("pool"),
        ):
            assert re.search("custom_call @.*triton", programs.lower(key, "cuda").as_text())


@pytest.mark.gpu
@pytest.mark.parametrize("has_heads", [False, True])
def test_what_starts_can_serve_its_worst_batch(has_heads, tmp_path):
    shape = {"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 14336}
    write_config(tmp_path, **shape, num_attention_heads=32, max_position_embeddings=131072)
    heads = Medusa(write_heads(tmp_path / "heads", {}, medusa_num_heads=4), usual_tree().paths[1:])
    drafter, share, count = (heads, 0.4, 256) if has_heads else (None, 0.3, 1024)
    options = {"gpu_memory_utilization": share, "drafter": drafter, "max_num_seqs": count}
    with LLM(tmp_path, load_format="dummy", **options) as llm:
        programs = runner_of(llm).programs
        largest = programs.forward_for(4096, count, has_adapters=True)
        assert (
            programs[largest].memory_analysis().temp_size_in_bytes
            < runner_of(llm).executors[0].step_bytes
        )
        prompts = np.random.default_rng(0).integers(151936, size=(count, 32)).tolist()
        settings = {"top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1, "prompt_logprobs": 5}
        params = SamplingParams(logprobs=20, max_tokens=40, **settings)
        results = llm.generate([*prompts[1:], [1] * 20000], params)
        assert [len(result.outputs[0].logprobs) for result in results] == [40] * count
        logits = {"return_context_logits": True, "return_generation_logits": True}
        results = llm.generate(
            prompts[:4] * 8, SamplingParams(max_tokens=3, beam_width=8, **logits)
        )
        assert [len(result.outputs) for result in results] == [8] * 32
        assert (
            runner_of(llm).state.pool.nbytes > jax.devices()[0].memory_stats()["bytes_in_use"] / 2
        )


@pytest.mark.gpu
@pytest.mark.parametrize("drafts", [False, True])
def test_a_pool_past_32_bit_offsets(drafts, tiny_folder):
    def generate(entries, drafter):
        options = {"max_num_seqs": 1, "max_num_batched_tokens": 32, "kv_cache_tokens": entries}
        with llm_with_drafter(tiny_folder, drafter, dtype="bfloat16", **options) as llm:
            return llm.generate([1] * 20, greedy(40, logprobs=0))

    drafter = Oracle.knowing(generate(256, None)) if drafts else None
    # An entry has 32 elements, so the second layer starts beyond 2**31.
    assert_same(generate(2**26 + 64, drafter), generate(256, drafter))
