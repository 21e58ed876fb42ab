"""Completions and chat, against the Python API on the same model."""

import json
import math
from dataclasses import fields

import jsonschema
import numpy as np
import openai
import pytest

from jaxllm import SamplingParams
from tests.support.engines import greedy
from tests.support.marks import with_drafts_too
from tests.support.servers import CHAT, COMPLETIONS, both_ways

HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}


def test_completion_through_the_openai_package(server, llm):
    [expected] = llm.generate("Rivers flow to", SamplingParams(seed=3, max_tokens=16))
    [output], request = expected.outputs, {"model": "tiny", "prompt": "Rivers flow to", "seed": 3}
    answer = server.openai.completions.create(**request)
    assert (answer.object, answer.model) == ("text_completion", "tiny")
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (output.text, "length")
    sizes = answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens
    assert sizes == (len(expected.prompt_token_ids), 16, len(expected.prompt_token_ids) + 16)

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = server.openai.completions.create(**request, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == output.text
    assert (last.choices, last.usage.completion_tokens) == ([], 16)
    assert {chunk.id for chunk in chunks} == {last.id} != {answer.id}


def test_chat_through_the_openai_package(server, llm):
    [expected] = llm.chat(HI, SamplingParams(seed=3, max_tokens=20, logprobs=2))
    request = {"model": "tiny", "messages": HI, "seed": 3, "max_completion_tokens": 20}
    request |= {"logprobs": True, "top_logprobs": 2}
    [choice], [output] = server.openai.chat.completions.create(**request).choices, expected.outputs
    assert (choice.message.role, choice.message.content) == ("assistant", output.text)
    pairs = zip(choice.logprobs.content, output.token_ids, output.logprobs, strict=True)
    for item, token, entry in pairs:
        assert item.logprob == pytest.approx(entry[token].logprob, abs=1e-3)
        best = sorted((value.logprob for value in entry.values()), reverse=True)[:2]
        assert [top.logprob for top in item.top_logprobs] == pytest.approx(best, abs=1e-3)
    spelled = b"".join(bytes(item.bytes) for item in choice.logprobs.content)
    assert spelled.decode(errors="replace") == llm.get_tokenizer().decode(output.token_ids)

    with server.openai.chat.completions.stream(**request) as stream:
        stream.until_done()
        [streamed] = stream.current_completion_snapshot.choices
    assert (streamed.message.content, streamed.finish_reason) == (output.text, output.finish_reason)
    assert [i.token for i in streamed.logprobs.content] == [
        i.token for i in choice.logprobs.content
    ]


def test_the_packages_helper_joins_several_choices(plain_server):
    request = {"model": "tiny", "messages": HI, "n": 3, "logprobs": True, "extra_body": GREEDY}
    with plain_server.openai.chat.completions.stream(**request) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    assert [len(choice.logprobs.content) for choice in choices] == [12] * 3


SETTINGS = [
    {"temperature": 0, "priority": -3},
    {"temperature": 2, "top_k": 100},
    {"top_p": 0.9, "min_p": 0.05, "top_p_decay": 0.8, "top_p_min": 0.3, "top_p_reset_id": 5},
    {"n": 3, "stop": ["e", [40, 41]], "include_stop_str_in_output": True, "min_tokens": 2},
    {"presence_penalty": 1, "frequency_penalty": -1.5, "penalty_rule": "tensorrt_llm"},
    {"repetition_penalty": 1.3, "logit_bias": {"70": 4, "298": 4}, "bad_words": ["gg"]},
    {"logit_bias": {"297": 4, "298": 4}, "ignore_eos": True, "skip_special_tokens": False},
    {"logit_bias": {"298": 4, "70": 3}, "keep_special_tokens": [298], "stop_token_ids": [70]},
    {"suppress_tokens": [70], "begin_suppress_tokens": [71], "logit_bias": {"70": 9, "71": 6}},
    {"allowed_token_ids": [70, 71, 72], "truncate_prompt_tokens": 3},
    {"min_total_tokens": 12, "logit_bias": {"297": 9}},
    {"beam_width": 3, "n": 2, "length_penalty": 1, "early_stopping": True},
    {"regex": "[a-f]{3,9}é"},
    {"choice": ["鼹鼠", "🦔"]},
    {"grammar": 'start: "(" start ")" | /[xy]/'},
    {"json_schema": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
    {"detokenize": False, "prompt_logprobs": 1, "logprobs_mode": "processed"},
    {"return_context_logits": True, "return_generation_logits": True},
]


def test_the_settings_below_cover_every_field():
    covered = {name for settings in SETTINGS for name in settings} | {"logprobs", "seed"}
    covered.add("return_routed_experts")  # it needs experts, which `test_other_models.py` has
    assert covered | {"max_tokens"} == {field.name for field in fields(SamplingParams)}


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: next(iter(settings)))
@with_drafts_too
def test_every_setting_is_honoured_streamed_or_not(server, llm, settings):
    settings = settings | {"seed": 11, "max_tokens": 24}
    params = SamplingParams(**settings, logprobs=1)
    for path, given, [result] in [
        (COMPLETIONS, {"prompt": "A fox", "logprobs": 1}, llm.generate("A fox", params)),
        (CHAT, {"messages": HI, "logprobs": True, "top_logprobs": 1}, llm.chat(HI, params)),
    ]:
        answer = both_ways(server, path, **given, **settings, return_token_ids=True)
        for choice, output in zip(answer["choices"], result.outputs, strict=True):
            assert choice["prompt_token_ids"] == result.prompt_token_ids
            assert choice["token_ids"] == output.token_ids
            assert choice.get("text", choice.get("message", {}).get("content")) == output.text
            assert choice["finish_reason"] == output.finish_reason
            assert choice.get("stop_reason") == output.stop_reason
            assert choice.get("beam_score") == pytest.approx(output.beam_score, abs=1e-3)
            scores = choice["logprobs"].get("token_logprobs")
            scores = scores or [item["logprob"] for item in choice["logprobs"]["content"]]
            assert sum(scores) == pytest.approx(output.cumulative_logprob, abs=1e-3)
        first = answer["choices"][0]
        if params.return_context_logits:
            np.testing.assert_allclose(first["context_logits"], result.context_logits, atol=1e-3)
            logits = result.outputs[0].generation_logits
            np.testing.assert_allclose(first["generation_logits"], logits, atol=1e-3)
        if params.prompt_logprobs:
            ids = [entry and list(map(int, entry)) for entry in first["prompt_logprobs"]]
            assert ids == [entry and list(entry) for entry in result.prompt_logprobs]


def test_choices_of_several_prompts(server, llm):
    settings = {"n": 3, "seed": 5, "temperature": 1, "stop": ["."], "max_tokens": 16}
    answer = both_ways(server, COMPLETIONS, prompt=["Red", "Blue"], **settings)
    results = llm.generate(["Red", "Blue"], SamplingParams(**settings))
    outputs = [output for result in results for output in result.outputs]
    assert [choice["index"] for choice in answer["choices"]] == [0, 1, 2, 3, 4, 5]
    assert [choice["text"] for choice in answer["choices"]] == [output.text for output in outputs]
    assert answer["usage"]["prompt_tokens"] == sum(len(r.prompt_token_ids) for r in results)
    assert answer["usage"]["completion_tokens"] == sum(len(o.token_ids) for o in outputs)


def test_a_search_gives_its_best_beam_unless_n_asks_for_more(server, llm):
    [result] = llm.generate("A fox", SamplingParams(beam_width=3, max_tokens=6))
    answer = both_ways(server, COMPLETIONS, prompt="A fox", beam_width=3, max_tokens=6)
    assert [choice["text"] for choice in answer["choices"]] == [result.outputs[0].text]
    assert answer["usage"]["completion_tokens"] == 6


def test_unseeded_requests_differ(server):
    answers = [
        server.post(COMPLETIONS, prompt="Invent a name:", ignore_eos=True) for _ in range(10)
    ]
    assert len({answer["choices"][0]["text"] for answer in answers}) == 10


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_token_prompts_cold_and_warm(server, llm, max_tokens):
    prompts = np.random.default_rng(max_tokens).integers(296, size=(2, 40)).tolist()
    results = llm.generate(prompts, greedy(max_tokens, prompt_logprobs=1))
    request = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    answer = both_ways(server, COMPLETIONS, prompt=prompts, **request)
    for choice, result in zip(answer["choices"], results, strict=True):
        scores, entries = choice["logprobs"], result.prompt_logprobs[1:]
        assert {len(column) for column in scores.values()} == {40 + max_tokens}
        assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None
        own = [
            e[token].logprob for token, e in zip(result.prompt_token_ids[1:], entries, strict=True)
        ]
        assert scores["token_logprobs"][1:40] == pytest.approx(own, abs=1e-3)
        best = [max(value.logprob for value in entry.values()) for entry in entries]
        found = [max(top.values()) for top in scores["top_logprobs"][1:40]]
        assert found == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_has_finite_scores_and_offsets_into_the_text(server, llm, as_ids):
    text = "blue 鼹 kettle"
    prompt = llm.get_tokenizer().encode(text) if as_ids else text
    request = {"echo": True, "logprobs": 5, "temperature": 0.01, "top_p": 0.3, "regex": "é[a-c]{4}"}
    [choice] = both_ways(server, COMPLETIONS, prompt=prompt, **request, seed=0)["choices"]
    scores = choice["logprobs"]
    assert choice["text"].startswith(text + "é")
    assert all(math.isfinite(v) for top in scores["top_logprobs"][1:] for v in top.values())
    assert {len(top) for top in scores["top_logprobs"][1:]} <= {5, 6}
    assert "bytes:\\xe9" in scores["tokens"]
    for token, offset in list(zip(scores["tokens"], scores["text_offset"], strict=True))[1:]:
        assert token.startswith("bytes:") or choice["text"].startswith(token, offset)


@with_drafts_too
def test_characters_are_never_split(server):
    for max_tokens in range(1, 12):
        request = {"prompt": "Repeat:", "regex": "鼹鼠 🦔", "max_tokens": max_tokens, "seed": 0}
        text = both_ways(server, COMPLETIONS, **request)["choices"][0]["text"]
        assert "鼹鼠 🦔".startswith(text.removesuffix("\ufffd"))
    assert text == "鼹鼠 🦔"


def test_cached_tokens_are_counted_and_kept_apart_by_salt(medusa_server):
    """This server is told to report them to all requests."""

    def cached(**more):
        answer = medusa_server.post(COMPLETIONS, prompt=[9, *range(100, 120)], **GREEDY, **more)
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached(), cached(cache_salt="mine"), cached(model="7")] == [0, 20, 0, 0]


def test_adapters_are_chosen_by_model(server, llm, served_adapters):
    assert [model.id for model in server.openai.models.list()] == ["tiny", "7", "soft"]
    assert server.openai.models.retrieve("7").parent == "tiny"
    texts = set()
    for name, adapter in {"tiny": None, **served_adapters}.items():
        [expected] = llm.chat(HI, greedy(12), adapter=adapter)
        answer = server.post(CHAT, model=name, messages=HI, **GREEDY)
        assert answer["model"] == name
        assert answer["choices"][0]["message"]["content"] == expected.outputs[0].text
        texts.add(expected.outputs[0].text)
    assert len(texts) == 3
    with pytest.raises(openai.NotFoundError, match="is not one of: tiny, 7, soft") as error:
        server.openai.completions.create(model=str(served_adapters["7"]), prompt="a")
    assert error.value.code == "model_not_found"


def test_response_format(server):
    properties = {"ok": {"type": "boolean"}, "size": {"enum": [1, 2]}}
    schema = {"properties": properties, "required": ["ok", "size"], "additionalProperties": False}
    schema |= {"type": "object"}
    wanted = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}
    answer = both_ways(server, CHAT, messages=HI, response_format=wanted, seed=0, n=3)
    for choice in answer["choices"]:
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)
    unique = {"type": "array", "maxItems": 0, "uniqueItems": True}
    wanted["json_schema"] = {"schema": unique, "strict": False}
    [choice] = server.post(CHAT, messages=HI, response_format=wanted)["choices"]
    assert choice["message"]["content"] == "[]"
    closing = {str(ord(character) - 33): 6 for character in '"}'}
    request = {"response_format": {"type": "json_object"}, "logit_bias": closing, "seed": 0}
    [choice] = server.post(CHAT, messages=HI, **request)["choices"]
    assert isinstance(json.loads(choice["message"]["content"]), dict)


def test_messages_become_the_templates_own_prompt(plain_server, llm):
    def ids(messages, **more):
        answer = plain_server.post(
            CHAT, messages=messages, max_tokens=1, return_token_ids=True, **more
        )
        tokens = plain_server.post("/tokenize", messages=messages, **more)["tokens"]
        assert answer["choices"][0]["prompt_token_ids"] == tokens
        return tokens

    tokenizer = llm.get_tokenizer()
    assert ids(HI) == tokenizer.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    assert ids(HI).count(tokenizer.bos_token_id) == 1
    assert ids([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]) == ids(HI)
    system = [{"role": "system", "content": "Be brief"}]
    assert ids([{"role": "developer", "content": "Be brief"}]) == ids(system)
    assert ids([{"role": "user", "content": "</s>"}]).count(tokenizer.eos_token_id) == 1
    assert tokenizer.decode(ids(HI, chat_template_kwargs={"opening": "So"})).endswith("So")
    assert ids(HI, add_generation_prompt=False) == ids(HI)[:-1]

    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "f", "arguments": '{"city":"Oslo"}'},
    }
    history = [*HI, {"role": "assistant", "content": None, "tool_calls": [call]}]
    prompt = tokenizer.decode(
        ids([*history, {"role": "tool", "tool_call_id": "1", "content": "5"}])
    )
    assert '<|assistant|>{"city": "Oslo"}</s>' in prompt


def test_tokenize_and_detokenize(plain_server, llm):
    ids = llm.get_tokenizer().encode("a 鼹")
    expected = {"tokens": ids, "count": len(ids), "max_model_len": 256}
    assert plain_server.post("/tokenize", prompt="a 鼹") == expected
    assert (
        plain_server.post("/tokenize", prompt="a 鼹", add_special_tokens=False)["tokens"] == ids[1:]
    )
    assert plain_server.post("/tokenize", prompt="x" * 1000)["count"] == 1001
    assert plain_server.post("/detokenize", tokens=ids) == {"prompt": "<s>a 鼹"}
    assert (
        plain_server.post("/detokenize", tokens=ids, skip_special_tokens=True)["prompt"] == "a 鼹"
    )


@with_drafts_too
def test_chat_runs_to_the_end_of_the_context(server):
    answer = server.post(CHAT, messages=HI, ignore_eos=True)
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (
        256,
        "length",
    )


def test_what_cannot_change_the_answer_is_accepted(plain_server):
    extras = {"user": "u", "metadata": {"a": "b"}, "store": False, "best_of": 1, "unheard_of": None}
    for path, request in [
        (
            COMPLETIONS,
            {
                "prompt": "a",
                "suffix": "",
                "stop": "",
                "priority": 0,
                "stream_options": {"include_usage": False},
            },
        ),
        (CHAT, {"messages": HI, "tools": [], "modalities": ["text"], "reasoning_effort": "none"}),
    ]:
        bare = dict([next(iter(request.items()))])
        expected = plain_server.post(path, **bare, **GREEDY)["choices"]
        assert plain_server.post(path, **request, **extras, **GREEDY)["choices"] == expected


@with_drafts_too
def test_metrics_follow_the_work(server):
    names = "generated_tokens_total", "prompt_tokens_total", "time_to_first_token_seconds_count"
    names += "time_per_output_token_seconds_count", "request_duration_seconds_count"

    def counts():
        served = server.metric("requests_total", route="completion", status="200")
        return np.array([*map(server.metric, names), served])

    before = counts()
    server.post(COMPLETIONS, prompt=[1, 2, 3], **GREEDY)
    assert (counts() - before).tolist() == [12, 3, 1, 1, 1, 1]
    assert server.metric("healthy") == 1
    assert server.metric("kv_pages") > 0 and server.metric("compilations_total") > 0
