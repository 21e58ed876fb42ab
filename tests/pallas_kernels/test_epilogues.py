import jax
import pytest

from pallas_kernels.target import Target
from tests.pallas_kernels.epilogue_cases import EPILOGUE_CASES, GPU_EPILOGUE_CASES

KIND = "epilogue"
CASES = EPILOGUE_CASES | GPU_EPILOGUE_CASES


@pytest.mark.parametrize("name", CASES)
def test_reference(name):
    CASES[name].check(CASES[name].run(Target()))


@pytest.mark.parametrize("name", EPILOGUE_CASES)
def test_interpreted_kernel(name, interpreted):
    CASES[name].check(interpreted[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_kernel_on_gpu(name):
    CASES[name].check(CASES[name].run(Target.of(jax.devices()[0])))
