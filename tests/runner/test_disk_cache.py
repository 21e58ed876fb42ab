import os
import warnings

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxllm.runner.compile_cache import enable_compile_cache
from jaxllm.runner.program_cache import DiskProgramCache

GIB = 2**30


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """The folder of the compilation cache that an engine sets up if the program has none."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    names = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    before = {name: jax.config.values[name] for name in names}
    jax.config.update(names[0], None)
    enable_compile_cache()
    jax.config.update(names[1], 0)
    yield tmp_path / "jaxllm/xla"
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def compile_anew():
    return jax.jit(lambda x: x + 1).lower(1).compile()


def fill(folder):
    """Five sparse files of 1 GiB, of which 0 is the oldest."""
    folder.mkdir(exist_ok=True)
    for age in range(5):
        (folder / str(age)).touch()
        os.truncate(folder / str(age), GIB)
        os.utime(folder / str(age), (age, age))


def old_files(folder):
    return sorted(path.name for path in folder.iterdir() if len(path.name) == 1)


@pytest.mark.parametrize("is_the_programs_own", [False, True])
def test_a_truncated_entry_of_the_compilation_cache_is_replaced(
    is_the_programs_own, own_cache, monkeypatch
):
    if is_the_programs_own:
        monkeypatch.setenv("XDG_CACHE_HOME", str(own_cache / "elsewhere"))
    compile_anew()
    [entry] = own_cache.glob("*-cache")
    whole = entry.read_bytes()
    enable_compile_cache()
    assert entry.read_bytes() == whole
    for size in 100, 0:
        os.truncate(entry, size)
        enable_compile_cache()
        with warnings.catch_warnings(action="error"):
            assert compile_anew()(1) == 2
        assert entry.stat().st_size > 100


@pytest.mark.parametrize("subfolder", ["", "jaxllm-programs"])
def test_the_compilation_cache_drops_its_oldest_files_at_4_gib(own_cache, subfolder):
    fill(own_cache / subfolder)
    compile_anew()
    enable_compile_cache()
    assert old_files(own_cache / subfolder) == ["2", "3", "4"]


def test_a_folder_that_the_program_chose_keeps_its_files(own_cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(own_cache / "elsewhere"))
    fill(own_cache)
    enable_compile_cache()
    assert old_files(own_cache) == ["0", "1", "2", "3", "4"]


def test_the_program_cache_has_that_limit_in_any_folder(tmp_path, monkeypatch):
    fill(tmp_path)
    monkeypatch.setattr("jax.experimental.serialize_executable.serialize", lambda _: b"code")
    DiskProgramCache(tmp_path, [], "a model").store(tmp_path / "new", None)
    assert old_files(tmp_path) == ["2", "3", "4"] and (tmp_path / "new").exists()
