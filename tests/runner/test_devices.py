"""GPUs that are older or newer than those that the kernels are tested on."""

import subprocess
import sys
from unittest.mock import Mock

import pytest

from jaxllm import ConfigError
from jaxllm.config import EngineOptions
from jaxllm.models.llama import Llama
from jaxllm.runner import cuda_driver, devices
from pallas_kernels.target import Target


def gpu(capability, version="cuda 13000"):
    client = Mock(platform_version=version)
    return Mock(platform="gpu", client=client, compute_capability=capability, core_count=40)


@pytest.mark.parametrize(
    ("capability", "dtype"), [("7.0", "float16"), ("7.5", "float16"), ("8.0", "bfloat16")]
)
def test_the_default_type_is_one_that_the_gpu_has(capability, dtype):
    config = Mock(stored_dtype="bfloat16", family=Llama)
    assert devices.choose_dtype(EngineOptions(), config, gpu(capability)) == dtype


@pytest.mark.parametrize("capability", ["7.5", "10.1", "13.0"])
def test_a_gpu_with_no_kernels_runs_the_reference_and_says_so(capability, caplog):
    target = devices.choose_target(gpu(capability), EngineOptions())
    assert not target.uses_triton
    devices.log_target(target, gpu(capability))
    assert f"no kernels for sm_{capability.replace('.', '')}" in caplog.text


def test_batch_invariance_is_refused_on_gpus_whose_order_is_unknown():
    with pytest.raises(ConfigError, match="batch_invariant needs a Hopper GPU or a CPU"):
        devices.choose_target(gpu("8.0"), EngineOptions(batch_invariant=True))


def test_another_makers_gpu_is_refused():
    with pytest.raises(ConfigError, match="not an NVIDIA GPU"):
        cuda_driver.card_memory(gpu("gfx942", "rocm 70000"))


def test_a_gpu_without_the_cuda_extra_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert not cuda_driver.has_memory_pools()
    with pytest.raises(ConfigError, match=r"cuda-bindings.*cuda12 or cuda13 extra"):
        cuda_driver.card_memory(gpu("9.0"))


COMPILING = """
import sys, tests.conftest
from pallas_kernels.target import Target
from tests.pallas_kernels.tree_cases import TREE_CASES
case = next(iter(TREE_CASES.values()))
for capability in map(int, sys.argv[1:]):
    traced = case.function(Target(capability, 20)).trace(*case.arguments())
    assert "triton" in traced.lower(lowering_platforms=("cuda",)).as_text()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux only")
def test_triton_compiles_for_every_gpu_that_gets_the_kernels(pytestconfig):
    """In a process of its own, since Triton aborts if its PTX version does not know the GPU."""
    capabilities = [str(number) for number in range(200) if Target(number).uses_triton]
    assert {"80", "110", "121"} < set(capabilities)
    command = [sys.executable, "-c", COMPILING, *capabilities]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath)
