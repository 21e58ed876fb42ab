import os
import sys
from pathlib import Path

import pytest

# scripts/setup puts the CUDA plug-in here on machines with no GPU, to compile kernels with.
sys.path.append(str(Path(sys.prefix, "cuda-plugin")))


def wants_gpu(config):
    return config.getoption("markexpr").startswith("gpu")


def pytest_configure(config):
    if not wants_gpu(config):
        os.environ["JAX_PLATFORMS"] = "cpu"
        os.environ["JAX_NUM_CPU_DEVICES"] = "4"

    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if not wants_gpu(config):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="run with `-m gpu` on a GPU"))
