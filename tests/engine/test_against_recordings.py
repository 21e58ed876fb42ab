"""Penalties, beams, prompt log-probabilities and adapters, against `transformers` and `peft`."""

import json
from typing import NamedTuple

import pytest

from jaxllm import LLM, SamplingParams
from tests.support.adapters import write_lora, write_soft_prompt
from tests.support.engines import REFERENCES, SMALL, SMOL, assert_equals_recording

RECORDED = json.loads((REFERENCES / "requests.json").read_text())
WRITERS = {"lora": write_lora, "soft prompt": write_soft_prompt}


def check_tokens(result, case):
    assert [output.token_ids for output in result.outputs] == [case["tokens"]]


def check_beams(result, case):
    assert [output.token_ids for output in result.outputs] == case["beams"]
    scores = [output.beam_score for output in result.outputs]
    assert scores == pytest.approx(case["scores"], rel=1e-4, abs=1e-4)


def check_prompt_logprobs(result, case):
    first, *rest = result.prompt_logprobs
    assert first is None
    rows = zip(rest, case["prompt"][1:], case["logprobs"], case["ranks"], case["top"], strict=True)
    for found, token, logprob, rank, top in rows:
        expected = {int(other): value for other, value in top.items()} | {token: logprob}
        assert {i: entry.logprob for i, entry in found.items()} == pytest.approx(expected, abs=1e-3)
        assert found[token].rank == rank
        assert [found[int(other)].rank for other in top] == [1, 2]
    assert result.context_logits.shape == (len(case["prompt"]), 320)
    for row, token, logit in case["logits"]:
        assert result.context_logits[row, token] == pytest.approx(logit, abs=1e-3)


def check_adapter(result, case):
    assert_equals_recording([result], [case])


CHECKS = {
    "penalties": check_tokens,
    "beams": check_beams,
    "prompt logprobs": check_prompt_logprobs,
    "lora": check_adapter,
    "soft prompt": check_adapter,
}
CASES = [(group, name) for group in CHECKS for name in RECORDED[group]]


class Request(NamedTuple):
    prompt: dict
    params: SamplingParams


def request_of(group, name, folder):
    case = RECORDED[group][name]
    prompt, params = {"prompt_token_ids": case["prompt"]}, dict(case["params"])
    if "adapter" in case:
        prompt["adapter"] = str(WRITERS[group](folder / group / name, **case["adapter"]))
    if "logit_bias" in params:
        params["logit_bias"] = {int(token): bias for token, bias in params["logit_bias"].items()}
    if "logits" in case:
        params["return_context_logits"] = True
    return Request(prompt, SamplingParams(**params))


@pytest.fixture(scope="module")
def engine(tiny_folder):
    options = SMALL | {"max_num_seqs": 8, "max_loras": 2, "max_lora_rank": 16}
    with LLM(tiny_folder, dtype="float32", **options) as llm:
        yield llm


@pytest.mark.parametrize(("group", "name"), CASES)
def test_alone(group, name, engine, tmp_path):
    prompt, params = request_of(group, name, tmp_path)
    CHECKS[group](engine.generate([prompt], params)[0], RECORDED[group][name])


def test_in_one_batch(engine, tmp_path):
    cases = sorted(CASES, key=lambda case: case[1][::-1])  # mixes the groups
    prompts, params = zip(*(request_of(*case, tmp_path) for case in cases), strict=True)
    results = engine.generate(list(prompts), list(params))
    for (group, name), result in zip(cases, results, strict=True):
        try:
            CHECKS[group](result, RECORDED[group][name])
        except AssertionError as error:
            error.add_note(f"in {group}: {name}")
            raise


@pytest.mark.real_compiler
def test_beams_of_smollm2(tmp_path):
    prompts, params = zip(*(request_of(SMOL, n, tmp_path) for n in RECORDED[SMOL]), strict=True)
    with LLM(SMOL, dtype="float32", **SMALL | {"max_num_seqs": 8}) as llm:
        results = llm.generate(list(prompts), list(params))
    for result, case in zip(results, RECORDED[SMOL].values(), strict=True):
        check_beams(result, case)
