"""Beam search beyond the recordings: its pages, its stops and its company."""

import pytest

from jaxllm import LLM, SamplingParams
from tests.support.engines import SMALL, assert_same, assert_same_scores, greedy, runner_of, tokens

PROMPT = list(range(100, 181))


def beams(width, max_tokens=12, **settings):
    return SamplingParams(beam_width=width, max_tokens=max_tokens, **settings)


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
