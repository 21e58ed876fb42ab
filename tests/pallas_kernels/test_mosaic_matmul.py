"""Hopper's matmul for many tokens under batch invariance."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul import MatmulWeight, choose_kernel, mosaic_kernel
from pallas_kernels.target import Target


def operands(tokens, outputs, inputs, dtype):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((n, inputs), np.float32).astype(dtype) for n in (tokens, outputs)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "outputs", "dtype"), [(256, 512, "float32"), (264, 264, "bfloat16")]
)
def test_interpreted_kernel(tokens, outputs, dtype, capsys):
    """The ring wraps within a tile. Tiles that overlap write twice, which counts as a race."""
    x, weight = operands(tokens, outputs, 320, jnp.bfloat16)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=tokens == 256)):
        y = jax.jit(mosaic_kernel.matmul, static_argnums=(2, 3))(x, weight, dtype, Target(90, 3))
    expected = x.astype(float) @ weight.astype(float).T
    np.testing.assert_allclose(np.asarray(y, float), expected, jnp.finfo(dtype).eps, 1e-4)
    assert "RACE" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "dtype", "kernel"),
    [
        (4096, 4096, 4096, "bfloat16", "mosaic"),
        (1000, 4104, 576, "float16", "mosaic"),
        (256, 4096, 4096, "bfloat16", "split_k"),
        (64, 128256, 4096, "bfloat16", "split_k"),
        (1001, 4096, 4096, "bfloat16", "split_k"),
        (4096, 50257, 4096, "bfloat16", "split_k"),
        (4096, 4096, 4128, "bfloat16", "split_k"),
        (4096, 4096, 4096, "float32", "split_k"),
    ],
)
def test_it_is_chosen_where_it_suits(tokens, outputs, inputs, dtype, kernel):
    x, weight = (jax.ShapeDtypeStruct((n, inputs), dtype) for n in (tokens, outputs))
    chosen = []

    def choose(x, weight):
        chosen.append(choose_kernel(x, MatmulWeight(weight), dtype, Target(90, 132, True)))

    jax.eval_shape(choose, x, weight)
    assert chosen == [kernel]


def test_it_lowers_for_a_trainer_in_64_bit_mode():
    multiply = jax.jit(lambda x, w: mosaic_kernel.matmul(x, w, x.dtype, Target(90, 132)))
    with jax.enable_x64(True):
        traced = multiply.trace(*operands(128, 256, 128, jnp.bfloat16))
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "dtype", "result"),
    [
        ((4096, 6144, 4096), "bfloat16", "bfloat16"),
        ((1000, 4104, 576), "bfloat16", "float32"),
        ((3072, 1544, 64), "float16", "float16"),
    ],
)
def test_it_gives_the_triton_kernels_bits(sizes, dtype, result):
    from pallas_kernels.matmul.triton_launch import split_k

    target = Target(90, jax.devices()[0].core_count, True)
    x, weight = map(jnp.asarray, operands(*sizes, jnp.dtype(dtype)))
    [expected] = jax.jit(lambda x, w: split_k(x, MatmulWeight(w), result, target))(x, weight)
    multiply = jax.jit(lambda x, w: mosaic_kernel.matmul(x, w, result, target))
    assert all(jnp.array_equal(multiply(x, weight), expected) for _ in range(10))
