from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.kv_pool import CacheLayer
from pallas_kernels.paged_attention import RaggedBatch, paged_attention, plan_attention
from pallas_kernels.target import Target
from tests.pallas_kernels.attention_cases import CASES, TO_COMPILE, Inputs

KIND = "attention"


@pytest.mark.parametrize("name", CASES)
def test_reference_equals_dense_attention(name):
    inputs = Inputs(CASES[name])
    np.testing.assert_allclose(inputs.run(Target()), inputs.dense(), atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_interpreted_kernel_equals_reference(name, interpreted):
    expected = Inputs(CASES[name]).run(Target())
    np.testing.assert_allclose(interpreted[name], expected, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize(("name", "dtype"), TO_COMPILE)
@pytest.mark.slow
def test_kernel_compiles_within_shared_memory(name, dtype, compile_kernels):
    inputs = Inputs(CASES[name], dtype)
    arguments = inputs.q, inputs.pool, inputs.batch
    names = compile_kernels(inputs.function, arguments, CASES[name].multiprocessors)
    assert names[0] == "attention_kernel"


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 5e-3), ("float32", 2e-6)])
def test_kernel_on_gpu(name, dtype, tolerance):
    check_on_gpu(name, dtype, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["split", "long prompt, window, tree"])
def test_float16_kernel_on_gpu(name):
    check_on_gpu(name, "float16", 1e-3)


def check_on_gpu(name, dtype, tolerance):
    target = Target.of(jax.devices()[0])
    assert target.uses_triton
    inputs = Inputs(CASES[name], dtype)
    result = inputs.run(replace(target, num_multiprocessors=CASES[name].multiprocessors))
    expected = inputs.dense()
    assert np.linalg.norm(result - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.gpu
def test_offsets_past_32_bits_on_gpu():
    entries, target = 2**23 + 64, Target.of(jax.devices()[0])  # each layer has over 2**31 elements
    kv = jax.random.normal(jax.random.key(0), (64, 1, 2, 128), jnp.bfloat16)
    fields = [0], [1], [0], [0], [[[entries // 64 - 1]]], [[1]], [0]

    @jax.jit
    def attend(batch):
        pool = jnp.zeros((2, entries, 1, 2, 128), jnp.bfloat16).at[1, -64:].set(kv)
        plan = plan_attention(
            batch, num_tokens=1, group=1, head_dim=128, page_size=64, target=target
        )
        layer = CacheLayer(jnp.int32(0), jnp.int32(1))
        return paged_attention(jnp.ones((1, 1, 1, 128), jnp.bfloat16), pool, layer, plan)

    result = attend(RaggedBatch(*(np.array(field, np.int32) for field in fields)))
    np.testing.assert_array_equal(result[0, 0, 0], kv[0, 0, 1])  # one key, so its value
