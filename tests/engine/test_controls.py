"""What each decoding control does, where `transformers` has no recording to compare with."""

import json
import math

import numpy as np
import pytest

from jaxllm import LLM, EngineError, RequestError, SamplingParams
from tests.support.engines import SMALL, greedy, tokens
from tests.support.tiny_models import write_model

END, NUM_IDS = 297, 300


def answer(llm, params, prompt="Hi"):
    return llm.generate(prompt, params)[0].outputs[0]


def ids_of(llm, text):
    return llm.get_tokenizer().encode(text, add_special_tokens=False)


def only(*token_ids):
    return {i: -math.inf for i in range(NUM_IDS) if i not in token_ids}


def test_tensorrt_llms_penalties_come_after_the_temperature(llm):
    settings = {"temperature": 0.25, "top_k": 1, "max_tokens": 40, "penalty_rule": "tensorrt_llm"}
    cold = answer(llm, SamplingParams(frequency_penalty=1, **settings)).token_ids
    rule = {"penalty_rule": "tensorrt_llm", "ignore_eos": False}
    assert cold == answer(llm, greedy(40, frequency_penalty=0.25, **rule)).token_ids
    assert cold != answer(llm, greedy(40, frequency_penalty=1, **rule)).token_ids


def test_a_slots_next_holder_gets_none_of_its_rules(llm):
    expected = tokens(llm.generate([[7]] * 16, greedy(12)))
    llm.generate([[7]] * 16, greedy(12, logit_bias={5: 50}, repetition_penalty=2))
    mixed = llm.generate([[7]] * 16, [greedy(12, logit_bias={9: 50})] + [greedy(12)] * 15)
    assert tokens(mixed) == [[[9] * 12], *expected[1:]]


def test_logprobs_are_those_of_the_raw_model(llm):
    plain, biased = (answer(llm, greedy(1, logprobs=2, logit_bias=b)) for b in (None, {"5": 99}))
    assert (biased.token_ids, biased.logprobs[0][5].rank > 1) == ([5], True)
    assert plain.logprobs[0].items() <= biased.logprobs[0].items()


@pytest.mark.parametrize("temperature", [0, 1, 1e30])
def test_min_tokens_bans_every_end_token(temperature, llm):
    settings = {"min_tokens": 7, "stop_token_ids": [9], "logit_bias": only(5, 9, END) | {5: -1e20}}
    output = answer(llm, SamplingParams(temperature=temperature, seed=0, max_tokens=40, **settings))
    assert (output.token_ids[:7], output.finish_reason) == ([5] * 7, "stop")
    assert temperature > 1 or len(output.token_ids) == 8


@pytest.mark.parametrize("as_ids", [False, True])
def test_stops_count_only_after_min_tokens(as_ids, llm):
    [x] = ids_of(llm, "x")
    output = answer(
        llm, greedy(20, min_tokens=5, logit_bias=only(x), stop=[[x, x] if as_ids else "xx"])
    )
    assert (output.text, len(output.token_ids)) == ("xxxx", 6)


@pytest.mark.parametrize("as_ids", [False, True])
def test_tensorrt_llms_min_tokens_only_bans(as_ids, llm):
    [x] = ids_of(llm, "x")
    settings = {"min_tokens": 5, "penalty_rule": "tensorrt_llm", "stop_token_ids": [9]}
    settings |= {"logit_bias": only(x, 9) | {9: 1e6}, "stop": [[x, x] if as_ids else "xx"]}
    output = answer(llm, greedy(20, **settings))
    assert (output.text, output.token_ids) == ("", [x, x])


def test_bad_words_as_text_are_banned_after_a_space_too(llm):
    allowed = {i: 30 for text in (" b", "b", "x", "y") for i in ids_of(llm, text)}
    params = SamplingParams(temperature=3, seed=0, max_tokens=150, logit_bias=allowed)
    assert all(word in answer(llm, params).text for word in (" bx", "ybx", "yy"))
    text = answer(llm, SamplingParams(**vars(params) | {"bad_words": ["bx", "", "yy"]})).text
    assert (len(text) >= 150, "bx" in text, "yy" in text) == (True, False, False)


def test_top_p_decays_and_is_reset(llm):
    settings = {"top_p": 0.9, "top_p_decay": 0.5, "top_p_min": 0.1, "top_p_reset_id": 5}
    bias = {"logit_bias": {5: 3.5}, "return_generation_logits": True, "ignore_eos": True}
    [result] = llm.generate([5, 7], SamplingParams(max_tokens=100, n=8, seed=0, **settings, **bias))
    used = {}  # for each top-p, the most mass that lay before a drawn token
    for output in result.outputs:
        top_p = 0.9
        for token, logits in zip(output.token_ids, output.generation_logits, strict=True):
            p = np.exp(logits[:NUM_IDS] + 3.5 * (np.arange(NUM_IDS) == 5))
            used[top_p] = max(used.get(top_p, 0), p[p > p[token]].sum() / p.sum())
            top_p = 0.9 if token == 5 else max(top_p / 2, 0.1)
    assert len(used) == 5
    assert all(top_p / 2 < mass < top_p for top_p, mass in used.items())


@pytest.mark.parametrize("width", [1, 2])
def test_rules_that_allow_nothing_fail_that_request_alone(width, llm):
    stream = llm.stream("Hi", greedy(100))
    ids = next(stream).outputs[0].token_ids
    with pytest.raises(EngineError, match="leave no token"):
        llm.generate("Hi", greedy(5, logit_bias=only(5), bad_words=[[5, 5]], beam_width=width))
    assert (
        ids + [i for d in stream for i in d.outputs[0].token_ids]
        == answer(llm, greedy(100)).token_ids
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"logit_bias": {320: -5}},
        {"bad_words": [[5, 320]]},
        {"stop": [[320]]},
        {"top_p_reset_id": 320},
        {"beam_width": 17},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_values_beyond_the_model_are_refused(settings, llm):
    with pytest.raises(RequestError, match=next(iter(settings))):
        llm.generate("Hi", SamplingParams(**settings))


def test_the_checkpoints_penalty_and_bans_apply_by_default(tmp_path):
    given = {"repetition_penalty": 1.2, "min_new_tokens": 3, "bad_words_ids": [[4, 5]]}
    (write_model(tmp_path) / "generation_config.json").write_text(json.dumps(given))
    with LLM(tmp_path, **SMALL) as llm:
        expected = SamplingParams(repetition_penalty=1.2, min_tokens=3, bad_words=[[4, 5]])
        assert llm.get_default_sampling_params() == expected
        with pytest.raises(RequestError, match="bad_words as text needs a tokenizer"):
            llm.generate([1], SamplingParams(bad_words="x"))
        with pytest.raises(RequestError, match="regex needs a model with a tokenizer"):
            llm.generate([1], SamplingParams(regex="x"))


def test_rules_that_allow_no_start_are_refused(llm):
    for settings in {"choice": ["xy"], "bad_words": "x"}, {"logit_bias": only()}:
        with pytest.raises(RequestError, match="leave no token to start with"):
            llm.generate("Hi", SamplingParams(**settings))


@pytest.mark.parametrize(
    "method",
    [
        "sampling.grammar.state.GrammarState.push",
        "engine.output.logprobs.PromptScores.add",
        "sampling.grammar.state.GrammarState._mask",
    ],
)
def test_a_fault_in_one_requests_work_fails_it_alone(method, llm, monkeypatch):
    def fail(*_):
        raise MemoryError

    stream = llm.stream("Hi", greedy(100))
    count = len(next(stream).outputs[0].token_ids)
    monkeypatch.setattr(f"jaxllm.{method}", fail)
    with pytest.raises(EngineError, match="MemoryError"):
        llm.generate("Hi", greedy(5, regex="x+", prompt_logprobs=0, n=2))
    assert count + sum(len(delta.outputs[0].token_ids) for delta in stream) == 100
    assert llm.stats().kv_pages_used == 0
