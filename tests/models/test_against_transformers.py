import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm import LLM, load_model
from tests.support.engines import SMOL, assert_equals_recording, greedy, recorded
from tests.support.marks import slow_but_for
from tests.support.tiny_models import ONE_A_FAMILY, VARIANTS, write_model

OPTIONS = {"max_num_seqs": 2, "max_num_batched_tokens": 64, "kv_cache_tokens": 1024}
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OLMO = "allenai/OLMo-2-0425-1B-Instruct"


def check_engine(name, folder, **options):
    records = recorded(name)
    with LLM(write_model(folder, **VARIANTS[name]), dtype="float32", **OPTIONS, **options) as llm:
        results = llm.generate([record["prompt"] for record in records], greedy(24, logprobs=5))
    assert_equals_recording(results, records)


def error_without_cache(model, record):
    ids = jnp.array([record["prompt"] + record["tokens"][:-1]] * 2)
    logprobs = jax.nn.log_softmax(jax.jit(lambda model: model(ids))(model))
    rows = np.asarray(logprobs[1, len(record["prompt"]) - 1 :])
    pairs = zip(rows, record["top"], strict=True)
    return max(abs(row[int(token)] - value) for row, top in pairs for token, value in top.items())


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in VARIANTS if name not in ONE_A_FAMILY])
def test_tiny_model_through_the_engine(name, tmp_path):
    """`test_families.py` has the other variants."""
    check_engine(name, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ONE_A_FAMILY)
def test_tiny_model_on_gpu(name, tmp_path):
    check_engine(name, tmp_path)


@pytest.mark.parametrize("name", VARIANTS)
def test_tiny_model_without_cache(name, tmp_path):
    model = load_model(write_model(tmp_path, **VARIANTS[name]))
    assert error_without_cache(model, recorded(name)[1]) < 1e-3


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(SMOL, marks=pytest.mark.real_compiler),
        pytest.param(OLMO, marks=pytest.mark.large),
    ],
)
def test_published_model(name):
    records = recorded(name)
    chats = [[{"role": "user", "content": record["question"]}] for record in records]
    with LLM(name, max_num_seqs=3, max_num_batched_tokens=128) as llm:
        results = llm.chat(chats, greedy(48, logprobs=5))
        texts = [llm.get_tokenizer().decode(r["tokens"], skip_special_tokens=True) for r in records]
    assert_equals_recording(results, records)
    assert [result.outputs[0].text for result in results] == texts


@pytest.mark.large
def test_published_granite_with_experts():
    """Its chat template writes today's date, so the prompts are the recorded ids."""
    records = recorded(GRANITE)
    with LLM(GRANITE, max_num_seqs=2, max_model_len=256) as llm:
        results = llm.generate([record["prompt"] for record in records], greedy(48, logprobs=5))
    assert_equals_recording(results, records)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.2), ("float16", 0.03)])
@pytest.mark.real_compiler
def test_16_bit_types(dtype, tolerance, tmp_path):
    record = recorded("llama")[1]
    model = load_model(write_model(tmp_path), dtype=dtype)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {dtype}
    assert error_without_cache(model, record) < tolerance

    prompts = [record["prompt"] + record["tokens"][:n] for n in range(0, 24, 5)]
    with LLM(tmp_path, dtype=dtype, **OPTIONS) as llm:
        results = llm.generate(prompts, greedy(1, logprobs=20))
    for result, top in zip(results, record["top"][::5], strict=True):
        found = result.outputs[0].logprobs[0]
        assert max(abs(found[int(i)].logprob - value) for i, value in top.items()) < tolerance


@pytest.mark.parametrize(
    "name", slow_but_for(["qwen3 bias"], ["qwen3 bias", "gpt-oss", "deepseek v2"])
)
def test_gradient_matches_finite_differences(name, tmp_path):
    model = load_model(write_model(tmp_path, **VARIANTS[name]), tensor_parallel_size=2)
    ids, experts = jnp.arange(24).reshape(2, 12), None
    if moe := model.config.moe:  # a step must not change them
        shape = 2, 11, *model.config.routed_shape
        experts = np.arange(np.prod(shape)).reshape(shape) % moe.num_experts

    @jax.jit
    def loss(model):
        logprobs = jax.nn.log_softmax(model(ids[:, :-1], experts))
        return -jnp.take_along_axis(logprobs, ids[:, 1:, None], axis=-1).mean()

    gradient = jax.grad(loss)(model)
    assert all(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(gradient))
    slope = sum(float((leaf**2).sum()) for leaf in jax.tree.leaves(gradient))
    step = 0.01 / slope
    up, down = (jax.tree.map(lambda w, g, s=s: w + s * g, model, gradient) for s in (step, -step))
    assert float(loss(up) - loss(down)) == pytest.approx(0.02, rel=0.02)
    assert model.hidden_states(ids).shape == (2, 12, 64)
