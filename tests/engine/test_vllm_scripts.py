"""What vLLM's scripts pass is ignored, honoured or refused, and never changes an answer quietly."""

import json
import math
import pickle
import re
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from jaxllm import (
    LLM,
    ConfigError,
    LoRARequest,
    NGram,
    RequestError,
    SamplingParams,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
    load_model,
)
from jaxllm.vllm_arguments import ENGINE_ARGUMENTS, SAMPLING_ARGUMENTS, engine_arguments
from tests.support.engines import SMALL, assert_generates, assert_same, greedy, tokens
from tests.support.quantized_models import write_quantized_model
from tests.support.vision import picture, write_vision_model

CHAT = [{"role": "user", "content": "Hi"}]
PAIR = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 3, "maxItems": 3}


def test_an_engine_with_every_ignored_argument_and_a_seed(tiny_folder, llm):
    options = SMALL | dict.fromkeys(ENGINE_ARGUMENTS.ignored, True) | {"pipeline_parallel_size": 1}
    options |= {"max_model_len": -1, "hf_overrides": {}, "enable_prefix_caching": None}
    runs = []
    for seed in 1, 1, -1:
        with LLM(model=tiny_folder, seed=seed, **options) as own:
            runs.append(tokens(own.generate(["Hi"] * 2, SamplingParams(max_tokens=9))))
            given = SamplingParams(max_tokens=9, seed=5)
            assert_same(own.generate("Hi", given), llm.generate("Hi", given))
    assert runs[0] == runs[1] != runs[2] and runs[0][0] != runs[0][1]


def test_values_are_translated():
    dtype = type("dtype", (), {"__module__": "torch", "__str__": lambda _: "torch.bfloat16"})()
    given = {"dtype": dtype, "kv_cache_dtype": "fp8_e4m3"}
    ours = {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}
    assert engine_arguments(given) == (ours, [])


def test_a_stored_format_needs_a_quantised_checkpoint(tiny_folder, tmp_path):
    write_quantized_model(tmp_path, "awq")
    with LLM(tmp_path, quantization="awq_marlin", **SMALL) as llm:
        assert len(llm.generate([5, 6], greedy(2))[0].outputs[0].token_ids) == 2
    for model in tiny_folder, load_model(tiny_folder):
        with pytest.raises(ConfigError, match="not stored as awq"):
            LLM(model, quantization="awq")


def test_all_refusals_come_at_once_with_advice():
    with pytest.raises(ConfigError) as error:
        LLM("nowhere", speculative_config={"method": "ngram"}, cpu_offload_gb=4, foo=1, bar=2)
    for part in "speculative_config", "drafter=", "cpu_offload_gb", "'foo' or 'bar'":
        assert part in str(error.value)
    with pytest.raises(
        RequestError, match=r"best_of .* use n.*logits_processors .* use logit_bias"
    ):
        SamplingParams(n=2, best_of=4, logits_processors=[abs])
    assert SamplingParams(n=2, best_of=2, flat_logprobs=True) == SamplingParams(n=2)


def test_the_manual_lists_what_is_ignored(request):
    page = Path(request.config.rootpath, "docs/vllm.md").read_text()
    for name, table in ("LLM", ENGINE_ARGUMENTS), ("SamplingParams", SAMPLING_ARGUMENTS):
        [row] = re.findall(rf"^\| `{name}` \|(.*)", page, re.M)
        assert tuple(re.findall(r"`(\w+)`", row)) == table.ignored


def test_a_clone_and_a_subclass_have_their_own_values():
    class Tagged(SamplingParams):
        pass

    params = Tagged(logit_bias={5: 1})
    params.tag, cloned = "a", params.clone()
    params.logit_bias[5] = 2
    assert (params.tag, cloned.logit_bias) == ("a", {5: 1})
    with pytest.raises(RequestError, match="top_p"):
        params.top_p = 2


def test_assignments_are_checked_and_reach_no_open_request(llm):
    params = llm.get_default_sampling_params()
    params.temperature, params.max_tokens, params.ignore_eos = 0, 12, True
    assert llm.get_default_sampling_params().max_tokens is None
    assert pickle.loads(pickle.dumps(params)) == replace(params) == params
    stream = llm.stream("Hi", params)
    params.stop_token_ids = range(290)
    assert sum(len(delta.outputs[0].token_ids) for delta in stream) == 12
    with pytest.raises(RequestError, match="top_p must be at most 1"):
        params.top_p = 2
    with pytest.raises(AttributeError, match="no field max_token"):
        params.max_token = 2
    params.min_tokens = 13
    with pytest.raises(RequestError, match="min_tokens must be at most max_tokens"):
        llm.generate("Hi", params)
    params.regex, params.structured_outputs = "a", StructuredOutputsParams(choice=["b"])
    assert (params.top_p, params.regex, params.choice) == (1, None, ("b",))


class Unbounded(BaseModel, extra="forbid"):
    a: Literal[1, 2]
    limit: float = math.inf


@pytest.mark.parametrize(
    ("given", "pattern"),
    [
        ({"json": PAIR}, r"\[[12], ?[12], ?[12]\]"),
        ({"json": json.dumps(PAIR), "disable_any_whitespace": True}, r"\[[12],[12],[12]\]"),
        ({"json": Unbounded, "disable_any_whitespace": True}, r'\{"a":[12][,}].*'),
        ({"regex": "a[bc]{3}"}, "a[bc]{3}"),
        ({"choice": ["yes", "no"], "json_object": False}, "yes|no"),
        ({"grammar": 'root ::= "x" digit digit\ndigit ::= [0-9]'}, "x[0-9]{2}"),
        ({"grammar": 'start: "a::=b"'}, "a::=b"),
        ({"json_object": True}, r"(?s)\{.*"),
    ],
)
def test_structured_outputs(given, pattern, llm):
    structured = StructuredOutputsParams(**given)
    [result] = llm.generate(
        "Hi", SamplingParams(n=8, max_tokens=20, seed=0, structured_outputs=structured)
    )
    assert all(re.fullmatch(pattern, output.text) for output in result.outputs)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({}, "exactly one of"),
        ({"regex": "a", "choice": ["b"]}, "exactly one of"),
        ({"structural_tag": "{}"}, "structural_tag is not supported"),
        ({"grammar": "root ::= ("}, "not valid EBNF"),
        ({"grammar": 'root ::= "a"\n' * 257}, "256 rules"),
        ({"json": "[", "disable_any_whitespace": True}, "must be JSON"),
    ],
)
def test_bad_structured_outputs(given, named):
    with pytest.raises(RequestError, match=named):
        SamplingParams(structured_outputs=StructuredOutputsParams(**given))


def test_allowed_token_ids_equal_banning_the_rest(tiny_folder, llm):
    allowed, shared = [5, 9, 77, 200], {"max_tokens": 24, "seed": 1, "logit_bias": {5: 1, 6: 50}}
    banned = [i for i in range(320) if i not in allowed]
    kinds = {}, {"beam_width": 2}, {"regex": "[a-z]*"}
    expected = llm.generate(
        ["Hi"] * 3, [SamplingParams(suppress_tokens=banned, **shared | k) for k in kinds]
    )
    params = [SamplingParams(allowed_token_ids=allowed, **shared | kind) for kind in kinds]
    with LLM(tiny_folder, drafter=NGram(), **SMALL) as drafted:
        assert_generates(drafted, ["Hi"] * 3, params, expected)
    for ids, named in ([], "at least one"), ([320], "must be"), ([310], "start with"):
        with pytest.raises(RequestError, match=f"allowed_token_ids.*{named}"):
            llm.generate("Hi", SamplingParams(allowed_token_ids=ids))


def test_truncation_keeps_the_last_tokens(llm):
    text, tokenizer = "one two three " * 99, llm.get_tokenizer()
    ids = tokenizer.encode(text)
    for limit, kept in (7, 7), (-1, 256 - 5):
        expected, params = (
            llm.generate(ids[-kept:], greedy(5)),
            greedy(5, truncate_prompt_tokens=limit),
        )
        for result in llm.generate(
            [TextPrompt(prompt=text), TokensPrompt(prompt_token_ids=ids)], params
        ):
            assert (result.prompt_token_ids, tokens([result])) == (ids[-kept:], tokens(expected))
    [long] = llm.chat([{"role": "user", "content": text * 30}], greedy(1, truncate_prompt_tokens=9))
    assert long.prompt_token_ids == tokenizer.encode(long.prompt)[-9:]
    with pytest.raises(RequestError, match="truncate_prompt_tokens must be -1, or at least 1"):
        greedy(1, truncate_prompt_tokens=0)
    with pytest.raises(RequestError, match="max_tokens fills the context of 256"):
        llm.generate(text, greedy(256, truncate_prompt_tokens=-1))


def test_lora_requests_and_chat_arguments(llm, adapters):
    first, second = (LoRARequest("same name", 1, path) for path in adapters[:2])
    expected = llm.generate(
        [{"prompt": "Hi", "adapter": a} for a in (*adapters[:2], None)], greedy(9)
    )
    assert len({tuple(ids) for [ids] in tokens(expected)}) == 3
    assert_same(llm.generate(["Hi"] * 3, greedy(9), lora_request=[first, second, None]), expected)
    [chat] = llm.chat(
        CHAT, greedy(9), lora_request=second, chat_template="{{ messages[0].content }}"
    )
    same = {"prompt_token_ids": chat.prompt_token_ids, "adapter": adapters[1]}
    assert chat.prompt == "Hi" and tokens([chat]) == tokens(llm.generate(same, greedy(9)))
    opened, closed = (
        llm.chat(CHAT, greedy(1), add_generation_prompt=flag)[0].prompt for flag in (True, False)
    )
    assert opened.startswith(closed) and opened != closed
    with pytest.raises(RequestError, match="lora_request and adapter exclude"):
        llm.chat(CHAT, adapter=adapters[0], lora_request=first)
    with pytest.raises(TypeError, match="takes no tool"):
        llm.chat(CHAT, tool=[])


def test_multi_modal_data(tmp_path):
    image = picture(40, 30)
    with LLM(write_vision_model(tmp_path), **SMALL) as llm:
        expected = llm.generate({"prompt": "<image>Hi", "images": [image]}, greedy(4))
        prompt = {"prompt": "<image>Hi", "multi_modal_data": {"image": image}}
        assert_same(llm.generate(prompt, greedy(4)), expected)
        with pytest.raises(RequestError, match="cannot cut a prompt with images"):
            llm.generate(prompt, greedy(4, truncate_prompt_tokens=3))
        with pytest.raises(RequestError, match="multi_modal_data must be"):
            llm.generate({"prompt": "Hi", "multi_modal_data": {"video": []}})
