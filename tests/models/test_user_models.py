"""Models that users write, with public names only."""

import json
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import save_file

from jaxllm import (
    LLM,
    CheckpointError,
    ConfigError,
    Medusa,
    Model,
    ModelConfig,
    RequestError,
    init_model,
    load_model,
    register_model,
)
from jaxllm.layers import ColumnParallelLinear, Rope, RowParallelLinear, attention, rotation_at
from jaxllm.lora.load import read_adapter
from jaxllm.outputs import chosen_logprobs
from jaxllm.runner.contract import check_contract
from tests.support.adapters import LORA, noise, write_adapter
from tests.support.commands import run
from tests.support.engines import (
    SMALL,
    assert_equals_recording,
    assert_same,
    distance,
    greedy,
    recorded,
)
from tests.support.heads import make_heads, write_heads
from tests.support.marks import slow_but_for
from tests.support.tiny_models import VARIANTS, write_model
from tests.support.tokenizers import write_tokenizer

PROMPT = [*range(40, 52)] * 2
SCORED = greedy(6, return_context_logits=True, return_generation_logits=True)


class Block(nnx.Module):
    """All Flax but for its attention."""

    def __init__(self, rngs):
        self.q = nnx.Linear(64, 64, rngs=rngs)
        self.kv = nnx.Linear(64, 32, use_bias=False, rngs=rngs)
        self.weight, self.scale = nnx.Param(jnp.linspace(1, 2, 64)), nnx.Param(jnp.array(0.7))
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.mix = nnx.Param(jax.random.normal(rngs.params(), (64, 64)) / 8)

    def __call__(self, x, rotation, ctx):
        update = jnp.tanh(self.attend(x, rotation, ctx) @ self.mix[...])
        return x + self.dropout(update) * self.weight[...] * self.scale[...]

    def attend(self, x, rotation, ctx):
        q, kv = (y.reshape(*x.shape[:-1], -1, 16) for y in (self.q(x), self.kv(x)))
        return attention(q, *jnp.split(kv, 2, axis=-2), ctx, rotation, scale=2).reshape(x.shape)


class Plain(Model):
    block = Block

    def __init__(self, config, placement):
        super().__init__(config, placement)
        rngs = nnx.Rngs(placement.seed)
        self.layers = nnx.List([self.block(rngs) for _ in range(config.num_layers)])
        self.norm = nnx.RMSNorm(64, rngs=rngs)

    def forward(self, x, ctx):
        x, rotation = 50 * x, rotation_at(ctx, Rope(theta=100), 16)
        for index, layer in enumerate(self.layers):
            x = ctx.run_layer(index, layer, x, rotation)
        return x

    def logits(self, hidden, ctx):
        return super().logits(hidden, ctx) * self.layers[0].scale[...]


def config_of(family, **changes):
    sizes = {"vocab_size": 321, "hidden_size": 64, "num_heads": 4, "num_kv_heads": 1}
    return ModelConfig.of(family, **sizes | {"num_layers": 2, "max_positions": 128} | changes)


def assert_engine_equals(llm, model, tolerance=1e-4):
    [result] = llm.generate(PROMPT, SCORED)
    [output], model = result.outputs, nnx.clone(model)
    model.eval()
    expected = jax.jit(lambda model: model(np.array(PROMPT + output.token_ids[:-1])))(model)
    found = np.concatenate([result.context_logits, output.generation_logits[1:]])
    assert distance(found, expected) < tolerance


def test_a_plain_model_is_paged_cached_drafted_sharded_and_swapped(tiny_folder, tmp_path):
    config = config_of(Plain, windows=[6, None])
    model, other = init_model(config), init_model(config, seed=1)
    heads = Medusa(write_heads(tmp_path, make_heads(vocab=321)), [[0, 0], [1]])
    with LLM(model, tokenizer=tiny_folder, drafter=heads, tensor_parallel_size=2, **SMALL) as llm:
        assert_engine_equals(llm, model)
        first, again = llm.generate(["Hello there, all of you"] * 2, greedy(8))
        assert first.outputs[0].text == again.outputs[0].text != "" and again.num_cached_tokens
        assert llm.stats().num_drafted_tokens

        llm.update_weights(other)
        expected = nnx.clone(jax.tree.map(jnp.copy, other))
        jax.tree.map(lambda array: array.delete(), other)  # as a training step would
        assert_engine_equals(llm, expected)

        weight = noise("q", 0, (64, 64)) / 8  # [outputs, inputs], as PyTorch has it
        llm.update_weights({"layers.1.q.weight": weight})
        expected.layers[1].q.kernel[...] = weight.T
        assert_engine_equals(llm, expected)


@pytest.mark.slow
def test_a_plain_model_runs_in_stages():
    model = init_model(config_of(Plain, windows=[6, None]))
    with LLM(model, pipeline_parallel_size=2, **SMALL) as llm:
        assert_engine_equals(llm, model)


def test_a_skip_across_stages_is_refused_even_if_it_hides_a_nan():
    def forward(self, x, ctx):
        first = ctx.run_layer(0, self.layers[0], 50 * x, rope(ctx))
        return ctx.run_layer(1, self.layers[1], first, rope(ctx)) + jnp.where(first > 0, first, 0)

    model = init_model(config_of(type("Gated", (Plain,), {"forward": forward})))
    with pytest.raises(ConfigError, match="Gated cannot run in 2 stages"):
        LLM(model, pipeline_parallel_size=2, **SMALL)


@pytest.mark.slow
def test_an_edited_model_runs_its_new_code(monkeypatch):
    model = init_model(config_of(Plain, num_layers=1))
    model.eval()
    before = model(np.array(PROMPT))
    for _ in range(2):
        with LLM(model, **SMALL) as llm:
            assert_engine_equals(llm, model)
        monkeypatch.setattr(Block, "__call__", lambda self, x, *rest: x - self.attend(x, *rest))
    assert distance(model(np.array(PROMPT)), before) > 0.1


@pytest.mark.slow
def test_code_that_promotes_to_float32_runs_in_16_bits(monkeypatch):
    attend = Block.attend
    monkeypatch.setattr(Block, "attend", lambda s, x, *rest: attend(s, x.astype("float32"), *rest))
    model = init_model(config_of(Plain, num_layers=1))
    with LLM(model, dtype="float16", **SMALL) as llm:
        assert_engine_equals(llm, model, 0.02)


def test_a_loaded_model_starts_an_engine_like_its_folder(llm, tiny_folder):
    with LLM(load_model(tiny_folder), tokenizer=tiny_folder, **SMALL) as live:
        assert_same(*(each.generate("Hello", greedy(12, logprobs=0)) for each in (live, llm)))
    with pytest.raises(ConfigError, match="give it unquantised"):
        LLM(load_model(tiny_folder, quantization="int8"))


def with_block(call):
    return type("Broken", (Plain,), {"block": type("Block", (Block,), {"__call__": call})})


def with_forward(forward):
    return type("Broken", (Plain,), {"forward": forward})


def with_init(change):
    def init(self, config, placement):
        Plain.__init__(self, config, placement)
        change(self)

    return type("Broken", (Plain,), {"__init__": init})


def rope(ctx):
    return rotation_at(ctx, Rope(), 16)


BROKEN = {
    "mixes tokens": (
        with_block(lambda s, x, *a: s.attend(x, *a) + x.cumsum(-2)),
        "mixes tokens",
    ),
    "counts its own positions": (
        with_forward(
            lambda s, x, ctx: Plain.forward(s, x + jnp.arange(x.shape[-2])[:, None] / 99, ctx)
        ),
        "ctx.positions",
    ),
    "mixes through a gate of zero": (
        with_block(lambda s, x, *a: s.attend(x, *a) + 0 * x.mean(-2)),
        "mixes tokens",
    ),
    "takes a maximum over tokens": (
        with_block(lambda s, x, *a: s.attend(x, *a) / jnp.nanmax(x)),
        "mixes tokens",
    ),
    "rematerialises attention": (
        with_block(lambda s, x, *a: jax.remat(s.attend)(x, *a)),
        "within remat",
    ),
    "returns a pair": (with_block(lambda s, x, *a: (s.attend(x, *a), 0)), "one array"),
    "gives a lazy array to lax": (
        with_block(lambda s, x, *a: s.attend(jax.lax.neg(x), *a)),
        "explicitly convert",
    ),
    "sums over axis 1": (
        with_block(lambda s, x, *a: s.attend(x, *a) + x.sum(1, keepdims=True)),
        "count axes from the end",
    ),
    "attends twice": (with_block(lambda s, x, *a: s.attend(s.attend(x, *a), *a)), "attends twice"),
    "never attends": (with_block(lambda s, x, *a: s.q(x)), "no layer calls"),
    "wants a batch axis": (with_block(lambda s, x, *a: x[0, 0, 0]), "without a batch axis"),
    "calls a layer itself": (with_forward(lambda s, x, c: s.layers[0](x, rope(c), c)), "outside"),
    "skips a layer": (
        with_forward(lambda s, x, ctx: ctx.run_layer(0, s.layers[0], x, rope(ctx))),
        "once for each layer",
    ),
    "has no forward": (with_forward(Model.forward), "must define forward"),
    "has no norm": (with_init(lambda s: delattr(s, "norm")), "self.norm"),
    "has too few layers": (with_init(lambda s: s.layers.pop()), "nnx.List of config.num_layers"),
    "has other state": (
        with_init(lambda s: setattr(s, "steps", nnx.BatchStat(jnp.zeros(3)))),
        "Broken.steps is not an nnx.Param",
    ),
}


@pytest.mark.parametrize("name", slow_but_for(["mixes tokens", "attends twice"], BROKEN))
def test_a_broken_contract_is_named(name):
    family, message = BROKEN[name]
    with pytest.raises(ConfigError, match=message):
        LLM(init_model(config_of(family)), **SMALL)


@pytest.mark.slow
def test_a_model_with_nnx_transforms_runs_several_steps_a_launch(monkeypatch):
    def forward(self, x, ctx):
        x = Plain.forward(self, x, ctx)
        return x + nnx.remat(lambda linear, x: linear(x))(self.layers[0].q, x)

    model, found = init_model(config_of(with_forward(forward))), []
    for count in 1, 4:
        monkeypatch.setattr("jaxllm.engine.startup.steps_a_launch", lambda *_, n=count: n)
        with LLM(model, **SMALL) as llm:
            found.append([delta.outputs[0].token_ids for delta in llm.stream([3, 4], greedy(17))])
    assert [len(deltas) for deltas in found] == [17, 5]
    assert np.hstack(found[0]).tolist() == np.hstack(found[1]).tolist()


def test_flaxs_own_layers_are_batch_invariant_for_the_sampler_and_the_trainer():
    options = {"dtype": "bfloat16", "batch_invariant": True}
    model = init_model(config_of(Plain), **options)
    with LLM(model, **SMALL, **options) as llm:
        [output] = llm.generate([PROMPT, [5] * 9], greedy(6, logprobs=0))[0].outputs
    found = jax.jit(lambda model: model.logprobs(np.array(PROMPT + output.token_ids)))(model)
    assert found[-6:].tolist() == chosen_logprobs(output)

    unordered = with_block(lambda s, x, *a: s.attend(x, *a).cumsum(-1))
    with pytest.raises(ConfigError, match="cannot fix the order of the model's cumsum"):
        LLM(init_model(config_of(unordered)), **SMALL, **options)


def test_mistakes_at_the_start_are_named():
    with pytest.raises(ConfigError, match=r"= \(4, 1, 16\), but its config has \(4, 2, 16\)"):
        LLM(init_model(config_of(Plain, num_kv_heads=2)))
    with pytest.raises(ConfigError, match=r"no layer of jaxllm\.layers to quantise"):
        LLM(init_model(config_of(Plain)), quantization="int8")
    with pytest.raises(ConfigError, match=r"must subclass jaxllm\.Model"):
        LLM(Block(nnx.Rngs(0)))
    with pytest.raises(ConfigError, match=r"subclass of jaxllm\.Model"):
        register_model("Block", Block)
    (model := init_model(config_of(Plain))).layers[1].dropout.rate = 0.1
    with pytest.raises(CheckpointError, match=r"only parameters: layers\.1\.dropout\.rate"):
        LLM(model)
    with pytest.raises(ConfigError, match="windows must be a list of 2"):
        config_of(Plain, windows=[4])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "olmo2", "phi4 mini"])
def test_our_own_families_keep_the_contract(name, tmp_path):
    check_contract(load_model(write_model(tmp_path, **VARIANTS[name])))


@pytest.mark.slow
def test_a_sharded_array_that_is_split_is_refused():
    class Split(Plain):
        def __init__(self, config, placement):
            super().__init__(config, placement)
            self.up = ColumnParallelLinear(64, 256, False, placement)
            self.down = RowParallelLinear(128, 64, False, placement)

        def forward(self, x, ctx):
            gate, up = jnp.split(self.up(500 * x, ctx), 2, axis=-1)
            return super().forward(self.down(gate * up, ctx), ctx)

    with pytest.raises(ConfigError, match="other logits on 2 devices"):
        LLM(init_model(config_of(Split)), tensor_parallel_size=2)


def test_a_tokenizers_folder_brings_its_settings_and_its_spare_tokens_are_refused(tmp_path):
    (write_tokenizer(tmp_path) / "generation_config.json").write_text('{"temperature": 0.3}')
    model = load_model(write_model(tmp_path / "model", vocab_size=299))
    with LLM(model, tokenizer=tmp_path, **SMALL) as llm:
        assert llm.get_default_sampling_params().temperature == 0.3
        with pytest.raises(RequestError, match=r"token '<\|assistant\|>', for which the model"):
            llm.generate({"prompt": "<|assistant|>", "prompt_table": np.ones((2, 64))})


@pytest.fixture(scope="module")
def gpt2():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/gpt2.py"))["GPT2"]


@pytest.mark.real_compiler
def test_the_example_gives_the_tokens_of_transformers(gpt2):
    records = recorded(name := "openai-community/gpt2")
    with LLM(name, **SMALL) as llm:
        results = llm.generate([record["prompt"] for record in records], greedy(24, logprobs=5))
    assert_equals_recording(results, records)


@pytest.mark.slow
def test_the_example_is_sharded_adapted_quantised_and_converted(gpt2, tmp_path):
    sizes = {"vocab_size": 320, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64}
    linears = {"attn.c_attn": (64, 192), "attn.c_proj": (64, 64), "mlp.c_fc": (64, 256)}
    linears = {
        f"h.{i}.{n}": s for i in (0, 1) for n, s in (linears | {"mlp.c_proj": (256, 64)}).items()
    }
    norms = dict.fromkeys(["ln_f", *(f"h.{i}.ln_{j}" for i in (0, 1) for j in (1, 2))], (64,))
    shapes = {"wte.weight": (320, 64), "wpe.weight": (64, 64), "h.0.attn.bias": (1, 1, 64, 64)}
    for name, shape in (linears | norms).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    tensors = {name: noise(name, 0, shape) / 8 + ("ln_" in name) for name, shape in shapes.items()}
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(sizes | {"architectures": ["GPT2LMHeadModel"]}))
    save_file(tensors, folder / "model.safetensors")

    factors, merged = {}, dict(tensors)
    for name, (inputs, outputs) in linears.items():
        a, b = noise(name, 1, (4, inputs)) / 8, noise(name, 2, (outputs, 4)) / 8
        factors |= {
            f"base_model.model.{name}.lora_{n}.weight": f for n, f in zip("AB", (a, b), strict=True)
        }
        merged[f"{name}.weight"] = tensors[f"{name}.weight"] + 2 * (b @ a).T
    settings = LORA | {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}
    prompt = {
        "prompt_token_ids": PROMPT,
        "adapter": write_adapter(tmp_path / "a", settings, factors),
    }

    model, params = load_model(folder), greedy(8, logprobs=0)
    with LLM(folder, tensor_parallel_size=2, **SMALL) as llm:
        assert_engine_equals(llm, model)
        adapted = llm.generate(prompt, params)
        llm.update_weights(merged)
        assert_same(llm.generate(PROMPT, params), adapted)
        llm.update_weights(folder)
        assert_engine_equals(llm, model)

    run("convert", folder, out := tmp_path / "out", "--quantization", "int8")
    with LLM(model, quantization="int8", **SMALL) as llm:
        assert_engine_equals(llm, load_model(out))
        assert_engine_equals(llm, model, 0.03)


def test_a_lora_outside_the_layers_is_refused(tmp_path):
    """The model might call that layer in `logits`, where an adapter would have no effect."""

    class WithHead(Plain):
        def __init__(self, config, placement):
            super().__init__(config, placement)
            self.head = ColumnParallelLinear(8, 8, False, placement)

    factors = {"A": noise("A", 0, (4, 8)), "B": noise("B", 0, (8, 4))}
    factors = {f"base_model.model.head.lora_{n}.weight": f for n, f in factors.items()}
    adapter = write_adapter(tmp_path, LORA | {"target_modules": ["head"]}, factors)
    with pytest.raises(CheckpointError, match=r"unknown tensors: .*head"):
        read_adapter(adapter, config_of(WithHead), np.dtype("float32"), 16)
