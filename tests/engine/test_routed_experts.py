"""`return_routed_experts`, and replaying them in the trainable model."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm import LLM, NGram, RequestError, SamplingParams, load_model
from jaxllm.outputs import chosen_logprobs
from pallas_kernels.routing import reference
from tests.support.adapters import write_soft_prompt
from tests.support.engines import SMALL, greedy, random_requests
from tests.support.marks import slow_but_for
from tests.support.tiny_models import BASE, VARIANTS, write_model
from tests.support.tokenizers import write_tokenizer

LENGTH = 104  # that sequences are padded to


def padded(ids):
    return jnp.array(ids + [0] * (LENGTH - len(ids)))


@pytest.fixture
def own_choices(monkeypatch):
    """Gives the experts that the trainable model chooses for some tokens."""
    found = []

    def route(*args):
        choice = reference.route(*args)
        jax.debug.callback(found.append, choice.experts, ordered=True)
        return choice

    def own_choices(model, ids):
        found.clear()
        jax.block_until_ready(run(model, padded(ids)))
        jax.effects_barrier()
        experts = np.full((len(ids), *model.config.routed_shape), -1)
        layers = [i for i, layer in enumerate(model.layers) if hasattr(layer, "moe")]
        experts[:, layers] = np.stack(found, axis=1)[: len(ids)]
        return experts

    monkeypatch.setattr("jaxllm.layers.context.route", route)
    monkeypatch.setattr("jaxllm.layers.context._jitted_call", lambda f, x, s, c: (f(x, *s, c), {}))
    run = jax.jit(lambda model, ids: model(ids))
    return own_choices


@pytest.mark.parametrize("name", slow_but_for(["glm4 moe"], ["glm4 moe", "mixtral", "gpt-oss"]))
def test_crowded_cached_drafted_preempted_and_in_beams(name, own_choices, tmp_path, monkeypatch):
    """Mixtral has a window in every layer, and gpt-oss in some."""
    folder = write_tokenizer(write_model(tmp_path, calm=True, **VARIANTS[name]))
    prompts, params = random_requests(3)
    params = [replace(each, return_routed_experts=True, stop=()) for each in params]
    prompts += [prompts[0] * 2, prompts[1], prompts[2], [7], prompts[3]]
    own = greedy(30), greedy(9, beam_width=3), greedy(0), greedy(40), greedy(12, regex="[a-e ]*")
    params += [replace(each, return_routed_experts=True) for each in own]
    prompts = [prompt[:60] for prompt in prompts]
    monkeypatch.setattr("jaxllm.engine.startup.estimate_costs", lambda *_: None)  # always draft
    options = SMALL | {"kv_cache_tokens": {"glm4 moe": 120, "mixtral": 48, "gpt-oss": 72}[name]}
    with LLM(folder, drafter=NGram(), **options) as llm:
        llm.generate(prompts[:1], greedy(1))  # its pages serve a request that asks for experts
        results, stats = llm.generate(prompts, params), llm.stats()
    assert stats.num_preemptions and stats.num_accepted_tokens
    assert (results[0].num_cached_tokens > 0) == (name != "mixtral")
    model = load_model(folder)
    for result in results:
        for output in result.outputs:
            expected = own_choices(model, result.prompt_token_ids + output.token_ids[:-1])
            np.testing.assert_array_equal(output.routed_experts, expected)


@jax.jit
def logprobs_of(model, ids, experts=None):
    logprobs = jax.nn.log_softmax(model(ids, experts))
    return jnp.take_along_axis(logprobs[..., :-1, :], ids[..., 1:, None], axis=-1)[..., 0]


def test_replay_gives_the_samplers_logprobs_where_routers_disagree(tmp_path):
    """The trainer's routers differ by a bias, which affects nothing but the choice."""
    folder = write_model(tmp_path / "model", **VARIANTS["glm4 moe"])
    prompt, model = list(range(30)), load_model(folder)
    model.layers[1].moe.choice_bias[...] *= -1
    params = SamplingParams(max_tokens=10, seed=1, logprobs=0, return_routed_experts=True)
    with LLM(folder, tensor_parallel_size=2, enable_expert_parallel=True, **SMALL) as llm:
        results = llm.generate([prompt], params) + llm.generate([prompt], replace(params, seed=2))
        *pieces, last = (delta.outputs[0] for delta in llm.stream([prompt], params))
        adapter = write_soft_prompt(tmp_path / "soft", BASE)
        [tuned] = llm.generate({"prompt_token_ids": prompt, "adapter": adapter}, params)
    assert [result.num_cached_tokens for result in results] == [0, 28]
    assert all(piece.routed_experts is None for piece in pieces)
    assert tuned.outputs[0].routed_experts.shape == (39, 2, 2)
    outputs = [result.outputs[0] for result in results]
    np.testing.assert_array_equal(last.routed_experts, outputs[0].routed_experts)

    ids = jnp.array([prompt + output.token_ids for output in outputs])
    experts = np.stack([output.routed_experts for output in outputs])
    expected = np.array([chosen_logprobs(output) for output in outputs])
    np.testing.assert_allclose(logprobs_of(model, ids, experts)[:, 29:], expected, atol=1e-4)
    assert np.abs(logprobs_of(model, ids)[:, 29:] - expected).max() > 0.05
    np.testing.assert_array_equal(logprobs_of(model, ids, 0 * experts - 1), logprobs_of(model, ids))
    assert np.isnan(logprobs_of(model, ids, experts + 8)).all()
    with pytest.raises(ValueError, match=r"integers of shape \(2, 40, 2, 2\)"):
        model(ids, experts[0])


def test_a_dense_model_has_none(llm, tiny_folder):
    with pytest.raises(RequestError, match="return_routed_experts needs a model that has experts"):
        llm.generate([[1]], SamplingParams(return_routed_experts=True))
    with pytest.raises(ValueError, match="has no experts"):
        load_model(tiny_folder)(jnp.arange(2), np.zeros((2, 2, 1), int))
