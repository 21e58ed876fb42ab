"""Embeddings and classifiers' scores, against what `transformers` computed."""

import asyncio
import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import processors

from jaxllm import (
    LLM,
    AsyncLLM,
    ConfigError,
    EngineError,
    NGram,
    PoolingParams,
    RequestError,
    load_model,
    save_model,
)
from tests.support.commands import run
from tests.support.engines import REFERENCES, SMALL, assert_same, distance, greedy, wait_until_idle
from tests.support.pooling import (
    CLASSIFIERS,
    EMBEDDERS,
    PROMPTS,
    with_texts_as_messages,
    write_embedding_lora,
    write_modules,
    write_pooling_model,
)
from tests.support.tokenizers import byte_level, write_tokenizer
from tests.support.waiting import eventually

RECORDED = load_file(REFERENCES / "pooling.safetensors")
QWEN, REWARD, LABELS = "qwen3 embedding", "qwen3 reward", "llama labels"
RAW = PoolingParams(use_activation=False)
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
START, END = 296, 297


def ends_each_text():
    tokenizer, special = byte_level(), [("<s>", START), ("</s>", END)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=special)
    return tokenizer


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pooling")
    names = EMBEDDERS | CLASSIFIERS
    return {n: write_tokenizer(write_pooling_model(root / n, n), ends_each_text) for n in names}


@pytest.fixture(scope="module")
def embedder(folders):
    with LLM(folders[QWEN], runner="pooling", convert="embed", **SMALL) as llm:
        yield llm


@pytest.fixture(scope="module")
def reward_model(folders):
    with LLM(folders[REWARD], task="classify", **SMALL) as llm:
        yield llm


def vectors(results):
    return np.array([result.outputs.embedding for result in results])


def raw_values(llm, name, prompts=PROMPTS, **options):
    """Returns the hidden states or the logits, and how many tokens were cached."""
    if name in EMBEDDERS:
        values = vectors(results := llm.embed(prompts, RAW, **options))
    else:
        results = llm.classify(prompts, **options)
        values = np.array([result.outputs.logits for result in results])
    return values, sum(result.num_cached_tokens for result in results)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in (QWEN, REWARD, LABELS) else pytest.mark.slow)
        for name in EMBEDDERS | CLASSIFIERS
    ],
)
def test_batched_chunked_and_cached(name, folders):
    with LLM(folders[name], **SMALL) as llm:
        first, _ = raw_values(llm, name)
        assert llm.stats().num_steps > 256 // SMALL["max_num_batched_tokens"]
        again, num_cached = raw_values(llm, name)
        assert num_cached >= 252 and llm.stats().num_generated_tokens == 0
        wait_until_idle(llm)
    assert_close(first, RECORDED[name])
    assert_close(again, RECORDED[name])


def test_many_whole_prompts_in_one_step(folders):
    options = {"max_num_seqs": 128, "max_num_batched_tokens": 1024, "kv_cache_tokens": 4096}
    order = [0, 3] * 40 + [1, 2, 4]
    with LLM(folders[QWEN], enable_prefix_caching=False, **options) as llm:
        found, _ = raw_values(llm, QWEN, [PROMPTS[i] for i in order])
        assert llm.stats().num_steps == 1
    assert_close(found, RECORDED[QWEN][order])


def test_embeddings_are_cut_and_then_normalised(embedder):
    assert_close(vectors(embedder.embed(PROMPTS)), unit(RECORDED[QWEN]))
    each = [PoolingParams(dimensions=8), PoolingParams(dimensions=3, normalize=False)]
    short, raw = embedder.embed(PROMPTS[:2], each)
    assert_close(short.outputs.embedding, unit(RECORDED[QWEN][0, :8]))
    assert_close(raw.outputs.embedding, RECORDED[QWEN][1, :3])


def test_a_text_gets_its_end_token_and_one_start_token(embedder):
    plain, started = embedder.embed(["x", "<s>x"], request_id=["a", "b"])
    assert plain.prompt_token_ids == started.prompt_token_ids == [START, 87, END]
    assert (plain.request_id, plain.outputs.hidden_size) == ("a", 64)
    [cut] = embedder.embed("<s>" + "x" * 300, truncate_prompt_tokens=-1)
    assert cut.prompt_token_ids == [87] * 255 + [END]
    [cut] = embedder.embed([[9, 9, *PROMPTS[1]]], PoolingParams(truncate_prompt_tokens=45))
    assert_close(cut.outputs.embedding, unit(RECORDED[QWEN][1]))


def test_qwens_tokenizer_keeps_the_end_token_that_its_file_appends(tmp_path):
    tokenizer, folder = byte_level(), write_pooling_model(tmp_path, QWEN)
    ending = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", END)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), ending])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "Qwen2Tokenizer", "add_bos_token": False, "bos_token": None}
    settings |= {"eos_token": "<|user|>", "pad_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with LLM(folder, **SMALL) as llm:
        assert llm.embed("x")[0].prompt_token_ids == [87, END]


def test_a_checkpoint_may_ask_for_texts_as_messages(tmp_path):
    folder = with_texts_as_messages(write_tokenizer(write_pooling_model(tmp_path, QWEN)))
    with LLM(folder, **SMALL) as llm:
        results = llm.embed(["x", {"prompt": "x", "cache_salt": "s"}, [87]])
    assert [r.prompt_token_ids for r in results] == [[START, 298, 87, END]] * 2 + [[87]]


def test_probabilities(reward_model, folders, tmp_path):
    rewards, logits = RECORDED[REWARD], RECORDED[LABELS]
    found = [result.outputs.probs for result in reward_model.classify(PROMPTS)]
    assert_close(found, 1 / (1 + np.exp(-rewards)))
    assert_close([result.outputs.probs for result in reward_model.classify(PROMPTS, RAW)], rewards)
    for problem, expected in [
        (None, np.exp(logits) / np.exp(logits).sum(1, keepdims=True)),
        ("multi_label_classification", 1 / (1 + np.exp(-logits))),
        ("regression", logits),
    ]:
        with LLM(write_pooling_model(tmp_path, LABELS, problem_type=problem), **SMALL) as llm:
            outputs = [result.outputs for result in llm.classify(PROMPTS[:3])]
        assert_close([output.probs for output in outputs], expected[:3])
        names = [["bad", "fair", "good"][best] for best in logits[:3].argmax(1)]
        assert [(o.label, o.num_classes) for o in outputs] == [(name, 3) for name in names]


def test_a_conversation_is_scored_as_its_template_writes_it(reward_model):
    ids = reward_model.get_tokenizer().apply_chat_template(CHAT)["input_ids"]
    [one] = reward_model.classify(CHAT)
    other, chat, plain = reward_model.classify([CHAT[:1], CHAT, ids])
    assert one.prompt_token_ids == chat.prompt_token_ids == ids
    assert_close([one.outputs.logits, chat.outputs.logits], [plain.outputs.logits] * 2)
    assert other.outputs.logits != one.outputs.logits
    [opened] = reward_model.classify(CHAT, chat_template_kwargs={"add_generation_prompt": True})
    assert opened.prompt_token_ids == [*ids, 299]


def test_async(folders):
    async def main():
        async with AsyncLLM(folders[QWEN], **SMALL) as a, AsyncLLM(folders[REWARD], **SMALL) as b:
            return await asyncio.gather(a.embed(PROMPTS[:3], RAW), b.classify(PROMPTS[:3]))

    embedded, scored = asyncio.run(main())
    assert_close(vectors(embedded), RECORDED[QWEN][:3])
    assert_close([result.outputs.logits for result in scored], RECORDED[REWARD][:3])


def test_an_adapter_of_a_bare_decoder(embedder, tmp_path):
    adapters = [write_embedding_lora(tmp_path)] * 5 + [None] * 5
    found, _ = raw_values(embedder, QWEN, PROMPTS * 2, lora_request=adapters)
    assert_close(found, np.vstack([RECORDED[f"{QWEN}, LoRA"], RECORDED[QWEN]]))


@pytest.mark.parametrize("drafter", [None, pytest.param(NGram(), marks=pytest.mark.slow)])
def test_beside_generation_in_a_pool_that_forces_preemption(drafter, llm, tiny_folder):
    prompts, params = [[i + 1] * 3 for i in range(3)], greedy(200, prompt_logprobs=1)
    lengths = 9, 20, 30, 40, 60, 90, 150, 255
    texts = [[i + 9, *PROMPTS[4][:length]] for i, length in enumerate(lengths)]
    options = SMALL | {"kv_cache_tokens": 256, "drafter": drafter}
    with LLM(tiny_folder, **options) as small, ThreadPoolExecutor(2) as threads:
        small.pause()
        generated = threads.submit(small.generate, prompts, params)
        eventually(lambda: small.stats().num_waiting == 3, "the prompts to arrive")
        embedded = threads.submit(small.embed, texts, RAW)
        eventually(lambda: small.stats().num_waiting == 11, "the texts to arrive")
        small.resume()
        assert_same(generated.result(), llm.generate(prompts, params))
        found = vectors(embedded.result())
        assert small.stats().num_preemptions > 0
    padded = np.array([text + [0] * (256 - len(text)) for text in texts])
    hidden = np.asarray(load_model(tiny_folder).hidden_states(padded))
    assert_close(found, hidden[range(8), [len(text) - 1 for text in texts]])


@pytest.mark.parametrize("num_chunks", [2, 3], ids=["before its token", "after its token"])
def test_a_prompt_that_loses_its_kv_midway(num_chunks, reward_model, monkeypatch):
    loop = reward_model._engine.replicas.threads[0].loop
    step, counter, before = loop.step, itertools.count(1), reward_model.stats().num_steps

    def interrupted():
        step()
        if next(counter) == num_chunks:
            loop.flush()
            loop.reset_prefix_cache(recompute=True)

    reward_model.reset_prefix_cache()
    monkeypatch.setattr(loop, "step", interrupted)
    assert_close(raw_values(reward_model, REWARD, PROMPTS[2:3])[0], RECORDED[REWARD][2:3])
    assert reward_model.stats().num_steps - before == num_chunks + 4


@pytest.mark.slow
@pytest.mark.parametrize("name", [QWEN, LABELS])
def test_sharded(name, folders):
    with LLM(folders[name], tensor_parallel_size=4, **SMALL) as llm:
        assert_close(raw_values(llm, name)[0], RECORDED[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", [QWEN, LABELS])
def test_quantised_and_converted(name, folders, tmp_path):
    run("convert", folders[name], tmp_path / "out", "--quantization=int8")
    with LLM(folders[name], quantization="int8", **SMALL) as a, LLM(tmp_path / "out", **SMALL) as b:
        found = raw_values(a, name)[0]
        assert_close(raw_values(b, name)[0], found)
    assert 1e-4 < distance(found, RECORDED[name]) < 0.05


@pytest.mark.parametrize("name", [QWEN, REWARD])
def test_trained_saved_and_updated(name, folders, tmp_path):
    model = load_model(folders[name])
    with pytest.raises(ValueError, match="no LM head"):
        model(np.arange(3))
    model.norm.weight[...] *= 2
    save_model(model, tmp_path / "saved", config={"note": 1})
    saved, original = (
        load_file(f / "model.safetensors") for f in (tmp_path / "saved", folders[name])
    )
    assert saved.keys() == original.keys()
    for source in model, tmp_path / "saved":
        with LLM(source, **SMALL) as llm:
            assert_close(raw_values(llm, name, PROMPTS[:3])[0] / 2, RECORDED[name][:3])
            llm.update_weights(original)
            assert_close(raw_values(llm, name, PROMPTS[:3])[0], RECORDED[name][:3])


def test_a_language_model_with_a_pooling_still_generates(llm, tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "both")
    write_modules(folder, pooling={"pooling_mode": "mean"})
    with LLM(folder, **SMALL) as both:
        assert_same(both.generate("Hi", greedy(4)), llm.generate("Hi", greedy(4)))
        with pytest.raises(RequestError, match=r"here: 1_Pooling/config\.json: the pooling mode"):
            both.embed("Hi")


def test_bad_requests(embedder, reward_model, llm):
    for call, cause in [
        (lambda: embedder.generate("a"), r"no LM head.*embed\(\)"),
        (lambda: reward_model.chat(CHAT), r"no LM head.*classify\(\)"),
        (lambda: reward_model.embed("a"), "is a classifier"),
        (lambda: embedder.classify("a"), "no score head"),
        (lambda: llm.classify("a"), "no score head"),
        (lambda: embedder.embed([[1], [1] * 257]), r"prompts\[1\]: prompt has 257 tokens\. This"),
        (lambda: embedder.embed([[1], []]), "is empty"),
        (lambda: embedder.embed([320]), "from 0 to 319"),
        (lambda: embedder.embed("a", greedy(1)), "must be a PoolingParams"),
        (lambda: embedder.embed("a", [RAW] * 2), "2 entries for 1 prompts"),
        (lambda: embedder.embed("a", PoolingParams(dimensions=65)), "dimensions.*1 to 64"),
        (lambda: embedder.embed("a", chat_template_kwargs={"a": 1}), "need a conversation"),
        (lambda: reward_model.classify("a", PoolingParams(dimensions=1)), "only to embeddings"),
        (lambda: PoolingParams(dimensions=0), "dimensions must be at least 1"),
        (lambda: PoolingParams(truncate_prompt_tokens=0), "-1, or at least 1"),
        (lambda: PoolingParams(normalize=True, use_activation=False), "contradict"),
    ]:
        with pytest.raises(RequestError, match=cause):
            call()
    with pytest.raises(ConfigError, match=r"task is not supported.*pooler_config is not"):
        LLM("unread", task="reward", pooler_config={"pooling_type": "MEAN"})
    assert "task is not supported" in run("generate", "unread", "a", "--task=reward", status=2).err


def test_an_overflow_fails_only_its_own_call(tmp_path):
    tensors = load_file(path := write_pooling_model(tmp_path, QWEN) / "model.safetensors")
    tensors["embed_tokens.weight"][5] = np.inf
    save_file(tensors, path)
    with LLM(tmp_path, **SMALL) as llm:
        with pytest.raises(EngineError, match="not finite"):
            llm.embed([*PROMPTS[1], 5])
        assert_close(raw_values(llm, QWEN, PROMPTS[:2])[0], RECORDED[QWEN][:2])


def test_an_abort_fails_only_its_own_call(embedder):
    embedder.pause()
    with ThreadPoolExecutor(2) as threads:
        lost, kept = (threads.submit(embedder.embed, PROMPTS[1], RAW, request_id=i) for i in "ab")
        eventually(lambda: embedder.stats().num_waiting == 2, "both to arrive")
        embedder.abort("a")
        embedder.resume()
        with pytest.raises(EngineError, match="request a was aborted"):
            lost.result()
        assert_close(vectors(kept.result()), RECORDED[QWEN][1:2])
