"""Each key of `generation_config.json` is applied, harmless, or named in a warning."""

import json
from dataclasses import replace

import pytest

from jaxllm import RequestError, SamplingParams
from jaxllm.inputs.generation_config import read_generation_config
from tests.support.limits import at_most
from tests.support.tiny_models import write_config

END = 297


@pytest.fixture
def defaults(tmp_path):
    def read(**given):
        (write_config(tmp_path) / "generation_config.json").write_text(json.dumps(given))
        return read_generation_config(tmp_path).defaults

    return read


@pytest.fixture
def generated(llm, defaults):
    def generate(prompt=(1, 2, 3), **given):
        params = defaults(do_sample=False, max_new_tokens=4, **given)
        return llm.generate(list(prompt), params)[0].outputs[0].token_ids

    return generate


def test_biases_and_bans_are_applied(generated, caplog):
    liked = [[[5], 300.0], [[6], 200], [[7], 100]]
    assert generated(sequence_bias=liked) == [5, 5, 5, 5]
    assert generated(sequence_bias=liked, suppress_tokens=[5, 6, 9999]) == [7, 7, 7, 7]
    assert generated(sequence_bias=liked, begin_suppress_tokens=[5, 9999]) == [6, 5, 5, 5]
    assert generated([5], sequence_bias=liked, begin_suppress_tokens=[5, 6]) == [7, 5, 5, 5]
    assert generated(sequence_bias=[*liked, [[5, 5], -float("inf")]]) == [5, 6, 5, 6]
    assert "does not apply" not in caplog.text
    with pytest.raises(RequestError, match="leave no token to start with"):
        generated(begin_suppress_tokens=list(range(300)))


def test_the_least_length_counts_the_prompt(generated):
    ending = {"sequence_bias": [[[END], 200], [[5], 100]], "min_length": 5}
    assert generated(**ending) == [5, 5, END]
    assert generated([1] * 5, **ending) == [END]
    assert generated(**ending, min_new_tokens=1) == [5, END]
    assert generated(**ending | {"min_length": 99}) == [5, 5, 5, 5]


def test_a_least_length_below_zero_is_none(defaults):
    assert defaults(min_length=-1) == SamplingParams()


def test_the_least_length_does_not_copy_a_schema_for_each_prompt(llm):
    schema = {"type": "null", "description": "d" * 2**20}
    params, build = SamplingParams(min_total_tokens=9, json_schema=schema), llm._engine.requests
    build.from_prompts([1], params)
    with at_most(lines=10**6, megabytes=10):
        requests = build.from_prompts([[1] * (1 + i % 2) for i in range(50)], params)
    assert [request.params.min_tokens for request in requests] == [8, 7] * 25
    assert params.min_tokens == 0


def test_a_requests_own_bad_words_leave_suppressed_tokens_suppressed(llm, defaults):
    params = defaults(suppress_tokens=[5], max_new_tokens=1)
    params = replace(params, bad_words=[[6]], logit_bias={5: 300, 6: 200, 7: 100})
    assert llm.generate([1], params)[0].outputs[0].token_ids == [7]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("epsilon_cutoff", 3e-4),
        ("forced_eos_token_id", 2),
        ("forced_bos_token_id", 0),
        ("no_repeat_ngram_size", 1),
        ("num_beams", 4),
        ("max_length", 20),
        ("sequence_bias", [[[5, 6], 2.0]]),
        ("a_key_of_next_year", True),
    ],
)
def test_any_other_key_is_named(name, value, defaults, caplog):
    assert defaults(**{name: value}) == SamplingParams()
    assert f"sets {name}={value}, which jaxllm does not apply" in caplog.text


def test_keys_that_change_nothing_are_not_named(defaults, caplog):
    given = {"_from_model_config": True, "transformers_version": "5.0", "pad_token_id": 0}
    given |= {"bos_token_id": 1, "use_cache": True, "cache_implementation": "hybrid"}
    given |= {"num_beams": 1, "typical_p": 1.0, "epsilon_cutoff": 0.0, "max_length": 4096}
    assert defaults(**given, length_penalty=1.0, forced_eos_token_id=None) == SamplingParams()
    assert not caplog.text
