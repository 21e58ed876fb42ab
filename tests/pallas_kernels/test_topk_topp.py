import jax
import numpy as np
import pytest

from pallas_kernels.target import Target
from tests.pallas_kernels.topk_topp_cases import BROKEN_ROWS, ROWS, THRESHOLD_CASES, Threshold

KIND = "topk_topp"


@pytest.mark.parametrize("vocab", [1, 321, 2050])
def test_reference(vocab):
    case = Threshold(vocab, (*ROWS, *BROKEN_ROWS) if vocab > 1 else ("flat",))
    case.check(case.run(Target()))


@pytest.mark.parametrize("name", THRESHOLD_CASES)
def test_interpreted_kernel(name, interpreted):
    THRESHOLD_CASES[name].check(interpreted[name])


@pytest.mark.slow
def test_kernel_compiles(compile_kernels):
    case = THRESHOLD_CASES["Llama"]
    assert compile_kernels(case.function, case.arguments()) == ["threshold_kernel"]


@pytest.mark.gpu
@pytest.mark.parametrize("vocab", [321, 50257, 128256])
def test_kernel_on_gpu(vocab):
    case, target = Threshold(vocab, (*ROWS, *BROKEN_ROWS)), Target.of(jax.devices()[0])
    assert target.uses_triton
    cutoffs = case.run(target)
    case.check(cutoffs)
    alone = case.function(target)(*(argument[3:4] for argument in case.arguments()))
    np.testing.assert_array_equal(alone, cutoffs[3:4])
