from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.epilogue import Fp8Quant
from pallas_kernels.experts import Glu, reference, run_experts, wide
from pallas_kernels.experts.operands import ExpertMatmul, Finish
from pallas_kernels.float8 import FP8
from pallas_kernels.matmul import MatmulWeight
from pallas_kernels.routing import Choice
from pallas_kernels.target import Target
from tests.pallas_kernels.expert_cases import (
    EXPERT_CASES,
    FP8_CASES,
    MOSAIC_CASES,
    TUNED_CASES,
    Experts,
)

KIND, HOPPER = "experts", Target(90, 132)
CASES = EXPERT_CASES | FP8_CASES | TUNED_CASES | MOSAIC_CASES


@pytest.mark.parametrize("name", EXPERT_CASES | FP8_CASES)
def test_reference(name):
    CASES[name].check(CASES[name].run(Target()))


@pytest.mark.parametrize("name", EXPERT_CASES)
def test_interpreted_kernels(name, interpreted):
    CASES[name].check(interpreted[name])


@pytest.mark.slow
def test_kernels_compile_within_shared_memory(compile_kernels):
    """The widest weights and the largest tiles need the most."""
    for name in "sigmoid", "bfloat16, 1500 tokens", "mxfp4, 32 tokens":
        names = compile_kernels(CASES[name].function, CASES[name].arguments(), 132)
    assert set(names) == {"route_kernel", "sort_kernel", "arrange_kernel", "grouped_matmul_kernel"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Mosaic, GELU", "Mosaic, fp8"])
def test_interpreted_mosaic_kernel(name):
    case = replace(CASES[name], tokens=150, width=256)

    def run(x, choice, gate_up, down):
        return wide.run_experts(x, choice, gate_up, case.glu, down, Target(0, 3)).total()

    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):
        case.check(np.asarray(jax.jit(run)(*case.arguments()), float))


@pytest.mark.parametrize(
    ("changes", "target", "has_all_experts", "is_taken"),
    [
        ({}, HOPPER, True, True),
        ({"kind": "fp8 both"}, HOPPER, True, True),
        ({}, HOPPER, False, False),
        ({}, Target(90, 132, True), True, False),
        ({"tokens": 255}, HOPPER, True, False),
        ({"width": 768}, HOPPER, True, False),
        ({"hidden": 288}, HOPPER, True, False),
        ({"dtype": "float32"}, HOPPER, True, False),
        ({"kind": "fp8 type"}, HOPPER, True, False),
        ({"kind": "fp8 both", "group": 128}, HOPPER, True, False),
        ({"has_bias": True}, HOPPER, True, False),
        ({"has_lora": True}, HOPPER, True, False),
        ({"glu": Glu(limit=7.0)}, HOPPER, True, False),
    ],
)
def test_wide_experts_take_the_mosaic_kernel(changes, target, has_all_experts, is_taken, triton):
    case = replace(CASES["Mosaic, bfloat16"], **{"experts": 2, "hidden": 256} | changes)

    def run(x, choice, gate_up, down):
        return run_experts(x, choice, gate_up, case.glu, down, target, has_all_experts)

    assert ("sort_by_expert" not in str(jax.make_jaxpr(run)(*case.arguments()))) == is_taken


@pytest.mark.parametrize("tokens", [1, 64])
def test_work_on_a_cpu_follows_top_k_and_not_the_number_of_experts(tokens, monkeypatch):
    """Counts the rows that are multiplied, forwards and backwards, padding included."""
    rows = []

    def counting(function, operand):
        def counted(*arguments):
            jax.debug.callback(lambda: rows.append(len(arguments[operand])))
            return function(*arguments)

        return counted

    monkeypatch.setattr(reference, "dense", counting(reference.dense, 0))
    monkeypatch.setattr(reference, "einsum", counting(reference.einsum, 1))

    def work(experts, top_k):
        case = Experts(tokens=tokens, hidden=8, width=8, experts=experts, top_k=top_k)
        x, choice, *weights = case.arguments()
        choice = choice._replace(experts=np.tile(np.int32(np.arange(top_k)), (tokens, 1)))
        rows.clear()
        loss = jax.grad(
            lambda x, weights: case.function(Target())(x, choice, *weights).sum(), (0, 1)
        )
        jax.block_until_ready(loss(x, weights))
        jax.effects_barrier()
        return sum(rows)

    # Each of the two matmuls has one forward pass and two backward ones.
    assert [work(8, 2), work(256, 2), work(256, 4)] == [6 * tokens * k for k in (2, 2, 4)]


def test_gradients_equal_those_of_multiplying_by_every_expert():
    case = Experts(tokens=40, hidden=16, width=8, has_bias=True)
    x, (experts, weights), gate_up, down = jax.tree.map(np.nan_to_num, case.arguments())

    def ours(x, weights, gate_up, down):
        return case.function(Target())(x, Choice(experts, weights), gate_up, down)

    def plain(x, weights, gate_up, down):
        y = jnp.einsum("th,egwh->tegw", x, gate_up.weight.values) + gate_up.bias[None]
        y = jnp.einsum("tew,ehw->teh", jax.nn.silu(y[:, :, 0]) * y[:, :, 1], down.weight.values)
        return jnp.einsum(
            "tk,tke,teh->th", weights, jax.nn.one_hot(experts, 5), y + down.bias[None]
        )

    found, expected = (
        jax.jit(jax.grad(lambda operands, f=f: jnp.sin(f(*operands)).sum()))(
            (x, weights, gate_up, down)
        )
        for f in (ours, plain)
    )
    jax.tree.map(partial(np.testing.assert_allclose, atol=2e-5), found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_kernels_on_gpu(name):
    target, case = Target.of(jax.devices()[0]), CASES[name]
    assert target.uses_triton
    function, arguments = case.function(target), jax.device_put(case.arguments())
    results = [np.asarray(function(*arguments)) for _ in range(20)]
    case.check(results[0].astype(float))
    assert len({result.tobytes() for result in results}) == 1  # no race


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "tolerance"), [(16, 0.003), (512, 0.006)])
def test_fp8_sums_over_mixtrals_longest_rows(tokens, tolerance):
    """Large tiles leave their sums in the tensor cores. Rounding to FP8 itself costs about 0.04."""
    from pallas_kernels.experts.triton_launch import grouped_matmul, sort

    target, rng = Target.of(jax.devices()[0]), np.random.default_rng(0)
    x, weight = (rng.standard_normal((n, 14336), np.float32).astype(FP8) for n in (tokens, 256))
    ones = np.ones((1, 256, 1), np.float32)

    @jax.jit
    def product(x, weight):
        matmul = ExpertMatmul(MatmulWeight(weight[None], ones), None, Fp8Quant(ones[0, 0]), None)
        pairs = sort(jnp.zeros((tokens, 1), jnp.int32), 1, target)
        return grouped_matmul(x.astype(jnp.float16), matmul, pairs, Finish(), target)

    expected = x.astype(float) @ weight.astype(float).T
    error = np.linalg.norm(np.asarray(product(x, weight), float) - expected)
    print(f"{tokens} tokens: relative error {error / np.linalg.norm(expected):.5f}")
    assert error <= tolerance * np.linalg.norm(expected)
