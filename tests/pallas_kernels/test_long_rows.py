"""Hopper's attention kernel for long chunks of prompts, and its division of work with Triton's."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.paged_attention import reference
from pallas_kernels.target import Target
from tests.pallas_kernels.attention_cases import (
    GEMMA_GLOBAL,
    GEMMA_LOCAL,
    LLAMA_PROMPTS,
    LONG_ROW_CASES,
    Inputs,
)
from tests.pallas_kernels.mosaic_interpreter import interpreting

LLAMA_IN_FP8 = replace(LLAMA_PROMPTS, padded_to=1536, is_fp8=True)
CASES = LONG_ROW_CASES | {"Llama": LLAMA_PROMPTS, "Llama, fp8": LLAMA_IN_FP8}
CASES |= {"Gemma 4, local": GEMMA_LOCAL, "Gemma 4, global": GEMMA_GLOBAL}
TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3}
OTHER_ROWS = "pallas_kernels.paged_attention.triton_launch.attend"


def other_rows(q, pool, layer, plan, variant, shared_parts, out=0):
    return out + reference.attend(q, pool, layer, plan, variant)


def check_each_token(result, expected, tolerance):
    error, size = (
        np.linalg.norm(x.reshape(len(x), -1), axis=1) for x in (result - expected, expected)
    )
    assert (error <= tolerance * size).all()


@pytest.mark.parametrize("name", LONG_ROW_CASES)
@pytest.mark.slow
def test_interpreted_kernel_equals_dense_attention(name, triton, monkeypatch):
    monkeypatch.setattr(OTHER_ROWS, other_rows)
    inputs = Inputs(CASES[name], "bfloat16")
    with interpreting():
        result = inputs.run(Target(90, CASES[name].multiprocessors))
    check_each_token(result, inputs.dense(), TOLERANCES["bfloat16"])


@pytest.mark.parametrize(
    ("capability", "dtype", "changes", "is_used"),
    [
        (90, "bfloat16", {}, True),
        (90, "float16", {"head_dim": 64, "page_size": 256}, True),
        (89, "bfloat16", {}, False),
        (100, "bfloat16", {}, False),
        (90, "float32", {}, False),
        (90, "bfloat16", {"window": 200, "softcap": 50, "head_dim": 256}, True),
        (90, "bfloat16", {"is_fp8": True}, False),
        (90, "bfloat16", {"is_fp8": True, "padded_to": 1536}, True),
        (90, "bfloat16", {"head_dim": 512}, True),
        (90, "bfloat16", {"head_dim": 96}, False),
        (90, "bfloat16", {"page_size": 32}, False),
    ],
)
def test_it_lowers_only_where_it_suits(capability, dtype, changes, is_used, triton, monkeypatch):
    monkeypatch.setattr(OTHER_ROWS, lambda q, *_, **__: jnp.zeros_like(q))
    inputs = Inputs(replace(CASES["odd lengths"], **changes), dtype)
    traced = inputs.function(Target(capability, 132)).trace(inputs.q, inputs.pool, inputs.batch)
    assert ("mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()) == is_used


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_kernel_on_gpu(name, dtype):
    target = replace(Target.of(jax.devices()[0]), num_multiprocessors=CASES[name].multiprocessors)
    inputs = Inputs(CASES[name], dtype)
    attend, arguments = inputs.function(target), (inputs.q, inputs.pool, inputs.batch)
    results = [np.asarray(attend(*arguments)) for _ in range(10)]
    check_each_token(results[0].astype(float), inputs.dense(), TOLERANCES[dtype])
    assert len({result.tobytes() for result in results}) == 1  # no race


@pytest.mark.gpu
def test_offsets_past_32_bits_on_gpu():
    case = replace(CASES["odd lengths"], multiprocessors=132)
    inputs, target, num_pages = Inputs(case, "bfloat16"), Target.of(jax.devices()[0]), 2**17
    batch = inputs.batch._replace(page_table=inputs.batch.page_table + num_pages)

    @jax.jit
    def attend(q, pool, batch):  # 2**31 elements lie before the pages of each layer
        pool = jnp.pad(pool, [(0, 0), (num_pages * case.page_size, 0), *[(0, 0)] * 3])
        return inputs.function(target)(q, pool, batch)

    result = np.asarray(attend(inputs.q, inputs.pool, batch), float)
    check_each_token(result, inputs.dense(), TOLERANCES["bfloat16"])
