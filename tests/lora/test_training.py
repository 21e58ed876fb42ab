"""An adapter is trained in the Flax model, sampled from in the engine, and saved."""

import gc
import json
import weakref

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from safetensors.numpy import load_file

from jaxllm import (
    LLM,
    CheckpointError,
    ConfigError,
    RequestError,
    add_lora,
    load_model,
    merge_lora,
    save_model,
)
from jaxllm.lora.live import LivePacker
from tests.models.test_multimodal import as_in_files, write_wrapped
from tests.support.engines import SMALL, assert_same, compilations, distance, greedy, runner_of
from tests.support.marks import slow_but_for
from tests.support.tiny_models import VARIANTS, write_model

IDS = [*range(40, 52)]
# Between them: weights that checkpoints fuse, latent attention beside experts, layers that differ,
# a projection outside the layers, and recurrent layers.
LAYOUTS = ["phi4 mini", "deepseek v3", "gemma4 E", "qwen3.5"]
SCORED = greedy(4, logprobs=0)
logits_of = jax.jit(lambda model, ids: model(ids))


def trained(model, seed=0, **options):
    """Returns the model with an adapter whose B is not zero."""
    model, random = (
        add_lora(model, **{"rank": 4, "alpha": 6} | options),
        np.random.default_rng(seed),
    )
    for path, param in nnx.to_flat_state(nnx.state(model, nnx.LoRAParam)):
        if path[-1] == "b":
            values = random.normal(0, 0.2, param.shape).astype(np.float32)
            param.set_value(jax.device_put(values, param.get_value().sharding))
    return model


def generate(llm, adapter):
    return llm.generate({"prompt_token_ids": IDS, "adapter": adapter}, SCORED)


def assert_scores_like(results, model):
    [output] = results[0].outputs
    expected = jax.nn.log_softmax(logits_of(model, np.array(IDS + output.token_ids[:-1])))
    found = [
        step[token].logprob for step, token in zip(output.logprobs, output.token_ids, strict=True)
    ]
    np.testing.assert_allclose(
        found, np.asarray(expected)[-4:][range(4), output.token_ids], atol=1e-4
    )


@pytest.fixture(scope="module")
def base(tiny_folder):
    return load_model(tiny_folder)


@pytest.fixture(scope="module")
def engine(tiny_folder):
    with LLM(tiny_folder, **SMALL) as llm:
        yield llm


def test_a_new_adapter_changes_nothing_and_follows_its_seed(base):
    model = add_lora(base, rank=3, target_modules=["q_proj", "mlp.down_proj"], seed=1)
    np.testing.assert_array_equal(logits_of(model, np.array(IDS)), logits_of(base, np.array(IDS)))
    shapes = sorted(leaf.shape for leaf in jax.tree.leaves(nnx.state(model, nnx.LoRAParam)))
    assert shapes == sorted([(3, 64), (64, 3), (3, 96), (64, 3)] * 2)
    assert not nnx.state(base, nnx.LoRAParam)
    assert model.embedding.get_value() is base.embedding.get_value()
    first, same, other = (
        jax.tree.leaves(nnx.state(add_lora(base, seed=seed), nnx.LoRAParam))[0]
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, same) and not np.array_equal(first, other)


def test_a_loop_trains_donates_and_hands_over_with_no_compilation_or_leak(base, engine):
    graph, lora, frozen = nnx.split(add_lora(base), nnx.LoRAParam, ...)
    optimizer = optax.adam(1e-2)

    @jax.jit(donate_argnums=(0, 1))
    def step(lora, state, frozen):
        def loss(lora):
            return -jax.nn.log_softmax(nnx.merge(graph, lora, frozen)(np.array(IDS)))[-1, 7]

        updates, state = optimizer.update(jax.grad(loss)(lora), state)
        return optax.apply_updates(lora, updates), state

    def run(count, lora, state):
        for _ in range(count):
            lora, state = step(lora, state, frozen)
            [result] = generate(engine, nnx.merge(graph, lora, frozen))
            assert result.num_cached_tokens == 0
        gc.collect()
        return lora, state, len(jax.live_arrays())

    lora, state, before = run(3, lora, optimizer.init(lora))
    with compilations() as events:
        lora, state, after = run(20, lora, state)
    assert not events and after <= before
    results = generate(engine, model := nnx.merge(graph, lora, frozen))
    assert (
        results[0].outputs[0].token_ids[0] == 7 != generate(engine, None)[0].outputs[0].token_ids[0]
    )
    assert_scores_like(results, model)


def test_the_prefix_cache_goes_by_every_bit_of_the_adapter(base, engine):
    model = trained(base, seed=1)
    generate(engine, model)
    assert generate(engine, jax.tree.map(np.asarray, model))[0].num_cached_tokens == 8
    assert generate(engine, trained(base, seed=1, alpha=7))[0].num_cached_tokens == 0
    a = model.layers[1].down.lora_factors["mlp_down_proj"].a
    values = np.array(a[...])
    values.view(np.uint32)[-1, -1] ^= 1
    a.set_value(values)
    assert generate(engine, model)[0].num_cached_tokens == 0


def test_separate_calls_share_one_copy_of_an_adapter(base, engine):
    spec, model = runner_of(engine).spec, trained(base)
    packer = LivePacker(spec.config, spec.placement, spec.bank_shapes(1), 16)
    first = packer.pack(model)
    assert packer.pack(model).factors is first.factors
    copy = weakref.ref(first.factors)
    del first
    assert copy() is None


def test_chats_mix_adapters_and_waiting_requests_keep_their_copy(base, engine):
    first, second = trained(base, seed=2), trained(base, seed=3)
    chats = [[{"role": "user", "content": "Hi"}]] * 3
    expected = [engine.chat(chats[0], SCORED, adapter=a)[0] for a in (first, None, second)]
    assert_same(engine.chat(chats, SCORED, adapter=[first, None, second]), expected)

    [whole] = generate(engine, second)
    prompts = [{"prompt_token_ids": IDS, "adapter": a} for a in (first, second)]
    deltas = engine.stream(prompts, SCORED)
    seen = [next(deltas)]
    for array in jax.tree.leaves(nnx.state(second, nnx.LoRAParam)):
        array.delete()
    seen += deltas
    last = [delta for delta in seen if delta.request_id != seen[0].request_id]
    assert [t for delta in last for t in delta.outputs[0].token_ids] == whole.outputs[0].token_ids
    with pytest.raises(RequestError, match=r"adapter .* is deleted"):
        generate(engine, second)


@pytest.mark.parametrize("name", slow_but_for(["phi4 mini"], LAYOUTS))
def test_the_engine_the_saved_adapter_and_the_merged_model_agree(name, tmp_path):
    model = trained(base := load_model(folder := write_model(tmp_path / "in", **VARIANTS[name])))
    save_model(model, tmp_path / "adapter")
    with LLM(folder, **SMALL) as llm:
        assert_scores_like(results := generate(llm, model), model)
        assert_same(generate(llm, tmp_path / "adapter"), results)
    merged, ids = merge_lora(model), np.array(IDS + results[0].outputs[0].token_ids[:-1])
    assert jax.tree.structure(merged) == jax.tree.structure(base)
    assert distance(logits_of(merged, ids), logits_of(model, ids)) < 1e-4
    assert distance(logits_of(base, ids), logits_of(model, ids)) > 0.05


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"tensor_parallel_size": 4}, {"data_parallel_size": 2}])
def test_the_trainer_and_the_engine_may_be_sharded_differently(options, base, tiny_folder):
    pattern = r".*\.1\.self_attn\.[kv]_proj|.*up_proj"
    expected = trained(base, target_modules=pattern)
    layout = NamedSharding(jax.make_mesh((4,), ("data",)), PartitionSpec("data"))
    parallel = trained(load_model(tiny_folder, tensor_parallel_size=4), target_modules=pattern)
    with LLM(tiny_folder, **SMALL | options) as llm:
        for model in jax.device_put(expected, layout.update(spec=())), parallel:
            assert_scores_like(generate(llm, model), model)
            assert_scores_like(generate(llm, None), base)
        graph, lora, frozen = nnx.split(expected, nnx.LoRAParam, ...)
        sharded = nnx.merge(graph, jax.device_put(lora, layout), frozen)
        prompts = [{"prompt_token_ids": IDS, "adapter": sharded}] * 4
        for result in llm.generate(prompts, SCORED):
            assert_scores_like([result], expected)
        llm.update_weights(merge_lora(parallel))
        assert_scores_like(generate(llm, None), expected)


def gradient(model):
    graph, lora, frozen = nnx.split(model, nnx.LoRAParam, ...)

    def score(lora, frozen):
        return nnx.merge(graph, lora, frozen)(np.array(IDS))[-1, 7]

    return np.concatenate([*map(np.ravel, jax.tree.leaves(jax.jit(jax.grad(score))(lora, frozen)))])


@pytest.mark.slow
def test_a_model_that_is_sharded_over_explicit_axes_is_adapted_and_merged(base):
    layout = NamedSharding(jax.make_mesh((2,), ("data",)), PartitionSpec("data"))
    expected, model = trained(base), trained(jax.device_put(base, layout))
    for each in model, jax.device_put(model, layout):
        assert distance(gradient(each), gradient(expected)) < 1e-4
        weight = merge_lora(each).layers[0].qkv.weight.get_value()
        assert weight.sharding == layout
        assert distance(weight, merge_lora(expected).layers[0].qkv.weight[...]) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"quantization": "int8"}, {"dtype": "bfloat16"}])
def test_a_quantised_or_16_bit_base_gives_nearly_the_same_gradient(options, base, tiny_folder):
    found, expected = (gradient(trained(m)) for m in (load_model(tiny_folder, **options), base))
    assert found.dtype == np.float32 and optax.cosine_similarity(found, expected) > 0.98


def test_a_peft_folder_names_just_what_was_adapted(base, tiny_folder, tmp_path):
    def saved(model, **options):
        save_model(add_lora(model, **options), out := tmp_path / "out")
        assert len(list(out.iterdir())) == 2
        tensors = load_file(out / "adapter_model.safetensors")
        return json.loads((out / "adapter_config.json").read_text()), tensors

    config, tensors = saved(base, rank=2, target_modules={"v_proj", "q_proj"})
    assert (config["r"], config["lora_alpha"]) == (2, 2)
    assert config["target_modules"] == ["q_proj", "v_proj"]
    assert config["base_model_name_or_path"] == str(tiny_folder)
    assert tensors["base_model.model.model.layers.1.self_attn.v_proj.lora_B.weight"].shape == (
        16,
        2,
    )
    assert saved(merge_lora(add_lora(base)))[0]["base_model_name_or_path"] is None
    config, _ = saved(base, target_modules=["0.mlp.up_proj"])
    assert config["target_modules"] == ["model.layers.0.mlp.up_proj"]
    wrapped = load_model(write_wrapped(tmp_path / "in", "gemma3", as_in_files))
    config, _ = saved(wrapped, target_modules=["o_proj"])
    assert config["target_modules"][0] == "model.language_model.layers.0.self_attn.o_proj"

    save_model(base, tmp_path / "base")
    for model, folder in (add_lora(base), "base"), (base, "out"):
        with pytest.raises(ConfigError, match="replaces only"):
            save_model(model, tmp_path / folder)
    with pytest.raises(ConfigError, match="has no tokenizer"):
        save_model(add_lora(base), tmp_path / "new", tokenizer=tiny_folder)


def test_bad_arguments_are_named(base, tiny_folder, tmp_path):
    moe = load_model(write_model(tmp_path, **VARIANTS["qwen3 moe"]))
    for model, options, reason in [
        (base, {"rank": 0}, "rank must be"),
        (base, {"alpha": 0}, "alpha must be"),
        (base, {"target_modules": []}, "target_modules must be"),
        (base, {"target_modules": ["q_proj", "lm_head"]}, r"\['lm_head'\] selects no .* down_proj"),
        (base, {"target_modules": "q_proj"}, "a list may name"),
        (base, {"target_modules": "("}, "unusable pattern"),
        (moe, {"target_modules": ["up_proj"]}, "only routed experts"),
        (add_lora(base), {}, "has an adapter already"),
        (load_model(tiny_folder, quantization="fp8"), {}, "quantises its activations"),
        (nnx.state(base), {}, "model must be"),
    ]:
        with pytest.raises(ConfigError, match=reason):
            add_lora(model, **options)
    with pytest.raises(ConfigError, match="has no adapter"):
        merge_lora(base)


def test_the_engine_refuses_what_does_not_fit(base, engine, tmp_path):
    def other(**changes):
        return add_lora(load_model(write_model(tmp_path, **changes)))

    model = add_lora(base)
    for adapter, reason in [
        (base, "no adapter"),
        (nnx.state(model, nnx.LoRAParam), "nnx.merge"),
        (add_lora(base, rank=17), "max_lora_rank=17"),
        (other(num_hidden_layers=1), "it has 1 layers"),
        (other(intermediate_size=32), "another model: .* has factors of"),
        (other(**VARIANTS["phi3 window"]), "another model: this one has no"),
        (jax.tree.map(lambda x: np.nan * np.asarray(x), model), "not finite"),
    ]:
        with pytest.raises(RequestError, match=reason):
            generate(engine, adapter)
    with pytest.raises(RequestError, match="outside jit"):
        jax.jit(lambda model: generate(engine, model))(model)
    with pytest.raises(CheckpointError, match=r"has a LoRA adapter.* merge_lora"):
        engine.update_weights(model)
    with pytest.raises(ConfigError, match=r"has a LoRA adapter.* merge_lora"):
        LLM(model)
