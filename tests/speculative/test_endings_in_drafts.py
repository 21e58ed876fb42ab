"""An output that ends inside an accepted run of drafts ends exactly there."""

import json
import shutil
from dataclasses import replace

import jax.numpy as jnp
import pytest

from jaxllm import LLM, EngineError
from jaxllm.speculative.tree import Tree
from tests.support.drafters import Oracle, llm_with_drafter
from tests.support.engines import SMALL, assert_same, greedy, runner_of, wait_until_idle, weights_of

PROMPT = [11, 22, 33, 44, 55]
ASKING = greedy(40, logprobs=2)


@pytest.fixture(scope="module")
def answer(llm):
    return llm.generate(PROMPT, ASKING)[0]


@pytest.fixture(scope="module")
def oracle(answer):
    """The prompt's step gives token 0; the next give tokens 1 to 5, 6 to 10 and so on."""
    return Oracle.knowing([answer], Tree.from_paths([[0, 1, 0, 0], [1, 0, 0, 1]]), error_rate=0)


@pytest.fixture(scope="module")
def drafted(tiny_folder, oracle):
    with llm_with_drafter(tiny_folder, oracle, **SMALL) as llm:
        yield llm


def check(drafted, plain, params, count):
    """The output must have `count` tokens, however it is asked for and counted."""
    before, [expected] = drafted.stats(), plain.generate(PROMPT, params)
    [result], after = drafted.generate(PROMPT, params), drafted.stats()
    assert_same([result], [expected])
    [output], steps = result.outputs, 1 + -(-(count - 1) // 5)
    assert (len(output.token_ids), len(output.logprobs), output.num_steps) == (count, count, steps)
    assert after.num_generated_tokens - before.num_generated_tokens == count
    assert after.num_accepted_tokens - before.num_accepted_tokens == count - steps
    for found, wanted in zip(output.logprobs, expected.outputs[0].logprobs, strict=True):
        assert {i: e.logprob for i, e in found.items()} == pytest.approx(
            {i: e.logprob for i, e in wanted.items()}, abs=1e-4
        )

    pieces = [delta.outputs[0] for delta in drafted.stream(PROMPT, params)]
    assert "".join(piece.text for piece in pieces) == output.text
    assert [i for piece in pieces for i in piece.token_ids] == output.token_ids
    assert sum(len(piece.logprobs) for piece in pieces) == count
    wait_until_idle(drafted)
    return output


@pytest.mark.parametrize("count", range(1, 13))
def test_max_tokens(count, drafted, llm):
    assert check(drafted, llm, replace(ASKING, max_tokens=count), count).finish_reason == "length"


def test_stop_token(drafted, llm, answer):
    ids = answer.outputs[0].token_ids
    counts = {ids.index(token) + 1: token for token in ids}
    assert {count % 5 for count in counts} == set(range(5))  # every place in a run
    for count, token in counts.items():
        params = replace(ASKING, stop_token_ids=[token])
        assert check(drafted, llm, params, count).stop_reason == token


def test_stop_string(drafted, llm, answer):
    text, counts = answer.outputs[0].text, set()
    for at in range(len(text) - 1):
        params = replace(ASKING, stop=[text[at : at + 2]])
        count = len(llm.generate(PROMPT, params)[0].outputs[0].token_ids)
        assert check(drafted, llm, params, count).text == text[: text.index(params.stop[0])]
        counts.add(count % 5)
    assert counts == set(range(5))


def test_end_token_and_the_turn_after_it(tiny_folder, tmp_path, oracle, answer):
    ids, folder = answer.outputs[0].token_ids, shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids[6]}))
    with llm_with_drafter(folder, oracle, **SMALL) as drafted, LLM(folder, **SMALL) as plain:
        for limit in range(1, 13):
            params = replace(ASKING, ignore_eos=False, max_tokens=limit)
            output = check(drafted, plain, params, min(limit, 7))
            assert output.finish_reason == ("length" if limit < 7 else "stop")
        # The device went on past the end token, but that KV is offered to nobody.
        results = [engine.generate(PROMPT + ids[:12], ASKING)[0] for engine in (drafted, plain)]
        assert [result.num_cached_tokens for result in results] == [8, 8]
        assert_same(results[:1], results[1:])


def test_bad_logits_fail_a_request_only_if_it_gets_that_far(tiny_folder, llm, oracle, answer):
    ids = answer.outputs[0].token_ids
    with llm_with_drafter(tiny_folder, oracle, **SMALL) as drafted:
        programs = runner_of(drafted).programs
        table = weights_of(drafted).model.embedding.get_value()
        programs.leaves = [
            leaf.at[ids[4]].set(jnp.nan) if leaf is table else leaf for leaf in programs.leaves
        ]
        assert check(drafted, llm, replace(ASKING, max_tokens=5), 5).token_ids == ids[:5]
        with pytest.raises(EngineError, match="not finite"):
            drafted.generate(PROMPT, replace(ASKING, max_tokens=6))
