import jax
import numpy as np
import pytest

from pallas_kernels.target import Target
from tests.pallas_kernels.expert_cases import EXPERT_CASES, FP8_CASES, WIDE_CASES

KIND = "experts"
CASES = EXPERT_CASES | FP8_CASES | WIDE_CASES


@pytest.mark.parametrize("name", EXPERT_CASES | FP8_CASES)
def test_reference(name):
    CASES[name].check(CASES[name].run(Target()))


@pytest.mark.parametrize("name", EXPERT_CASES)
def test_interpreted_kernels(name, interpreted):
    CASES[name].check(interpreted[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_kernels_on_gpu(name):
    target, case = Target.of(jax.devices()[0]), CASES[name]
    assert target.uses_triton
    function, arguments = case.function(target), jax.device_put(case.arguments())
    results = [np.asarray(function(*arguments)) for _ in range(20)]
    case.check(results[0].astype(float))
    assert len({result.tobytes() for result in results}) == 1  # no race
