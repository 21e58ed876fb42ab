import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import float8
from pallas_kernels.epilogue import Epilogue, Fp8Quant, fused_epilogue
from pallas_kernels.matmul import MatmulWeight, SplitKOutput, matmul
from pallas_kernels.target import Target
from tests.pallas_kernels.matmul_cases import LLAMA_MATMULS, LOGITS_CASES, MATMUL_CASES, Matmul

KIND = "matmul"
CASES = MATMUL_CASES | LOGITS_CASES | LLAMA_MATMULS


@pytest.mark.parametrize("name", MATMUL_CASES)
def test_reference(name):
    CASES[name].check(CASES[name].run(Target()))


@pytest.mark.parametrize("name", MATMUL_CASES | LOGITS_CASES)
def test_interpreted_kernel(name, interpreted):
    CASES[name].check(interpreted[name])


@pytest.mark.parametrize("kind", ["int4", "int8", "fp8"])
@pytest.mark.slow
def test_kernel_compiles_within_shared_memory(kind, compile_kernels):
    for case in (case for case in LLAMA_MATMULS.values() if case.kind == kind and case.tokens > 1):
        names = compile_kernels(case.function, case.operands, 132)
    assert names == ["matmul_kernel"] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_kernel_on_gpu(name):
    target = Target.of(jax.devices()[0])
    assert target.uses_triton
    case = CASES[name]
    case.check(case.run(target))
    product, arguments = case.function(target), jax.device_put(case.operands)
    assert len({np.asarray(product(*arguments)).tobytes() for _ in range(20)}) == 1  # no race


def check_fp8_product(target, dtype, tokens, input_scale, tolerance, inputs=512):
    x, packed, weight = Matmul("fp8", tokens, 64, inputs, dtype=dtype).arguments
    x = x * np.logspace(-1, 2, tokens)[:, None].astype(x.dtype)
    # A prime as each row's largest: no quotient is then a tie, which could round either way.
    x[:, 0] = 251 * 2 ** np.ceil(np.log2(np.abs(x.astype(float)).max(1) / 251))
    packed = MatmulWeight(packed.values.view(float8.FP8), packed.scale, None)
    wide = x.astype(np.float32)
    scale = np.float32(input_scale or np.abs(wide).max(1, keepdims=True) / np.float32(448))
    rounded = np.clip(wide / scale, -448, 448).astype(float8.FP8).astype(float) * scale
    stored = input_scale and jnp.array([input_scale])

    @jax.jit
    def product(x, packed):
        rows, _ = fused_epilogue(SplitKOutput.of(x), Epilogue(quant=Fp8Quant(stored)), target)
        return matmul(rows, packed, dtype, target).total()

    result = product(x, packed)
    assert result.dtype == dtype
    expected = rounded @ weight.T
    error = np.linalg.norm(np.asarray(result, float) - expected, axis=1)
    assert (error <= tolerance * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.parametrize("target", [Target(), Target(89)], ids=["reference", "FP8 units"])
@pytest.mark.parametrize("input_scale", [None, 0.25])
@pytest.mark.parametrize("tokens", [1, 20])
def test_fp8_activations_are_rounded_token_by_token(target, input_scale, tokens):
    check_fp8_product(target, "float32", tokens, input_scale, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("input_scale", [None, 0.25])
@pytest.mark.parametrize("tokens", [1, 20, 70])
def test_fp8_product_on_gpu(dtype, input_scale, tokens):
    check_fp8_product(Target.of(jax.devices()[0]), dtype, tokens, input_scale, 1e-2, inputs=14336)


def test_fp8_saturates_and_keeps_nan():
    values = float8.from_bits(float8.to_bits(jnp.array([1e9, -jnp.inf, 465, 0.3, jnp.nan])))
    np.testing.assert_array_equal(values.astype(float), [448, -448, 448, 0.3125, np.nan])
