"""Models and flags that differ from those of the shared servers."""

import base64
import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jaxllm import LLM
from tests.support import vision
from tests.support.commands import run
from tests.support.engines import SMALL, greedy, recorded
from tests.support.servers import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    KEY,
    MESSAGES,
    RESPONSES,
    SMALL_FLAGS,
    both_ways,
    serving,
)
from tests.support.tiny_models import VARIANTS, write_model
from tests.support.tokenizers import sentencepiece_like, write_tokenizer


def check_images_from_agents(server, data):
    """An image, from the user or from a tool, gives what it gives on the chat route."""
    url, settings = f"data:image/png;base64,{data}", {"temperature": 0, "ignore_eos": True}
    source = {"type": "base64", "media_type": "image/png", "data": data}
    parts = [{"type": "image_url", "image_url": {"url": url}}]
    items = [{"type": "input_image", "image_url": url, "detail": "auto"}]
    blocks = [{"type": "image", "source": source}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": blocks}
    for role, item, content in [
        ("user", {"role": "user", "content": items}, blocks),
        ("tool", {"type": "function_call_output", "call_id": "a", "output": items}, [result]),
    ]:
        chat = server.post(
            CHAT, messages=[{"role": role, "content": parts}], max_tokens=6, **settings
        )
        text, messages = (
            chat["choices"][0]["message"]["content"],
            [{"role": "user", "content": content}],
        )
        response = server.post(RESPONSES, input=[item], max_output_tokens=6, **settings)
        message = server.post(MESSAGES, messages=messages, max_tokens=6, **settings)
        assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == text
        counted = server.post(f"{MESSAGES}/count_tokens", messages=messages)
        assert counted["input_tokens"] == chat["usage"]["prompt_tokens"]
    for bad in f"http://{server.address}/health", "data:,a":
        item = {"role": "user", "content": [{"type": "input_image", "image_url": bad}]}
        assert server.call(RESPONSES, {"input": [item]}).body["error"]["param"] == "input"


def test_images_are_data_urls_and_nothing_else(tmp_path):
    folder, picture, png = vision.write_vision_model(tmp_path), vision.picture(40, 30), io.BytesIO()
    picture = Image.fromarray(picture)
    picture.save(png, "PNG")
    picture.save(tmp_path / "picture.png")

    def messages(url, **more):
        image = {"type": "image_url", "image_url": {"url": url} | more}
        return [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}]

    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    with LLM(folder, **SMALL) as llm:
        [expected] = llm.chat(messages(url), greedy(12))
    with serving(folder, *SMALL_FLAGS) as server:
        request = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
        answer = both_ways(server, CHAT, messages=messages(url, detail="auto"), **request)
        assert answer["choices"][0]["message"]["content"] == expected.outputs[0].text
        assert answer["usage"]["prompt_tokens"] == len(expected.prompt_token_ids)

        error = server.call(CHAT, {"messages": messages(url) * 9}).body["error"]
        assert error["code"] == "context_length_exceeded" and "images[" in error["message"]
        assert "This model's maximum context length is" in error["message"]

        # An image's URL may be far longer than any text.
        padded = base64.b64encode(png.getvalue() + bytes(2**23)).decode()
        large = server.post(CHAT, messages=messages(f"data:image/png;base64,{padded}"), **request)
        assert large["choices"] == answer["choices"]

        check_images_from_agents(server, padded)

        path = tmp_path / "picture.png"
        for bad in (
            str(path),
            path.as_uri(),
            f"http://{server.address}/health",
            "data:,a",
            [1],
            None,
        ):
            assert server.call(CHAT, {"messages": messages(bad)}).status == 400
        assert server.metric("requests_total", route="health") == 0
        assert "detail" in server.call(CHAT, {"messages": messages(url, detail="low")}).text
        assert server.call(COMPLETIONS, {"prompt": "<image>"}).status == 400


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    """SentencePiece, with defaults in the checkpoint and in flags. It runs beside a `serve.py`."""
    folder = write_tokenizer(write_model(tmp_path_factory.mktemp("sp")), sentencepiece_like)
    config = {"top_k": 1, "max_new_tokens": 9, "min_new_tokens": 3, "eos_token_id": [264, 7]}
    (folder / "generation_config.json").write_text(json.dumps(config))
    (folder / "serve.py").write_text("raise SystemExit('a script of the user')")
    flags = "--max-tokens=20", "--exclude-input-in-output", "--no-normalize-log-probs"
    with serving(
        folder, *SMALL_FLAGS, *flags, "--served-model-name=org/alias", cwd=folder
    ) as server:
        yield server


def test_a_request_overrides_flags_which_override_the_checkpoint(configured):
    def outputs(**more):
        request = {"prompt": "a", "n": 3, "ignore_eos": True, "return_token_ids": True} | more
        return [tuple(c["token_ids"]) for c in configured.post(COMPLETIONS, **request)["choices"]]

    assert len(set(outputs())) == 1 and len(set(outputs(top_k=50))) == 3
    assert [len(outputs(max_tokens=most)[0]) for most in (None, 5, 1)] == [20, 5, 1]
    assert outputs(logit_bias={"7": 99}, ignore_eos=False, model="org/alias")[0][3:] == (7,)
    assert outputs(logit_bias={"7": 99}, min_tokens=0) == [(7,) * 20] * 3
    assert "max_tokens=20" in configured.log and "top_k=1" in configured.log
    assert configured.openai.models.retrieve("org/alias").id == "org/alias"


def test_a_space_before_the_first_new_word_is_kept(configured):
    request = {"text_input": "b c", "max_tokens": 3}
    request |= {"embedding_bias_words": "a", "embedding_bias_weights": 99}
    events = configured.post(f"{GENERATE}_stream", **request, stream=True)
    assert "".join(event["text_output"] for event in events) == " a a a"
    assert configured.post(GENERATE, **request)["text_output"] == " a a a"
    assert (
        configured.post(GENERATE, **request, exclude_input_in_output=False)["text_output"]
        == "b c a a a"
    )

    request = {"prompt": "b 鼹", "echo": True, "logprobs": 0, "regex": " a", "top_k": 0, "seed": 0}
    [choice] = both_ways(configured, COMPLETIONS, **request, min_tokens=0)["choices"]
    assert choice["text"] == "b 鼹 a"
    assert choice["logprobs"]["tokens"][1:4] == [" b", " ", "bytes:\\xe9"]


def test_log_probs_need_not_be_renormalised(configured):
    asked = {"return_log_probs": True, "return_generation_logits": True, "temperature": 0.5}
    answer = configured.post(GENERATE, text_input="a", max_tokens=1, min_length=0, **asked)
    logits = np.array(answer["generation_logits"][:267]) / 0.5
    expected = logits.max() - np.logaddexp.reduce(logits)
    assert (
        answer["output_log_probs"] == answer["cum_log_probs"] == pytest.approx(expected, abs=1e-3)
    )


def test_a_model_with_no_tokenizer_takes_ids_and_can_be_benchmarked(tmp_path):
    command = [str(Path(sys.executable).with_name("jaxllm"))]
    with serving(write_model(tmp_path), *SMALL_FLAGS, command=command) as server:
        [choice] = both_ways(server, COMPLETIONS, prompt=[1, 2], logprobs=0, seed=0)["choices"]
        assert choice["text"] == "" and choice["logprobs"]["tokens"][0].startswith("token_id:")
        for path, body in [
            (COMPLETIONS, {"prompt": "a"}),
            (CHAT, {"messages": [{"role": "user", "content": "a"}]}),
            (GENERATE, {"text_input": "a", "max_tokens": 1}),
        ]:
            answer = server.call(path, body)
            assert answer.status == 400 and "needs a tokenizer" in answer.text

        before = server.metric("generated_tokens_total")
        sizes = "--num-prompts=12", "--concurrency=6", "--input-len=5", "--output-len=7"
        where = f"--url=http://{server.address}", f"--api-key={KEY}", "--vocab-size=300"
        report = json.loads(run("bench", "serve", "tiny", *sizes, *where, "--json").out)
        assert (report["num_succeeded"], report["num_input_tokens"]) == (12, 12 * 5)
        assert (
            server.metric("generated_tokens_total") - before
            >= report["num_output_tokens"]
            == 12 * 7
        )


@pytest.mark.slow
def test_replicas_share_one_port(llm, tiny_folder):
    prompts = [[token] * 9 for token in range(1, 7)]
    with serving(tiny_folder, *SMALL_FLAGS, "--data-parallel-size=2") as server:
        settings = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
        choices = server.post(COMPLETIONS, prompt=prompts, **settings)["choices"]
        assert server.metric("generated_tokens_total") == 6 * 12
    expected = llm.generate(prompts, greedy(12))
    assert [choice["text"] for choice in choices] == [r.outputs[0].text for r in expected]


@pytest.mark.slow
def test_routed_experts(tmp_path):
    folder, [record, _] = write_model(tmp_path, **VARIANTS["glm4 moe"]), recorded("glm4 moe")
    request = {"prompt": record["prompt"], "temperature": 0, "max_tokens": 6}
    request |= {"return_token_ids": True, "return_routed_experts": True}
    with LLM(write_tokenizer(folder), **SMALL) as llm:
        [output] = llm.generate([record["prompt"]], greedy(6, return_routed_experts=True))[
            0
        ].outputs
    with serving(folder, *SMALL_FLAGS) as server:
        [choice] = both_ways(server, COMPLETIONS, **request)["choices"]
    assert choice["token_ids"] == output.token_ids
    assert choice["routed_experts"] == output.routed_experts.tolist()


@pytest.mark.large
def test_published_granite_with_experts():
    """Its chat template writes today's date, so the prompts are the recorded ids."""
    records = recorded(name := "ibm-granite/granite-3.1-1b-a400m-instruct")
    request = {"temperature": 0, "max_tokens": 48, "ignore_eos": True, "return_token_ids": True}
    with serving(name, "--max-num-seqs=2", "--max-model-len=256") as server:
        answer = both_ways(server, COMPLETIONS, prompt=[r["prompt"] for r in records], **request)
    assert [choice["token_ids"] for choice in answer["choices"]] == [r["tokens"] for r in records]
