import gc

import jax
import psutil
import pytest

from jaxllm import LLM, EngineError, NGram, RequestError
from tests.support import vision
from tests.support.engines import SMALL, assert_equals_recording, compilations, greedy, tokens
from tests.support.vision import CASES, IMAGE_ID, PROMPT, SMOLVLM, picture, recorded

WHOLE = SMALL | {"max_num_batched_tokens": 128}
SIZES = ["wide", "tall", "one pixel"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision.write_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def chunked(folder):
    with LLM(folder, dtype="float32", **SMALL) as llm:
        yield llm


def with_image(image):
    return {"prompt": PROMPT, "images": [image]}


def check_recordings(llm):
    params = greedy(12, logprobs=5)
    results = llm.generate([with_image(picture(*CASES[name][0])) for name in SIZES], params)
    results += llm.chat(vision.two_image_chat(), params)
    assert_equals_recording(results, [recorded(name) for name in (*SIZES, "two images")])


@pytest.mark.real_compiler
def test_smolvlm_as_the_first_request():
    record = recorded(SMOLVLM)
    with LLM(SMOLVLM, max_num_seqs=1, max_num_batched_tokens=128, max_model_len=512) as llm:
        assert_equals_recording(llm.chat(vision.shapes_chat(), greedy(32, logprobs=5)), [record])
        [result] = llm.chat(vision.shapes_chat(), greedy(32, ignore_eos=False))
    [output] = result.outputs
    assert (output.finish_reason, output.text[-15:]) == ("stop", "green triangle.")


def test_in_chunks(chunked):
    check_recordings(chunked)


@pytest.mark.parametrize(
    "options",
    [WHOLE, SMALL | {"tensor_parallel_size": 2}, SMALL | {"drafter": NGram()}],
    ids=["whole", "two devices", "drafts"],
)
def test_tiny_model(options, folder):
    with LLM(folder, dtype="float32", **options) as llm:
        check_recordings(llm)


@pytest.mark.gpu
def test_tiny_model_on_gpu(folder):
    with LLM(folder, dtype="float32", max_num_seqs=4, kv_cache_tokens=1024) as llm:
        check_recordings(llm)


def test_only_the_same_picture_shares_its_pages(chunked):
    first, again, other = (
        chunked.generate(with_image(picture(90, 25, seed)), greedy(8))[0] for seed in (7, 7, 8)
    )
    ids = first.prompt_token_ids
    assert again.num_cached_tokens >= len(ids) - SMALL["block_size"]
    assert other.prompt_token_ids == ids
    assert other.num_cached_tokens <= ids.index(IMAGE_ID)
    assert tokens([first]) == tokens([again]) != tokens([other])


def test_bad_images_harm_no_other_request(chunked):
    stream = chunked.stream(with_image(picture(*CASES["wide"][0])), greedy(12))
    ids = list(next(stream).outputs[0].token_ids)
    for images in [b"hello"], [picture(4, 4)] * 2, ["no-such.png"]:
        with pytest.raises(RequestError, match=r"images\[\d\]"):
            chunked.generate({"prompt": PROMPT, "images": images})
    with pytest.raises(RequestError, match="max_model_len"):
        chunked.generate({"prompt": "<image>" * 5, "images": [picture(4, 4)] * 5})
    ids += [i for delta in stream for i in delta.outputs[0].token_ids]
    assert ids == recorded("wide")["tokens"]


def test_a_text_model_refuses_images(llm):
    with pytest.raises(RequestError, match="images"):
        llm.generate(with_image(picture(4, 4)))


def test_nothing_compiles_after_warmup(folder):
    with LLM(folder, dtype="float32", **SMALL) as llm:
        llm.warmup()
        with compilations() as events:
            check_recordings(llm)
    assert not events


def test_close_leaves_no_tower_and_no_process(folder):
    def held():
        gc.collect()
        return {id(array) for array in jax.live_arrays()} | set(psutil.Process().children())

    before = held()
    with LLM(folder, **SMALL) as llm:
        llm.generate(with_image(picture(9, 9)), greedy(1, regex="a+"))
        assert held() - before
    for prompt, params in (with_image(picture(8, 8)), greedy(1)), ("a", greedy(1, regex="a+")):
        with pytest.raises(EngineError, match="closed"):
            llm.generate(prompt, params)
    assert not held() - before
