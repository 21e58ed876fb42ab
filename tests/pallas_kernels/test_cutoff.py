import jax
import numpy as np
import pytest

from pallas_kernels.target import Target
from tests.pallas_kernels.cutoff_cases import BROKEN_ROWS, CUTOFF_CASES, ROWS, Cutoff

KIND = "cutoff"


@pytest.mark.parametrize("vocab", [1, 321, 2050])
def test_reference(vocab):
    case = Cutoff(vocab, (*ROWS, *BROKEN_ROWS) if vocab > 1 else ("flat",))
    case.check(case.run(Target()))


@pytest.mark.parametrize("name", CUTOFF_CASES)
def test_interpreted_kernel(name, interpreted):
    CUTOFF_CASES[name].check(interpreted[name])


@pytest.mark.slow
def test_kernel_compiles(compile_kernels):
    case = CUTOFF_CASES["Llama"]
    assert compile_kernels(case.function, case.arguments()) == ["cutoff_kernel"]


@pytest.mark.gpu
@pytest.mark.parametrize("vocab", [321, 50257, 128256])
def test_kernel_on_gpu(vocab):
    case, target = Cutoff(vocab, (*ROWS, *BROKEN_ROWS)), Target.of(jax.devices()[0])
    assert target.uses_triton
    cutoffs = case.run(target)
    case.check(cutoffs)
    alone = case.function(target)(*(argument[3:4] for argument in case.arguments()))
    np.testing.assert_array_equal(alone, cutoffs[3:4])
