"""`/v1/embeddings` and `/classify` on real servers."""

import base64

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxllm import PoolingParams
from tests.support.engines import REFERENCES
from tests.support.pooling import PROMPTS, with_texts_as_messages, write_pooling_model
from tests.support.servers import CHAT, COMPLETIONS, OTHER_KEY, SMALL_FLAGS, serving
from tests.support.tokenizers import write_tokenizer
from tests.support.waiting import eventually

EMBEDDINGS, CLASSIFY = "/v1/embeddings", "/classify"
MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def expected(llm, *arguments, **options):
    return [result.outputs.embedding for result in llm.embed(*arguments, **options)]


def embeddings(server, **body):
    return [item["embedding"] for item in server.post(EMBEDDINGS, **body)["data"]]


def test_the_sdk_takes_every_form_of_input(server, llm):
    for given in "Hello", ["Hello", "you"], PROMPTS[1], PROMPTS:
        answer = server.openai.embeddings.create(model="tiny", input=given, user="me")
        results = llm.embed(given)
        assert_close([d.embedding for d in answer.data], [r.outputs.embedding for r in results])
        assert [item.index for item in answer.data] == list(range(len(results)))
        count = sum(len(result.prompt_token_ids) for result in results)
        assert (answer.model, answer.usage.prompt_tokens) == ("tiny", count)
        assert answer.usage.total_tokens == count


def test_encodings_and_settings(server, llm, served_adapters):
    [floats] = embeddings(server, input="Hello", dimensions=5, encoding_format="float")
    [text] = embeddings(server, input="Hello", dimensions=5, encoding_format="base64")
    assert_close(np.frombuffer(base64.b64decode(text), "<f4"), floats)
    assert_close([floats], expected(llm, "Hello", PoolingParams(dimensions=5)))
    found = embeddings(server, input="x" * 400, truncate_prompt_tokens=-1, normalize=False)
    assert_close(found, expected(llm, [87] * 256, PoolingParams(normalize=False)))
    assert_close(embeddings(server, input="x", add_special_tokens=False), expected(llm, [87]))
    assert_close(embeddings(server, messages=MESSAGES), expected(llm, MESSAGES))
    for name, folder in served_adapters.items():
        found = embeddings(server, input="Hello", model=name)
        assert_close(found, expected(llm, "Hello", lora_request=folder))


def test_each_key_has_its_own_cache(server):
    body, other = (
        {"input": PROMPTS[1], "cache_salt": "pool"},
        {"authorization": f"Bearer {OTHER_KEY}"},
    )
    usages = [server.call(EMBEDDINGS, body, h).body["usage"] for h in (None, None, other)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 44, 0]
    assert "prompt_tokens_details" not in server.post(EMBEDDINGS, input=PROMPTS[1])["usage"]
    for path in EMBEDDINGS, CLASSIFY:
        assert server.call(path, body, {"authorization": "Bearer wrong"}).status == 401


def test_bad_requests(server):
    for body, field, cause in [
        ({}, "input", "must be a string"),
        ({"input": []}, "input", "must be a string"),
        ({"input": ["a", []]}, "input", "is empty"),
        ({"input": ["a", 5]}, "input", "must be an integer"),
        ({"input": [320]}, "input", "from 0 to 319"),
        ({"input": ["a", "x" * 256]}, "input", "input[1] has 257 tokens. This model's maximum"),
        ({"input": "x" * 2**23}, "input", "limit of 4194304 characters"),
        ({"input": ["a"] * 1025}, "input", "the limit is 1024"),
        ({"input": "a", "messages": MESSAGES}, "input", "exclude each other"),
        ({"input": "a", "dimensions": 65}, "dimensions", "from 1 to 64"),
        ({"input": "a", "dimensions": "8"}, "dimensions", "must be an integer"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format", "float, base64"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype", "not supported"),
        ({"input": "a", "user": "u" * 5000}, "user", "limit of 4096"),
    ]:
        answer = server.call(EMBEDDINGS, body)
        assert (answer.status, answer.body["error"]["param"]) == (400, field), answer.text
        assert cause in answer.body["error"]["message"]
    assert server.call(EMBEDDINGS, {"input": "a", "model": "other"}).status == 404
    answer = server.call(CLASSIFY, {"input": "a"})
    assert answer.status == 400 and "no score head" in answer.text


def test_hanging_up_aborts_the_rest(server):
    before = server.metric("prompt_tokens_total")
    prompts = [[i % 256, i // 256, *PROMPTS[4][2:]] for i in range(1000)]
    connection = server.open(EMBEDDINGS, {"input": prompts})
    eventually(lambda: server.metric("prompt_tokens_total") > before, "the first result")
    connection.close()
    server.wait_until_idle()
    assert server.metric("prompt_tokens_total") - before < 256 * len(prompts)


@pytest.mark.slow
def test_an_embedding_model(tmp_path):
    name = "qwen3 embedding"
    hidden = load_file(REFERENCES / "pooling.safetensors")[name][:3]
    folder = with_texts_as_messages(write_tokenizer(write_pooling_model(tmp_path, name)))
    with serving(folder, *SMALL_FLAGS, "--task=embed") as server:
        unit = hidden / np.linalg.norm(hidden, axis=1, keepdims=True)
        assert_close(embeddings(server, input=PROMPTS[:3]), unit)
        assert_close(embeddings(server, input="Hi"), embeddings(server, messages=MESSAGES[:1]))
        answer = server.call(COMPLETIONS, {"prompt": "a"})
        assert answer.status == 400 and "/v1/embeddings" in answer.text


@pytest.mark.slow
def test_a_classifier(tmp_path):
    name = "llama labels"
    logits = load_file(REFERENCES / "pooling.safetensors")[name]
    folder = write_tokenizer(write_pooling_model(tmp_path, name))
    with serving(folder, *SMALL_FLAGS, "--runner=pooling", "--convert=classify") as server:
        data = server.post(CLASSIFY, input=PROMPTS)["data"]
        assert_close([item["logits"] for item in data], logits)
        assert_close([i["probs"] for i in data], np.exp(logits) / np.exp(logits).sum(1)[:, None])
        names = [["bad", "fair", "good"][best] for best in logits.argmax(1)]
        assert [(item["label"], item["num_classes"]) for item in data] == [(n, 3) for n in names]

        [chat] = server.post(CLASSIFY, messages=MESSAGES, use_activation=False)["data"]
        [text] = server.post(CLASSIFY, input="<s><|user|>Hi</s><|assistant|>Hello</s>")["data"]
        assert_close(chat["probs"], text["logits"])

        for path, body in [
            (COMPLETIONS, {"prompt": "a"}),
            (CHAT, {"messages": MESSAGES, "stream": True}),
            (EMBEDDINGS, {"input": "a"}),
        ]:
            answer = server.call(path, body)
            assert answer.status == 400 and "is a classifier" in answer.text
        assert "Traceback" not in server.log
