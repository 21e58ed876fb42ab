import pytest

from benchmarks.step_profile import IDLE, Kernel, shares


def test_a_kernel_is_not_charged_for_waiting():
    kernels = [Kernel("fused_epilogue", 1, 7), Kernel("matmul", 0, 6), Kernel("matmul", 9, 10)]
    found = shares(kernels)
    assert found == pytest.approx({"matmul": 0.7, IDLE: 0.2, "fused_epilogue": 0.1})
    assert list(found) == ["matmul", IDLE, "fused_epilogue"]
