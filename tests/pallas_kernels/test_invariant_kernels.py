import jax
import pytest

from pallas_kernels.target import Target
from tests.pallas_kernels.invariance_cases import GPU_INVARIANCE_CASES, INVARIANCE_CASES

KIND = "invariance"
CASES = INVARIANCE_CASES | GPU_INVARIANCE_CASES


@pytest.mark.slow
@pytest.mark.parametrize("name", INVARIANCE_CASES)
def test_interpreted_kernels(name, interpreted):
    CASES[name].check(interpreted[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_kernels_on_gpu(name):
    target = Target.of(jax.devices()[0])
    assert target.is_hopper
    CASES[name].check(CASES[name].run(target))
