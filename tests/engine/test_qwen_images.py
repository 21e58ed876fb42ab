"""Images in Qwen3-VL and Qwen3.5, where a token's position differs from its place in the cache."""

from types import SimpleNamespace

import numpy as np
import pytest

from jaxllm import LLM, CheckpointError, RequestError, load_model
from jaxllm.inputs.images.qwen import _bucket
from tests.support.commands import run
from tests.support.drafters import Oracle, llm_with_drafter
from tests.support.engines import SMALL, assert_equals_recording, assert_same, compilations, greedy
from tests.support.marks import slow_but_for
from tests.support.qwen_vision import MODELS, PLACE, chats, write_qwen_vision_model
from tests.support.vision import IMAGE_ID, picture, recorded

# The recordings choose among the text's tokens.
PARAMS = greedy(12, logprobs=20, logit_bias=dict.fromkeys(range(IMAGE_ID, 320), -100))


def records(name):
    return [recorded(f"{name} {index}") for index in range(len(chats()))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_qwen_vision_model(tmp_path_factory.mktemp("qwen"), "qwen3-vl")


@pytest.fixture(scope="module")
def engine(folder):
    with LLM(folder, dtype="float32", **SMALL) as llm:
        yield llm


@pytest.mark.parametrize("name", slow_but_for(["qwen3.5"], MODELS))
def test_crowded_chunked_cached_drafted_preempted_and_sharded(name, tmp_path):
    expected, folder = records(name) * 2, write_qwen_vision_model(tmp_path, name)
    known = [
        SimpleNamespace(
            prompt_token_ids=r["prompt"], outputs=[SimpleNamespace(token_ids=r["tokens"])]
        )
        for r in expected
    ]
    options = SMALL | {"kv_cache_tokens": 108, "tensor_parallel_size": 1 + ("moe" in name)}
    with llm_with_drafter(folder, Oracle.knowing(known), dtype="float32", **options) as llm:
        order = 1, 2, 1, 0, 0, 2
        results = llm.chat([chats()[i] for i in order], PARAMS)
        assert_equals_recording(results, [expected[i] for i in order])
        stats = llm.stats()
        assert stats.num_accepted_tokens and stats.num_preemptions
        assert results[4].num_cached_tokens > 16  # its hit ends within the image, or after it
        llm.update_weights(load_model(folder, tensor_parallel_size=options["tensor_parallel_size"]))
        llm.update_weights(folder)
        assert_equals_recording(llm.chat(chats()[:1], PARAMS), expected[:1])


@pytest.mark.gpu
def test_tiny_model_on_gpu(engine):
    assert_equals_recording(engine.chat(chats()[1], PARAMS), records("qwen3-vl")[1:2])


def test_beams_and_other_embeddings_after_an_image(engine):
    """A table's rows have no features for DeepStack, whatever an image has left in the buffer."""
    table = np.random.default_rng(0).standard_normal((20, 64), np.float32)
    plain = {"prompt_token_ids": list(range(320, 340)), "prompt_table": table}
    before = engine.generate(plain | {"cache_salt": "a"}, PARAMS)
    [result] = engine.chat(chats()[1], greedy(4, beam_width=2, logprobs=0))
    assert_same(engine.generate(plain | {"cache_salt": "b"}, PARAMS), before)

    images = [part["image"] for m in chats()[1] for part in m["content"] if "image" in part]
    for beam in result.outputs:
        prompt = {"prompt_token_ids": result.prompt_token_ids + beam.token_ids, "images": images}
        [scored] = engine.generate(prompt, greedy(0, prompt_logprobs=0))
        total = sum(
            entry[t].logprob
            for entry, t in zip(scored.prompt_logprobs[-4:], beam.token_ids, strict=True)
        )
        assert total == pytest.approx(beam.cumulative_logprob, abs=1e-3)


def test_images_of_all_sizes_share_a_few_programs(engine):
    assert len(set(map(_bucket, range(1, 2**14 + 1)))) == 17  # up to 16 million pixels
    engine.generate({"prompt": PLACE, "images": [picture(40, 40)]}, greedy(2))
    with compilations() as events:
        for size in (1, 1), (64, 64), (200, 9), (13, 100):
            engine.generate({"prompt": PLACE, "images": [picture(*size)]}, greedy(2))
    assert events == []


def test_bad_images_are_named(engine):
    for prompt, size, message in [
        (PLACE, (1, 300), "one side may be at most 200 times the other"),
        ("no place", (8, 8), r"one <\|image_pad\|> for each"),
        (PLACE + "a" * 240, (64, 64), "takes 64 tokens"),
    ]:
        with pytest.raises(RequestError, match=message):
            engine.generate({"prompt": prompt, "images": [picture(*size)]})


def test_experts_either_way_round_and_converted(tmp_path, monkeypatch):
    ids, name = np.arange(20), "qwen3-vl moe"
    monkeypatch.setitem(MODELS[name][2], "moe_intermediate_size", 32)  # so gate and up are square
    expected = load_model(write_qwen_vision_model(tmp_path / "a", name))(ids)
    run("convert", tmp_path / "a", tmp_path / "out")
    for folder in write_qwen_vision_model(tmp_path / "b", name, False), tmp_path / "out":
        np.testing.assert_array_equal(load_model(folder)(ids), expected)


@pytest.mark.parametrize("is_asked", [False, True])
def test_text_alone_on_request_or_with_no_processor(is_asked, tmp_path):
    write_qwen_vision_model(tmp_path, "qwen3-vl")
    if not is_asked:
        (tmp_path / "preprocessor_config.json").unlink()
    with LLM(tmp_path, dtype="float32", language_model_only=is_asked, **SMALL) as llm:
        expected = records("qwen3-vl")[2]
        assert_equals_recording(llm.generate([expected["prompt"]], PARAMS), [expected])
        with pytest.raises(RequestError, match="vision tower is not loaded"):
            llm.generate({"prompt": PLACE, "images": [picture(8, 8)]})


@pytest.mark.parametrize(
    "change", [{"patch_size": 14}, {"do_resize": False}, {"size": 5}, {"size": {"longest_edge": 9}}]
)
def test_settings_that_are_refused(change, tmp_path):
    with pytest.raises(CheckpointError, match=next(iter(change))):
        LLM(write_qwen_vision_model(tmp_path, "qwen3-vl", preprocessor=change))
