import os
import sys
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

# scripts/setup puts the CUDA plug-in here on machines with no GPU, to compile kernels with.
sys.path.append(str(Path(sys.prefix, "cuda-plugin")))


def wants_gpu(config):
    return config.getoption("markexpr").startswith("gpu")


def pytest_configure(config):
    if not wants_gpu(config):
        os.environ["JAX_PLATFORMS"] = "cpu"
        os.environ["JAX_NUM_CPU_DEVICES"] = "4"
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # workers and child processes inherit it
        cache = tempfile.TemporaryDirectory(prefix="jaxllm-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache.name
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"

    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if not wants_gpu(config):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="run with `-m gpu` on a GPU"))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A model of 320 rows with a tokenizer of 300 ids."""
    from tests.support.tiny_models import write_model
    from tests.support.tokenizers import write_tokenizer

    return write_tokenizer(write_model(tmp_path_factory.mktemp("tiny"), attention_bias=True))


@pytest.fixture(scope="session")
def adapters(tmp_path_factory):
    from tests.support.features import write_adapters

    return write_adapters(tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="session")
def llm(tiny_folder):
    """The plain engine: prompts run whole, nothing is cached, and the pool never runs short."""
    from jaxllm import LLM

    options = {"max_num_seqs": 16, "enable_prefix_caching": False, "kv_cache_tokens": 8192}
    with LLM(tiny_folder, dtype="float32", **options) as llm:
        yield llm
