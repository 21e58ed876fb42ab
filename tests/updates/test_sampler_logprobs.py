"""With `batch_invariant=True`, the trainer's log-probabilities are the sampler's, bit for bit."""

import re
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxllm import LLM, ConfigError, SamplingParams, add_lora, load_model
from jaxllm.outputs import chosen_logprobs
from tests.support.engines import SMALL, SMOL_ON_GPU
from tests.support.tiny_models import ONE_A_FAMILY, VARIANTS, write_model
from tests.support.tokenizers import write_tokenizer

INVARIANT = {"dtype": "bfloat16", "batch_invariant": True}
LENGTHS, NUM_SAMPLED, TEMPERATURES = (3, 30, 9, 18), 10, np.float32([1, 0.7, 1, 1.3])
WIDTH = max(LENGTHS) + NUM_SAMPLED
logprobs = jax.jit(lambda model, *arguments, **options: model.logprobs(*arguments, **options))


def rollouts(folder, adapter=None, **options):
    """Returns padded rows of ids, and the sampler's log-probabilities with NaN elsewhere."""
    rng, params = np.random.default_rng(0), []
    prompts = [{"prompt_token_ids": rng.integers(296, size=n), "adapter": adapter} for n in LENGTHS]
    for seed, temperature in enumerate(TEMPERATURES):
        own = {"seed": seed, "logprobs_mode": "raw" if temperature == 1 else "processed"}
        own |= {"temperature": temperature, "logprobs": 0, "ignore_eos": True}
        params.append(SamplingParams(max_tokens=NUM_SAMPLED, **own))
    with LLM(folder, **INVARIANT | SMALL | options) as llm:
        results = llm.generate(prompts, params)
    ids, expected = np.zeros((4, WIDTH), np.int32), np.full((4, WIDTH), np.nan, np.float32)
    for row, (length, result) in enumerate(zip(LENGTHS, results, strict=True)):
        [output], end = result.outputs, length + NUM_SAMPLED
        ids[row, :end] = result.prompt_token_ids + output.token_ids
        expected[row, length:end] = chosen_logprobs(output)
    return ids, expected


def assert_same_bits(found, expected):
    np.testing.assert_array_equal(np.where(np.isnan(expected), np.nan, found), expected)


@pytest.fixture(scope="module")
def sampled(tiny_folder):
    return load_model(tiny_folder, **INVARIANT), *rollouts(tiny_folder)


def test_rows_padded_packed_and_mapped(sampled):
    model, ids, expected = sampled
    heat = TEMPERATURES[:, None]
    assert_same_bits(logprobs(model, ids, temperature=heat), expected)
    mapped = jax.vmap(lambda ids, heat: model.logprobs(ids, temperature=heat))
    assert_same_bits(jax.jit(mapped)(ids, heat), expected)
    row, column = np.nonzero(np.arange(WIDTH) < np.add(LENGTHS, NUM_SAMPLED)[:, None])
    packed = logprobs(model, ids[row, column], segment_ids=row, temperature=TEMPERATURES[row])
    assert_same_bits(packed, expected[row, column])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_trainers_own_mesh(kind, sampled):
    model, ids, expected = sampled
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    model = jax.device_put(model, NamedSharding(mesh, PartitionSpec()))
    ids = jax.device_put(ids, NamedSharding(mesh, PartitionSpec("data")))
    with jax.set_mesh(mesh):
        assert_same_bits(logprobs(model, ids, temperature=TEMPERATURES[:, None]), expected)


@pytest.mark.parametrize(
    ("name", "size", "dtype"),
    [
        pytest.param("qwen3.5 moe", 2, "bfloat16", marks=pytest.mark.slow),
        pytest.param("deepseek v3", 1, "float32", marks=pytest.mark.slow),
        *(
            pytest.param(name, 1, "bfloat16", marks=pytest.mark.gpu)
            for name in ONE_A_FAMILY
            if name != "phi4 mini"
        ),
    ],
)
def test_a_family_with_an_adapter(name, size, dtype, tmp_path):
    """LongRoPE is left out, since these texts pass its short context as they are sampled."""
    folder = write_tokenizer(write_model(tmp_path, **VARIANTS[name]))
    model = load_model(folder, dtype="float32", tensor_parallel_size=size, batch_invariant=True)
    model = add_lora(model, rank=12, alpha=5)
    rng, factors = np.random.default_rng(0), nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda x: x + rng.normal(0, 0.05, x.shape), factors))
    bank = {"max_loras": 3, "max_lora_rank": 64}
    ids, expected = rollouts(folder, model, dtype=dtype, tensor_parallel_size=size, **bank)
    scores = jax.jit(lambda m: m.astype(dtype).logprobs(ids, temperature=TEMPERATURES[:, None]))
    assert_same_bits(scores(model), expected)


@pytest.mark.slow
def test_the_gradient_and_replayed_experts_are_the_plain_models(tmp_path):
    folder, rng = write_model(tmp_path, **VARIANTS["qwen3 moe"]), np.random.default_rng(0)
    ids, weights = rng.integers(320, size=(2, 12)), rng.normal(size=(2, 12))
    experts = rng.random((2, 8, 2, 8)).argsort()[..., :3]

    @jax.jit
    @jax.value_and_grad
    def loss(model):
        return (weights * jnp.exp(model.logprobs(ids, experts, temperature=0.8) / 4)).sum()

    found, expected = (loss(load_model(folder, batch_invariant=each)) for each in (True, False))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(a - b) <= 1e-4 * np.linalg.norm(b) > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "int8"}, "not quantised"),
        ({"tensor_parallel_size": 4}, "a KV head for each"),
    ],
)
def test_what_cannot_match_is_refused(options, message, tiny_folder):
    with pytest.raises(ConfigError, match=message):
        load_model(tiny_folder, **INVARIANT, **options)


def test_a_cast_that_loses_the_engines_float32_parameters_is_refused(tmp_path):
    model = load_model(write_model(tmp_path, **VARIANTS["glm4 moe"]), batch_invariant=True)
    with pytest.raises(ValueError, match=r"keeps layers\.1\.moe\.choice_bias in float32"):
        jax.tree.map(lambda x: x.astype("bfloat16"), model).logprobs(np.arange(4))


def test_rows_past_longropes_short_context_are_refused(tmp_path):
    model = load_model(write_model(tmp_path, **VARIANTS["phi4 mini"]), **INVARIANT)
    with pytest.raises(ValueError, match="at most 16 tokens with LongRoPE, not 17"):
        model.logprobs(np.arange(17))


@pytest.mark.parametrize(
    ("where", "has_lora"),
    [
        pytest.param("CPU", False, marks=pytest.mark.real_compiler),
        *(pytest.param("GPU", has_lora, marks=pytest.mark.gpu) for has_lora in (False, True)),
    ],
)
def test_the_example_is_on_policy(where, has_lora, tiny_folder, tmp_path, pytestconfig, capsys):
    example = runpy.run_path(pytestconfig.rootpath / "examples/grpo.py")
    name = SMOL_ON_GPU if where == "GPU" else str(tiny_folder)
    example["train"](name, str(tmp_path / "out"), 5, 1e-3, has_lora, batch_invariant=True)
    assert re.findall(r"differ by (\S+)", capsys.readouterr().out) == ["0"] * 5
