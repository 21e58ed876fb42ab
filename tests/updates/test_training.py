"""The Flax model trains, and an engine then samples what it has learnt."""

import runpy
from contextlib import nullcontext
from functools import partial

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxllm import LLM, SamplingParams, load_model
from tests.support.engines import (
    assert_same,
)
from tests.support.updates import OPTIONS, PARAMS, PROMPT

ON_GPU = pytest.mark.gpu


def assert_samples_like(engine, model):
    engine.update_weights(model)
    params = SamplingParams(n=4, max_tokens=40, seed=0, logprobs=0, ignore_eos=True)
    outputs = engine.generate(PROMPT, params)[0].outputs
    ids = np.array([PROMPT + output.token_ids for output in outputs])
    logprobs = np.asarray(jax.jit(lambda m: jax.nn.log_softmax(m(ids[:, :-1])))(model))
    trained = np.take_along_axis(logprobs, ids[:, 1:, None], -1)[:, -40:, 0]
    sampled = [
        [e[i].logprob for i, e in zip(o.token_ids, o.logprobs, strict=True)] for o in outputs
    ]
    np.testing.assert_allclose(sampled, trained, atol=1e-4, rtol=0)


def test_logprobs_are_the_engines_for_a_prompt_and_at_a_temperature(tiny_folder):
    """The engine has no tokenizer, or it would ban the ids that stand for no token."""
    model = load_model(tiny_folder, dtype="float32")
    settings = {"temperature": 0.6, "seed": 0, "logprobs": 0, "logprobs_mode": "processed"}
    with LLM(model, **OPTIONS) as llm:
        [result] = llm.generate(PROMPT, SamplingParams(max_tokens=9, prompt_logprobs=0, **settings))
    [output] = result.outputs
    ids, entries = PROMPT + output.token_ids, result.prompt_logprobs + output.logprobs
    sampled = [0, *(entry[i].logprob for i, entry in zip(ids[1:], entries[1:], strict=True))]
    temperature = np.where(np.arange(len(ids)) < len(PROMPT), 1, 0.6)
    trained = jax.jit(lambda m: m.logprobs(np.array(ids), temperature=temperature))(model)
    np.testing.assert_allclose(sampled, trained, atol=1e-4, rtol=0)


@pytest.mark.parametrize("engine", [1, 4, pytest.param(1, id="GPU", marks=ON_GPU)], indirect=True)
def test_sampled_logprobs_are_the_training_passes(engine, new_folder):
    assert_samples_like(engine, load_model(new_folder, dtype="float32"))


BATCH = np.arange(48).reshape(4, 12)
loss_and_gradient = jax.value_and_grad(lambda m, ids: -jax.nn.log_softmax(m(ids))[..., 7].mean())


OPTIMIZERS = {
    "SGD": optax.sgd(0.1),
    "clipped, with decay": optax.chain(
        optax.clip_by_global_norm(0.1), optax.add_decayed_weights(0.1), optax.sgd(1.0)
    ),
    # Near zero, Adam multiplies a gradient's rounding, which differs between CPUs, by rate / eps.
    "AdamW": optax.adamw(0.01, eps=1e-3),
    "Adafactor": optax.adafactor(0.01, min_dim_size_to_factor=2, eps=1e-8),
}


def test_with_fewer_kv_heads_than_devices_the_update_is_that_of_one_device(engine, tiny_folder):
    one, four = (load_model(tiny_folder, tensor_parallel_size=size) for size in (1, 4))
    weight = four.layers[0].qkv.weight[...]
    assert weight.addressable_data(0).size == weight.size // 4

    @jax.jit
    def updates(model):
        gradient = loss_and_gradient(model, BATCH)[1]
        # Only the QKV product's leaves are kept, which spares compiling the rest.
        each = (o.update(gradient, o.init(model), model)[0] for o in OPTIMIZERS.values())
        return gradient, [jax.tree.leaves(update.layers[0].qkv) for update in each]

    found, wanted = updates(four), updates(one)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)
    assert_samples_like(engine, jax.tree.map(lambda w, g: w - 0.1 * g, four, found[0]))


@pytest.mark.parametrize("is_set", [False, True])
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_the_model_trains_on_the_callers_mesh(kind, is_set, engine, new_folder, expected):
    mesh, model = jax.make_mesh((2, 2), ("data", "model"), (kind, kind)), load_model(new_folder)
    wanted = jax.jit(loss_and_gradient)(model, BATCH)
    by_columns = jax.tree.map(
        lambda w: NamedSharding(mesh, P(*[None] * (w.ndim - 1), "model")), model
    )
    model, ids = jax.device_put((model, BATCH), (by_columns, NamedSharding(mesh, P("data"))))
    with jax.set_mesh(mesh) if is_set else nullcontext():
        got = jax.jit(loss_and_gradient)(model, ids)
        assert model(ids).sharding.shard_shape((4, 12, 320))[0] == 2
        engine.update_weights(model)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), got, wanted)
    assert_same(engine.generate(PROMPT, PARAMS), expected["new"])


@pytest.mark.parametrize(
    "where", [pytest.param("CPU", marks=pytest.mark.slow), pytest.param("GPU", marks=ON_GPU)]
)
@pytest.mark.parametrize("has_lora", [False, True], ids=["full", "LoRA"])
def test_the_example_sees_its_reward_rise(has_lora, where, tiny_folder, tmp_path, pytestconfig):
    example = runpy.run_path(pytestconfig.rootpath / "examples/grpo.py")
    *rewards, saved = example["train"](str(tiny_folder), str(tmp_path / "out"), 30, 1e-2, has_lora)
    assert saved > np.mean(rewards[:5]) + 0.2
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.2
