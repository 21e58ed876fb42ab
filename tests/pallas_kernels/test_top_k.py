import jax
import pytest

from pallas_kernels.target import Target
from tests.pallas_kernels.top_k_cases import LARGE_CASES, TOP_K_CASES

KIND = "top_k"
ALL_CASES = TOP_K_CASES | LARGE_CASES


@pytest.mark.parametrize("name", ALL_CASES)
def test_reference(name):
    ALL_CASES[name].check(ALL_CASES[name].run(Target()))


@pytest.mark.parametrize("name", TOP_K_CASES)
def test_interpreted_kernels(name, interpreted):
    TOP_K_CASES[name].check(interpreted[name])


@pytest.mark.slow
def test_kernels_compile(compile_kernels):
    case = LARGE_CASES["a tree's level"]
    assert compile_kernels(case.function, case.arguments()) == ["blocks_kernel", "select_kernel"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALL_CASES)
def test_kernels_on_gpu(name):
    target = Target.of(jax.devices()[0])
    assert target.uses_triton
    ALL_CASES[name].check(ALL_CASES[name].run(target))
