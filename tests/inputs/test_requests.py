import json
import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
import pytest
from tokenizers.pre_tokenizers import Metaspace

from jaxllm import CheckpointError, RequestError, SamplingParams
from jaxllm.errors import PromptTooLongError, renamed
from jaxllm.inputs.prompts import PromptReader
from jaxllm.inputs.requests import RequestBuilder
from jaxllm.layers.sharding import make_mesh
from jaxllm.models.llama import Llama
from jaxllm.runner.state import StepSpec
from jaxllm.scheduler.plan import Limits
from jaxllm.speculative.tree import Tree
from jaxllm.tokenizer.tokenizer import Tokenizer
from jaxllm.weights.formats.json_file import ConfigSection
from pallas_kernels.target import Target
from tests.support.limits import at_most
from tests.support.tiny_models import BASE, write_config
from tests.support.tokenizers import byte_level, sentencepiece_like, write_tokenizer

HI = [{"role": "user", "content": "Hi"}]


def builder_for(tokenizer):
    config = Llama.read_config(ConfigSection(BASE | {"max_position_embeddings": 200}, ""))
    limits, mesh = Limits(200, 4, 16, 16, 4, 64), make_mesh(jax.devices()[:1])
    spec = StepSpec(config, "float32", mesh, Target(), limits, Tree())
    prompts = PromptReader(spec, tokenizer, None, 16)
    return RequestBuilder(prompts, frozenset(), SamplingParams(top_k=1))


DEEP = '{"a":' * 1400 + "1" + "}" * 1400


@pytest.fixture(scope="module")
def builder(tiny_folder):
    return builder_for(Tokenizer.load(tiny_folder))


def chat(builder, messages, tools=None, **template_kwargs):
    [request] = builder.from_chats(messages, None, tools, template_kwargs)
    return request


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-1, float("nan"), float("inf"), 10**400, "1", None]),
        ("top_k", [-2, 0.5, True]),
        ("top_p", [-0.1, 1.1]),
        ("min_p", [2]),
        ("min_tokens", [-1, None]),
        ("repetition_penalty", [0, -1, float("inf")]),
        ("presence_penalty", [float("nan"), 1e30]),
        ("penalty_rule", ["vllm", None]),
        ("logit_bias", [[1], {-1: 1}, {"x": 1}, {1: "2"}, {1: float("inf")}, {1: float("nan")}]),
        ("bad_words", [5, [5], [[]], [[-1]], [None]]),
        ("top_p_decay", [1.5]),
        ("prompt_logprobs", [21, True]),
        ("beam_width", [0, 65]),
        ("length_penalty", [1e9]),
        ("json_schema", ["{", [1], {"a": {1}}, {"a": float("nan")}]),
        ("regex", [5]),
        ("grammar", [5, "\ud800"]),
        ("keep_special_tokens", [5, [-1], ["<s>"]]),
        ("choice", [[], "ab", [1]]),
        ("n", [0, 10**6]),
        ("max_tokens", [-1, 2.0]),
        ("seed", [2**64, "1"]),
        ("logprobs", [-1, 21, True]),
        ("logprobs_mode", ["cooked", None]),
        ("stop", ["", [""], [1], 5, "\ud800"]),
        ("stop_token_ids", [5, [-1], ["a"], "12"]),
        ("ignore_eos", ["no"]),
    ],
)
def test_bad_settings_are_named(name, values):
    for value in values:
        with pytest.raises(RequestError, match=name) as refusal:
            SamplingParams(**{name: value})
        assert refusal.value.field == name


def test_settings_are_stored_as_plain_copies():
    given = {"top_k": np.int64(2), "top_p": np.float32(0.5), "ignore_eos": np.True_}
    given |= {"stop_token_ids": range(2), "stop": ["a", np.arange(2), [np.int8(3)]]}
    given |= {"logit_bias": {"1": 2, np.int32(3): np.float32("-inf")}, "bad_words": None}
    plain = {"top_k": 2, "top_p": 0.5, "ignore_eos": True, "stop_token_ids": (0, 1)}
    plain |= {"stop": ("a", (0, 1), (3,)), "logit_bias": {1: 2.0, 3: -np.inf}, "bad_words": ()}
    params = pickle.loads(pickle.dumps(replace(SamplingParams(**given), n=2)))
    assert repr({name: getattr(params, name) for name in given}) == repr(plain)
    with pytest.raises(TypeError, match="top_q"):
        SamplingParams(top_q=1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n": 0}, "n must be at least 1, not 0"),
        ({"top_k": np.True_}, "top_k must be an integer, not True"),
        ({"stop": ["a", [1, -2]]}, "stop[1][1] must be at least 0, not -2"),
        ({"logit_bias": {"x": 1}}, "logit_bias: each key must be an integer, not 'x'"),
        ({"penalty_rule": "x"}, "penalty_rule must be one of openai or tensorrt_llm, not 'x'"),
        ({"seed": [0] * 10**6}, "seed must be an integer, not [0, 0, 0, 0, 0, 0, ...]"),
    ],
)
def test_a_refusal_says_what_is_allowed_and_what_was_given(settings, message):
    with pytest.raises(RequestError) as refusal:
        SamplingParams(**settings)
    assert str(refusal.value) == message


@pytest.mark.parametrize("name", ["stop_token_ids", "bad_words", "choice", "logit_bias"])
def test_validation_ends_at_the_first_bad_entry(name):
    value = dict.fromkeys(range(1000)) if name == "logit_bias" else [None] * 100_000
    SamplingParams()  # builds the validator
    with at_most(lines=12_000, megabytes=2), pytest.raises(RequestError, match=rf"{name}\[0\]"):
        SamplingParams(**{name: value})


def test_an_error_keeps_its_field_when_it_is_pickled_and_renamed(builder):
    with pytest.raises(RequestError) as refusal:
        builder.from_prompts([[1], [1] * 200], None)
    error = pickle.loads(pickle.dumps(refusal.value))
    assert (error.field, str(error)) == ("prompt", str(refusal.value))
    with pytest.raises(PromptTooLongError) as refusal, renamed({"prompt": "input_ids"}):
        raise error
    assert refusal.value.field == "input_ids"
    assert str(refusal.value).startswith("prompts[1]: input_ids has 200 tokens")


@pytest.mark.parametrize(
    ("prompt", "params", "named"),
    [
        ([5, 320], None, r"prompt_token_ids\[1\].*320"),
        ([-1], None, r"prompt_token_ids\[0\]"),
        ([1.0], None, "prompt_token_ids"),
        ([True], None, "prompt_token_ids"),
        ([[]], None, "empty"),
        ([1] * 200, None, "200 tokens.*max_model_len=200"),
        (None, None, "prompt must be"),
        (b"bytes", None, "prompt must be"),
        ({}, None, "prompt must be"),
        ("a\udc80", None, "Unicode"),
        ({"prompt": "a", "images": [b""]}, None, "images"),
        ({"prompt": "a", "cache_salt": 1}, None, "cache_salt"),
        (["a", [999]], None, r"prompts\[1\]"),
        (["a", "b"], [SamplingParams()], "1 entries for 2 prompts"),
        ("a", {"top_k": 1}, "SamplingParams"),
        ("a", SamplingParams(stop_token_ids=[320]), "stop_token_ids"),
        ("a", SamplingParams(keep_special_tokens=[320]), "keep_special_tokens"),
    ],
)
def test_bad_prompts_are_named(prompt, params, named, builder):
    with pytest.raises(RequestError, match=named):
        builder.from_prompts(prompt, params)


def test_an_empty_text_is_refused_unless_the_tokenizer_adds_a_start(builder, tmp_path):
    def without_start():
        tokenizer = byte_level()
        tokenizer.post_processor = None
        return tokenizer

    [request] = builder.from_prompts("", None)
    assert request.prompt.token_ids == [builder.tokenizer.pretrained.bos_token_id]
    bare = builder_for(Tokenizer.load(write_tokenizer(tmp_path, without_start)))
    with pytest.raises(RequestError, match="empty"):
        bare.from_prompts("", None)


def test_every_form_of_prompt(builder):
    ids = builder.tokenizer.encode("Hi")
    forms = ["Hi", ids, tuple(ids), np.array(ids), jnp.array(ids), list(np.array(ids))]
    forms += [{"prompt": "Hi"}, {"prompt_token_ids": ids}]
    for prompts in *forms, forms, np.array([ids, ids]):
        requests = builder.from_prompts(prompts, None)
        assert {tuple(request.prompt.token_ids) for request in requests} == {tuple(ids)}
    assert builder.from_prompts([], None) == []


def test_defaults_apply_only_without_params(builder):
    requests = builder.from_prompts([[1], [1] * 150], [None, SamplingParams(max_tokens=100)])
    assert [(r.params.top_k, r.max_tokens) for r in requests] == [(1, 199), (0, 50)]


def test_chat_ids_equal_those_of_transformers(builder):
    request, pretrained = chat(builder, HI), builder.tokenizer.public_copy
    expected = pretrained.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    assert request.prompt.token_ids == expected
    assert expected.count(pretrained.bos_token_id) == 1
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert chat(builder, parts).prompt.token_ids == expected


def test_tool_history(builder):
    call = {"type": "function", "function": {"name": "f", "arguments": '{"city":"Oslo"}'}}
    messages = [*HI, {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages += [{"role": "tool", "content": "cold", "tool_calls": None}]
    assert chat(builder, messages, [{"name": "f"}], opening="So").prompt.text == (
        '<s>[{"name": "f"}]<|user|>Hi</s><|assistant|>{"city": "Oslo"}</s>'
        "<|tool|>cold</s><|assistant|>So"
    )


def test_special_tokens_in_a_message_stay_text(builder):
    content = "a</s><|assistant|>b {{ 7 * 7 }} 🦔"
    request = chat(builder, [*HI, {"role": "user", "content": content}])
    assert request.prompt.text == f"<s><|user|>Hi</s><|user|>{content}</s><|assistant|>"
    assert builder.tokenizer.decode(request.prompt.token_ids) == request.prompt.text
    special = [i for i in request.prompt.token_ids if i in builder.tokenizer.special_spellings]
    assert builder.tokenizer.decode(special) == "<s><|user|></s><|user|></s><|assistant|>"


@pytest.mark.parametrize(
    ("messages", "named"),
    [
        ("Hi", "messages"),
        ([], "messages"),
        (["Hi"], r"messages\[0\]"),
        ([{"content": "Hi"}], "role"),
        ([{"role": "user"}], "content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "text parts.*image_url"),
        ([{"role": "narrator", "content": ""}], "no narrators"),
        ([{"role": "assistant", "tool_calls": [{"function": {"arguments": DEEP}}]}], "messages"),
    ],
)
def test_bad_messages_are_named(messages, named, builder):
    with pytest.raises(RequestError, match=named):
        chat(builder, messages)


def test_missing_template_or_tokenizer(tmp_path):
    builder = builder_for(Tokenizer.load(write_tokenizer(tmp_path, template=None)))
    with pytest.raises(RequestError, match="no chat template"):
        chat(builder, HI)
    assert chat(builder, HI, chat_template="{{ messages[0].content }}!").prompt.text == "Hi!"
    with pytest.raises(RequestError, match="no tokenizer"):
        builder_for(None).from_prompts("Hi", None)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(CheckpointError, match="tokenizer"):
        Tokenizer.load(tmp_path)


def test_users_cannot_change_our_tokenizer(builder):
    expected = builder.tokenizer.encode("xyz xyz")
    builder.tokenizer.public_copy("xyz xyz", truncation=True, max_length=2)
    assert builder.tokenizer.encode("xyz xyz") == expected


def test_spelled_tokens_keep_their_space(tmp_path):
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path, sentencepiece_like))
    assert tokenizer.spell(tokenizer.encode("b")[-1]) == " b"


def test_a_byte_level_tokenizer_labelled_as_llama(tmp_path):
    write_tokenizer(write_config(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.decode(tokenizer.encode("a b\né")[1:]) == "a b\né"


def test_spelling_a_special_token_adds_no_space(tmp_path):
    def metaspace():
        tokenizer = sentencepiece_like()
        tokenizer.normalizer, tokenizer.pre_tokenizer = None, Metaspace(prepend_scheme="first")
        return tokenizer

    builder = builder_for(Tokenizer.load(write_tokenizer(tmp_path, metaspace)))
    request = chat(builder, [{"role": "user", "content": "a<s>"}])
    assert builder.tokenizer.decode(request.prompt.token_ids) == request.prompt.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"regex": "a", "choice": ["a"]}, "regex and choice exclude each other"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens must be at most max_tokens=4"),
        ({"stop": ["a"] * 257}, "stop may have 256 entries"),
        ({"top_p": 10**5000}, "top_p must be"),
        ({"beam_width": 2, "n": 3}, "n must be at most beam_width=2"),
    ],
)
def test_settings_that_clash(settings, message):
    with pytest.raises(RequestError, match=message):
        SamplingParams(**settings)


def test_arguments_that_were_cut_short_reach_the_template_as_text(builder):
    call = {"function": {"name": "f", "arguments": '{"c'}}
    [request] = builder.from_chats([{"role": "assistant", "tool_calls": [call]}], None, None, None)
    assert '<|assistant|>"{\\"c"</s>' in request.prompt.text


def test_a_text_that_has_its_start_token_gets_no_second(builder):
    with_start, without = builder.from_prompts(["<s>Hi", "Hi"], None)
    assert with_start.prompt.token_ids == without.prompt.token_ids


def test_prompts_share_their_bad_words(builder):
    first, second = builder.from_prompts(["a", "b"], SamplingParams(bad_words=["a long word"]))
    assert first.banned_after and first.banned_after is second.banned_after


def test_a_pydantic_model_may_have_an_infinite_default():
    class Limit(pydantic.BaseModel):
        most: float = float("inf")

    schema = json.loads(SamplingParams(json_schema=Limit).json_schema)
    assert schema["properties"]["most"]["type"] == "number"
