"""In float32, a drafter changes the number of steps and nothing else."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from jaxllm import LLM, Medusa, NGram, RequestError, SamplingParams
from jaxllm.scheduler.plan import StepCosts
from jaxllm.speculative.tree import Tree, usual_tree
from tests.support.commands import run
from tests.support.drafters import Oracle, llm_with_drafter
from tests.support.engines import (
    alone,
    assert_same,
    greedy,
    random_requests,
    tokens,
    wait_until_idle,
)
from tests.support.tiny_models import write_model
from tests.support.tokenizers import write_tokenizer

pytestmark = pytest.mark.usefixtures("optimizer")

CONTEXT = 1088
OPTIONS = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 128, "block_size": 16}
OPTIONS |= {"kv_cache_tokens": 608}  # just enough for the context, as one layer has a window
LARGEST_TREE = Tree.from_paths([*product(range(2), repeat=6), [2]])
SAMPLED = SamplingParams(temperature=0.8, top_k=40, top_p=0.9, seed=3, ignore_eos=True)


def prompt(length, seed=0):
    return np.random.default_rng([length, seed]).integers(296, size=length).tolist()


def cheap_trees(spec, weights, token_buckets):
    return StepCosts(0.002, 0.02, tuple(token_buckets))


WORKLOADS = {
    "mixed": random_requests(11, count=12),
    "page edges": ([prompt(n) for n in (3, 15, 16, 17)], [greedy(64, logprobs=3)] * 4),
    "too much for the pool": (
        [prompt(20, seed) for seed in range(4)],
        [greedy(400), replace(SAMPLED, max_tokens=400)] * 2,
    ),
    "whole context": ([prompt(20)] * 2, [greedy(None), SAMPLED]),
    "penalised": ([prompt(20)], [greedy(1024, repetition_penalty=1.03)]),
    "last positions": ([prompt(CONTEXT)[:-n] for n in range(1, 10)], [greedy(None)] * 9),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The second layer has a sliding window."""
    window = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
    shape = {"model_type": "qwen2", "max_position_embeddings": CONTEXT, **window}
    return write_tokenizer(write_model(tmp_path_factory.mktemp("model"), calm=True, **shape))


@pytest.fixture(scope="module")
def plain(folder):
    with LLM(folder, enable_prefix_caching=False, **OPTIONS) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(plain):
    return {name: alone(plain, *requests) for name, requests in WORKLOADS.items()}


@pytest.fixture(scope="module")
def trained_heads(folder, tmp_path_factory):
    work = tmp_path_factory.mktemp("heads")
    texts = ("".join(chr(97 + i % 26) for i in prompt(30, seed)) for seed in range(100))
    (work / "prompts.txt").write_text("\n".join(texts))
    flags = ["--prompts", work / "prompts.txt", "--temperature", 0.8, "--max-tokens", 80, "--json"]
    flags += [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    report = run("medusa", "train", folder, work / "heads", "--batch-size", 128, *flags)
    assert json.loads(report.out)["accuracy"][0][0] > 10 / 300  # ten times chance
    run("medusa", "tree", folder, "--medusa", work / "heads", "--num-prompts", 20, *flags)
    return work / "heads"


@pytest.fixture(
    scope="module",
    params=[
        "oracle",
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("n-gram", "partly wrong", "trained, measured tree", "trained, usual tree")
        ),
        *(
            pytest.param(kind, id=f"{kind}, GPU", marks=pytest.mark.gpu)
            for kind in ("partly wrong", "trained, measured tree", "n-gram")
        ),
    ],
)
def drafted(request, folder, expected):
    kind, known = request.param, [result for results in expected.values() for result in results]
    if kind == "oracle":
        llm = llm_with_drafter(folder, Oracle.knowing(known, usual_tree(), 0), **OPTIONS)
    elif kind == "partly wrong":
        llm = llm_with_drafter(folder, Oracle.knowing(known, LARGEST_TREE, 0.15), **OPTIONS)
    else:
        drafter = NGram()
        if kind != "n-gram":
            choices = usual_tree().paths[1:] if "usual" in kind else None
            drafter = Medusa(request.getfixturevalue("trained_heads"), choices)
        with pytest.MonkeyPatch.context() as patch:  # trees never pay for so small a model
            patch.setattr("jaxllm.engine.startup.estimate_costs", cheap_trees)
            patch.setattr("jaxllm.runner.memory._MAX_CPU_NODES", 256)
            llm = LLM(folder, drafter=drafter, **OPTIONS)
    with llm:
        yield llm
        wait_until_idle(llm)
        assert any(count and any(path) for path, count in llm.stats().accepted_by_path.items())


@pytest.fixture
def accepting(drafted):
    """Broken drafts give the right text too, so a test must also see some accepted."""
    before = drafted.stats().num_accepted_tokens
    yield drafted
    assert drafted.stats().num_accepted_tokens > before


@pytest.mark.parametrize("name", ["mixed", "page edges"])
def test_alone_together_and_from_the_cache(name, accepting, expected):
    prompts, params = WORKLOADS[name]
    assert_same(alone(accepting, prompts, params), expected[name])
    together = accepting.generate(prompts, params)
    assert_same(together, expected[name])
    assert [r.num_cached_tokens for r in together] == [(len(p) - 1) // 16 * 16 for p in prompts]


def test_1024_tokens_with_a_repetition_penalty(accepting, expected):
    results = accepting.generate(*WORKLOADS["penalised"])
    assert_same(results, expected["penalised"])
    assert tokens(results)[0][0] != tokens(expected["whole context"])[0][0][:1024]


def test_streamed(accepting, expected):
    joined = {}
    for delta in accepting.stream(*WORKLOADS["mixed"]):
        for output in delta.outputs:
            text, ids = joined.get(key := (*delta.prompt_token_ids, output.index), ("", []))
            joined[key] = text + output.text, ids + output.token_ids
    assert joined == {
        (*result.prompt_token_ids, output.index): (output.text, output.token_ids)
        for result in expected["mixed"]
        for output in result.outputs
    }


def test_preempted_with_stats_that_add_up(accepting, expected):
    before, name = accepting.stats(), "too much for the pool"
    results = accepting.generate(*WORKLOADS[name])
    after = accepting.stats()
    assert_same(results, expected[name])
    assert after.num_preemptions > before.num_preemptions
    saved = sum(len(r.outputs[0].token_ids) - r.outputs[0].num_steps for r in results)
    assert after.num_accepted_tokens - before.num_accepted_tokens == saved
    assert after.num_drafted_tokens - before.num_drafted_tokens > saved
    assert after.tokens_per_step > 1


@pytest.mark.parametrize("index", [0, 1], ids=["greedy", "sampled"])
def test_past_1024_tokens_to_the_end_of_the_context(index, accepting, expected):
    prompts, params = WORKLOADS["whole context"]
    [result] = accepting.generate(prompts[index], params[index])
    assert tokens([result]) == tokens([expected["whole context"][index]])
    [output] = result.outputs
    assert (len(output.token_ids), output.finish_reason) == (CONTEXT - 20, "length")


def test_prompts_that_nearly_fill_the_context(drafted, expected):
    assert_same(alone(drafted, *WORKLOADS["last positions"]), expected["last positions"])
    with pytest.raises(RequestError, match="max_model_len"):
        drafted.generate(prompt(CONTEXT))


def test_accepted_kv_serves_the_next_turn(accepting, plain, expected):
    [first] = accepting.generate({"prompt_token_ids": prompt(20), "cache_salt": "a"}, greedy(300))
    turn = [*prompt(20), *first.outputs[0].token_ids, 9]
    [second] = accepting.generate({"prompt_token_ids": turn, "cache_salt": "a"}, greedy(20))
    assert second.num_cached_tokens == 304
    assert_same([second], plain.generate(turn, greedy(20)))


def test_twenty_runs_in_a_row(accepting, expected):
    prompts, params = WORKLOADS["mixed"]
    for turn in range(20):
        some = slice(turn % 7, turn % 7 + 1 + turn % 5)
        assert_same(accepting.generate(prompts[some], params[some]), expected["mixed"][some])
