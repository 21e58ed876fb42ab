import gc
import os
import sys
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

# scripts/setup puts the CUDA plug-in here on machines with no GPU, to compile kernels with.
sys.path.append(str(Path(sys.prefix, "cuda-plugin")))

# Tiny models spend their time in the compiler, and these settings make it four times as fast.
QUICK_COMPILER = {
    "XLA_FLAGS": "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters "
    "--xla_cpu_parallel_codegen_split_count=1",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
}


# A test's set is the first of these that it is marked with. Unmarked tests are the quick set.
SETS = ("gpu", "large", "real_compiler", "slow")
# These folders run first, so that no worker starts a long file when the others are nearly done.
LONGEST_FIRST = ("serve", "pallas_kernels", "distributed", "speculative", "docs", "engine")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the slow tests with the quick ones")


def chosen_set(config):
    return next((name for name in SETS if config.getoption("markexpr").startswith(name)), None)


def pytest_configure(config):
    if chosen_set(config) != "gpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
        os.environ["JAX_NUM_CPU_DEVICES"] = "4"
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin
    if chosen_set(config) in (None, "slow") and "XLA_FLAGS" not in os.environ:
        os.environ |= QUICK_COMPILER
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # workers and child processes inherit it
        cache = tempfile.TemporaryDirectory(prefix="jaxllm-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache.name
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.02"

    config.add_cleanup(gc.unfreeze)  # or jaxlib reports leaks at exit

    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    running = {chosen_set(config), "slow"} if config.getoption("slow") else {chosen_set(config)}
    for item in items:
        own = next(filter(item.get_closest_marker, SETS), None)
        if own and own not in running:
            item.add_marker(pytest.mark.skip(reason=f"run with `-m {own}`"))
    ranks = {folder: rank for rank, folder in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def few_buckets(pytestconfig):
    """Makes engines in this process pad their steps to fewer sizes, and so compile less."""
    from tests.support.buckets import FEW_BUCKETS, USUAL_BUCKETS, using

    with using(USUAL_BUCKETS if chosen_set(pytestconfig) == "gpu" else FEW_BUCKETS):
        yield


@pytest.fixture
def usual_buckets():
    """Gives the engines that a test starts the buckets that users get, one token's among them."""
    from tests.support.buckets import USUAL_BUCKETS, using

    with using(USUAL_BUCKETS):
        yield


@pytest.fixture(scope="session", autouse=True)
def eager_sharing():
    """Runs every feature and family of this process over shared prefixes, wherever it has any."""
    from tests.support.sharing import EAGER, sharing

    with sharing(EAGER):
        yield


@pytest.fixture(scope="module")
def optimizer():
    """Turns LLVM's optimiser on, for a module that spends longer running steps than compiling."""
    import jax

    before = jax.config.values[name := "jax_disable_most_optimizations"]
    jax.config.update(name, False)
    yield
    jax.config.update(name, before)


@pytest.fixture(scope="module", autouse=True)
def spare_mappings():
    """Each program that JAX keeps holds memory mappings, of which Linux allows 65,530."""
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 35_000:
        gc.unfreeze()
        sys.modules["jax"].clear_caches()
        gc.collect()


@pytest.fixture(scope="module", autouse=True)
def quick_collector():
    """JAX's caches grow all through a run, until one collection takes seconds to walk them."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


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
    """The plain engine: prompts run whole, nothing is cached, and none is ever preempted."""
    from jaxllm import LLM

    options = {"max_num_seqs": 16, "enable_prefix_caching": False, "kv_cache_tokens": 16 * 256}
    with LLM(tiny_folder, dtype="float32", **options) as llm:
        yield llm
