import pytest

from benchmarks.step_profile import IDLE, Kernel, shares


def test_a_kernel_is_not_charged_for_waiting():
    kernels = [Kernel("feed", 1, 7), Kernel("product", 0, 6), Kernel("product", 9, 10)]
    found = shares(kernels)
    assert found == pytest.approx({"product": 0.7, IDLE: 0.2, "feed": 0.1})
    assert list(found) == ["product", IDLE, "feed"]
