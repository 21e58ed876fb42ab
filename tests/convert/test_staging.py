import errno
import shutil
import signal
import subprocess
import sys

import pytest

from convert.staging import staged
from jaxllm import CheckpointError, load_model
from tests.support.commands import run
from tests.support.engines import REFERENCES

FIXTURE = REFERENCES / "converted.v1"
KILLED_HALF_WAY = """
import os, runpy, signal, tqdm
calls = iter(range(8))
tqdm.tqdm.update = lambda *_: next(calls, None) is None and os.kill(os.getpid(), signal.SIGKILL)
runpy.run_module("convert", run_name="__main__")
"""


def snapshot(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "out")


def test_a_killed_run_leaves_the_old_model_and_the_next_clears_up(old, tmp_path):
    command = [sys.executable, "-c", KILLED_HALF_WAY, FIXTURE, old, "--force"]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert snapshot(old) == snapshot(FIXTURE)
    [unfinished] = tmp_path.glob(".out.converting/new")
    with pytest.raises(CheckpointError):
        load_model(unfinished)
    run("convert", FIXTURE, old, "--force", "--dtype", "float32")
    assert list(tmp_path.iterdir()) == [old]
    assert load_model(old).config.stored_dtype == "float32"


def test_a_model_that_was_set_aside_for_a_killed_run_comes_back(old, tmp_path):
    (work := tmp_path / ".out.converting").mkdir()
    old.rename(work / "old")
    assert "--force" in run("convert", FIXTURE, old, status=2).err
    assert snapshot(old) == snapshot(FIXTURE)


def test_a_full_disk_leaves_the_old_model(old, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("convert.conversion.write_manifest", fail)
    before = snapshot(tmp_path)
    assert "No space" in run("convert", FIXTURE, old, "--force", status=2).err
    assert snapshot(tmp_path) == before


def test_what_is_never_replaced(old, tmp_path):
    (other := tmp_path / "other").mkdir()
    (other / "config.json").touch()
    (link := tmp_path / "link").symlink_to(old)
    (noted := shutil.copytree(FIXTURE, tmp_path / "noted")).joinpath("notes.txt").touch()
    before = snapshot(tmp_path)
    for arguments, reason in [
        ((FIXTURE, old), "--force replaces it"),
        ((old, old, "--force"), "is being converted"),
        ((old, link, "--force"), "is being converted"),
        ((FIXTURE, old, "--force", "--medusa", old), "is being converted"),
        ((FIXTURE, other, "--force"), "only a converted model"),
        ((FIXTURE, noted, "--force"), "notes.txt"),
        ((FIXTURE, other / "config.json", "--force"), "is a file"),
        ((FIXTURE, other / "config.json" / "x"), "cannot be written"),
    ]:
        assert reason in run("convert", *arguments, status=2).err
    assert snapshot(tmp_path) == before


def test_one_run_at_a_time_into_an_empty_folder(tmp_path):
    (out := tmp_path / "out").mkdir()
    with staged(out, force=False) as folder:
        (folder / "mine").touch()
        assert "another conversion" in run("convert", FIXTURE, out, status=2).err
    assert [path.name for path in out.iterdir()] == ["mine"]


@pytest.mark.parametrize("mine", ["weights/mine.safetensors", "tokenizer.model", "notes/a.md"])
def test_force_spares_a_folder_with_anything_added(old, mine):
    (old / mine).parent.mkdir(exist_ok=True)
    (old / mine).write_text("mine")
    before = snapshot(old)
    assert mine in run("convert", FIXTURE, old, "--force", status=2).err
    assert snapshot(old) == before


def test_force_spares_a_folder_with_another_programs_jaxllm_json(old):
    (old / "jaxllm.json").write_text('{"port": 8000}')
    assert "only a converted model" in run("convert", FIXTURE, old, "--force", status=2).err


def test_a_model_that_was_set_aside_is_never_the_one_to_go(old, tmp_path):
    (work := tmp_path / ".out.converting").mkdir()
    old.rename(work / "old")
    old.mkdir()
    assert "being converted" in run("convert", work / "old", old, status=2).err
    assert "--force" in run("convert", FIXTURE, old, status=2).err
    assert snapshot(old) == snapshot(FIXTURE)


def test_the_output_keeps_its_permissions(tmp_path):
    (output := tmp_path / "out").mkdir(0o700)
    run("convert", FIXTURE, output)
    assert output.stat().st_mode & 0o777 == 0o700
