from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import lora
from pallas_kernels.target import Target
from tests.pallas_kernels.lora_cases import LORA_CASES, Lora

KIND = "lora"
CASES = LORA_CASES | {
    "Llama": Lora(64, 4096, 8, (0, 0, 0, 0, 1, 2), 128, dtype="bfloat16"),
    "prompts, rank 256": replace(LORA_CASES["prompts"], rank=256, dtype="bfloat16"),
    "prompts, rank 256, float32": replace(LORA_CASES["prompts"], rank=256, dtype="float32"),
}


@pytest.mark.parametrize("name", [*LORA_CASES, "Llama"])
def test_reference(name):
    CASES[name].check(CASES[name].run(Target()))


@pytest.mark.parametrize("name", LORA_CASES)
def test_interpreted_kernels(name, interpreted):
    CASES[name].check(interpreted[name])


@pytest.mark.parametrize("name", ["one token", "prompts, rank 256", "prompts, rank 256, float32"])
@pytest.mark.slow
def test_kernels_compile_within_shared_memory(name, compile_kernels):
    names = compile_kernels(CASES[name].function, CASES[name].arguments(), 132)
    expand = "expand_gemv_kernel" if name == "one token" else "expand_kernel"
    assert names == ["shrink_kernel", expand]


@pytest.mark.slow
def test_projections_and_buckets_share_kernels(compile_kernels):
    for case in CASES["Llama"], Lora(8, 512, dtype="bfloat16"), Lora(192, 56, dtype="bfloat16"):
        names = compile_kernels(case.function, case.arguments(), 132)
    assert names == ["shrink_kernel", "expand_kernel"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_kernels_on_gpu(name):
    target = Target.of(jax.devices()[0])
    assert target.uses_triton
    CASES[name].check(CASES[name].run(target))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8])
def test_offsets_past_32_bits_on_gpu(tokens):
    layers, size, target = 2**13 + 1, 4096, Target.of(jax.devices()[0])

    @jax.jit
    def apply(layer, slot):
        bank = jnp.zeros((layers, 4, 16, size), jnp.bfloat16).at[layer, 3].set(1)
        operands = lora.Lora(jnp.ones((len(slot), size), jnp.bfloat16), bank, bank, layer, slot)
        return lora.expand(lora.shrink(operands, target), operands, target)

    result = apply(np.int32(layers - 1), np.full(tokens, 3, np.int32))
    np.testing.assert_array_equal(np.asarray(result, np.float32), 16 * size)
