import os
import warnings

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxllm.runtime import devices
from jaxllm.runtime.program_cache import ProgramCache

GIB = 2**30


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """The folder of the compilation cache that an engine sets up if the program has none."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    names = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
    before = {name: jax.config.values[name] for name in names}
    jax.config.update(names[0], None)
    devices.enable_compile_cache()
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


def test_a_truncated_entry_of_the_compilation_cache_is_replaced(own_cache):
    compile_anew()
    [entry] = (path for path in own_cache.iterdir() if path.is_file())
    os.truncate(entry, 100)
    with warnings.catch_warnings(action="error"):
        assert compile_anew()(1) == 2
    assert entry.stat().st_size > 100

    os.utime(entry, (0, 0))
    inode = entry.stat().st_ino
    assert compile_anew()(1) == 2
    assert entry.stat().st_ino == inode and entry.stat().st_mtime > 0  # read, and marked as used


@pytest.mark.parametrize("subfolder", ["", "jaxllm-programs"])
def test_the_compilation_cache_drops_its_oldest_files_at_4_gib(own_cache, subfolder):
    fill(own_cache / subfolder)
    compile_anew()
    assert old_files(own_cache / subfolder) == ["2", "3", "4"]


def test_the_program_cache_has_that_limit_in_any_folder(tmp_path, monkeypatch):
    fill(tmp_path)
    monkeypatch.setattr("jax.experimental.serialize_executable.serialize", lambda _: b"code")
    ProgramCache(tmp_path, [], "a model").store(tmp_path / "new", None)
    assert old_files(tmp_path) == ["2", "3", "4"] and (tmp_path / "new").exists()
