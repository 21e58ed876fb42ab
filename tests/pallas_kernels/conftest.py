import subprocess
import sys

import numpy as np
import pytest


@pytest.fixture(scope="session")
def triton():
    if sys.platform != "linux":
        pytest.skip("Triton runs on Linux only")


@pytest.fixture(scope="module")
def interpreted(triton, request, tmp_path_factory):
    """The result of each case of the module's `KIND` under Triton's interpreter."""
    path = tmp_path_factory.mktemp("interpreted") / "results.npz"
    command = [sys.executable, "-m", "tests.pallas_kernels.interpreter", request.module.KIND, path]
    subprocess.run(command, check=True, cwd=request.config.rootpath)
    return dict(np.load(path))


@pytest.fixture(params=[80, 89, 90, 100, 120])
def compile_kernels(triton, request, monkeypatch):
    """Takes `function(target)` to PTX, checks that the GPU can load it, and names its kernels."""
    from jax_triton import triton_lib

    from pallas_kernels import launch  # not before JAX's settings are made
    from pallas_kernels.target import Target

    compiled, compile_to_ptx = [], triton_lib.compile_ttir_inplace

    def record(*arguments):
        compiled.append(compile_to_ptx(*arguments))
        return compiled[-1]

    def compile_kernels(function, arguments, multiprocessors=1):
        target = Target(request.param, multiprocessors)
        function(target).trace(*arguments).lower(lowering_platforms=("cuda",))
        for kernel in compiled:
            assert f".target sm_{request.param}" in kernel.binary
            # CUDA 12.4 can assemble the first, and 12.9 the second.
            assert f".version {8.4 if request.param <= 90 else 8.8}" in kernel.binary
            assert kernel.shared_mem_bytes <= target.shared_memory_bytes
        return [kernel.name for kernel in compiled]

    monkeypatch.setattr(triton_lib, "compile_ttir_inplace", record)
    monkeypatch.setattr(launch, "_through_xla", launch._through_jax_triton)  # see test_launch.py
    return compile_kernels
