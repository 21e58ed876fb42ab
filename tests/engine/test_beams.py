"""Beam search beyond the recordings: its pages, its stops and its company."""

from contextlib import contextmanager
from unittest import mock

import pytest

from jaxllm import LLM, SamplingParams
from jaxllm.scheduler.predicted_forks import ForkPredictor
from tests.support.engines import (
    SMALL,
    SMOL_ON_GPU,
    assert_same,
    assert_same_scores,
    greedy,
    runner_of,
    tokens,
)
from tests.support.sharing import EAGER, sharing

PROMPT = list(range(100, 181))


def beams(width, max_tokens=12, **settings):
    return SamplingParams(beam_width=width, max_tokens=max_tokens, **settings)


@contextmanager
def predictions():
    """Lists, for each step with predicted forks, how many beams it ran and how many were kept."""
    counts, confirm = [], ForkPredictor.confirm

    def counting(self, plan, *arguments):
        kept = confirm(self, plan, *arguments)
        counts.append((sum(len(fork.slots) for fork in plan.forks), len(kept)))
        return kept

    with mock.patch.object(ForkPredictor, "confirm", counting):
        yield counts


def assert_predictions_change_nothing(llm, prompts, params):
    with mock.patch.object(ForkPredictor, "plan"):
        expected = llm.generate(prompts, params)
    llm.reset_prefix_cache()
    with predictions() as counts:
        results = llm.generate(prompts, params)
    assert_same(results, expected)
    assert_same_scores(results, expected)
    assert llm.stats().kv_pages_used == 0
    return counts


@pytest.mark.parametrize(
    "settings",
    [
        {"logprobs": 2},
        {"repetition_penalty": 1.5, "frequency_penalty": 0.3, "logit_bias": {7: 2.0}},
        {"bad_words": ["ab", "e t"]},
    ],
)
def test_the_device_predicts_every_fork_but_the_prompts(llm, settings):
    params = beams(4, 20, ignore_eos=True, **settings)
    assert assert_predictions_change_nothing(llm, [PROMPT[:9]], params) == [(4, 4)] * 18


def test_a_stop_overrules_a_prediction(llm):
    [[best, *_]] = tokens(llm.generate([PROMPT[:9]], beams(4, 20, ignore_eos=True)))
    params = beams(4, 20, stop_token_ids=[best[6]], length_penalty=2)
    assert set(assert_predictions_change_nothing(llm, [PROMPT[:9]], params)) == {(4, 4), (4, 0)}


def test_many_and_wide_searches_are_predicted_beside_other_requests(tiny_folder):
    options = {"max_num_seqs": 96, "max_num_batched_tokens": 128, "kv_cache_tokens": 4096}
    prompts = [PROMPT[:length] for length in (5, 9, 14, 3, 8)]
    params = [*(beams(width, ignore_eos=True) for width in (2, 64, 5, 12)), greedy(12)]
    with sharing(EAGER), LLM(tiny_folder, **SMALL | options) as wide:
        assert (83, 83) in assert_predictions_change_nothing(wide, prompts, params)


@pytest.mark.gpu
def test_predicted_forks_on_a_gpu():
    params = [beams(width, 80, repetition_penalty=1.2, ignore_eos=True) for width in (4, 3)]
    with LLM(SMOL_ON_GPU, dtype="float32", kv_cache_tokens=4096, max_loras=0) as llm:
        counts = assert_predictions_change_nothing(llm, [PROMPT, PROMPT[:9]], params)
    assert counts.count((7, 7)) > 70


def test_beams_share_the_prompts_pages_and_run_one_token_each(tiny_folder, llm, monkeypatch):
    # 21 pages hold the prompt, and each beam needs at most 4 of its own.
    options = SMALL | {"kv_cache_tokens": 4 * (20 + 4 * 4), "enable_prefix_caching": False}
    with LLM(tiny_folder, **options) as small:
        runner, sizes = runner_of(small), []
        forward = runner.forward
        monkeypatch.setattr(
            runner,
            "forward",
            lambda p: sizes.extend(len(c.token_ids) for c in p.chunks) or forward(p),
        )
        results = small.generate(PROMPT, beams(4, ignore_eos=True))
        assert (sum(sizes), small.stats().num_preemptions) == (81 + 4 * 11, 0)
    assert_same(results, llm.generate(PROMPT, beams(4, ignore_eos=True)))


def test_a_pool_that_holds_one_beam_at_a_time(tiny_folder, llm):
    prompts, params = [PROMPT[:9], PROMPT[:5]], beams(4, 22, repetition_penalty=1.2)
    with LLM(tiny_folder, **SMALL | {"kv_cache_tokens": 32}) as tiny:
        results = tiny.generate(prompts, params)
        assert (tiny.stats().num_preemptions > 0, tiny.stats().kv_pages_used) == (True, 0)
    assert_same(results, expected := llm.generate(prompts, params))
    assert_same_scores(results, expected)


def test_logprobs_logits_and_text_belong_to_each_beam(llm):
    params = beams(4, logprobs=1, return_generation_logits=True, length_penalty=1)
    [result] = llm.generate("Hi", params)
    for output in result.outputs:
        ids, count = result.prompt_token_ids + output.token_ids, len(output.token_ids)
        [scored] = llm.generate(ids, greedy(0, prompt_logprobs=1, return_context_logits=True))
        for own, other in zip(output.logprobs, scored.prompt_logprobs[-count:], strict=True):
            assert [(i, v.rank) for i, v in own.items()] == [(i, v.rank) for i, v in other.items()]
        total = sum(
            e[i].logprob for i, e in zip(ids[-count:], scored.prompt_logprobs[-count:], strict=True)
        )
        assert output.cumulative_logprob == pytest.approx(total, abs=1e-3)
        assert output.beam_score == pytest.approx(total / count, abs=1e-3)
        assert output.generation_logits == pytest.approx(
            scored.context_logits[-count - 1 : -1], abs=1e-3
        )
        assert output.text == llm.get_tokenizer().decode(output.token_ids, skip_special_tokens=True)


def test_n_takes_the_best_and_sampling_settings_do_not_apply(llm):
    [all_four] = tokens(llm.generate("Hi", beams(4)))
    assert tokens(llm.generate("Hi", beams(4, n=2, temperature=5, top_k=1))) == [all_four[:2]]


def test_a_stop_string_ends_only_its_beam(llm):
    [result] = llm.generate("Hi", beams(8, regex="[xz]{3}", stop="zz"))
    endings = {(output.text, output.stop_reason) for output in result.outputs}
    whole = {(text, None) for text in ("xxx", "xxz", "xzx", "zxx", "zxz")}
    assert endings == whole | {("", "zz"), ("x", "zz")}


def test_a_grammar_with_few_texts_gives_few_beams(llm):
    [result] = llm.generate("Hi", beams(8, choice=["xx", "xy", "zzz"]))
    assert sorted(output.text for output in result.outputs) == ["xx", "xy", "zzz"]


def test_an_aborted_search_gives_the_beams_that_it_has(llm):
    stream = llm.stream(["Hi", "Ho"], [greedy(8), beams(3, 250, ignore_eos=True)])
    llm.abort(int(next(delta for delta in stream if delta.finished).request_id) + 1)
    [last] = stream
    assert [output.finish_reason for output in last.outputs] == ["abort"] * 3
    assert llm.stats().kv_pages_used == 0


def test_under_a_grammar_one_text_fills_one_beam(llm):
    [result] = llm.generate("Hi", beams(8, choice=["abed", " bad"]))  # both have merged tokens
    assert sorted(output.text for output in result.outputs) == [" bad", "abed"]
