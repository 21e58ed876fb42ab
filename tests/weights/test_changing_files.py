"""Files that are saved over while they are read give one version whole, or a refusal."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import filelock
import jax
import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save, save_file

from jaxllm import CheckpointError, load_model
from jaxllm.speculative.medusa.load import find_heads
from jaxllm.weights import load
from jaxllm.weights.source import Source
from jaxllm.weights.tensors import list_tensors
from jaxllm.weights.update import WeightUpdate
from tests.support import commands
from tests.support.checkpoints import config_of
from tests.support.engines import REFERENCES
from tests.support.heads import make_heads, write_heads
from tests.support.tiny_models import BASE, MICRO, changed, make_tensors, write_config, write_model
from tests.support.waiting import eventually

STORED = make_tensors(BASE | MICRO)
FILE = "model.safetensors"


def renamed(path):
    """The same tensors under a longer header."""
    save_file(load_file(path), new := path.with_name("new"), {"note": "x" * 100})
    new.rename(path)


def rewritten(path):
    """Other values in the same place."""
    data = save(changed(load_file(path)), {"format": "pt"})
    with path.open("r+b") as file:
        file.write(data)


def truncated(path):
    os.truncate(path, 0)


CHANGES = [renamed, rewritten, truncated, Path.unlink]


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "model", **MICRO)


@pytest.fixture
def model(tmp_path):
    """Its weights are not those of `folder`."""
    save_file(changed(STORED), write_config(tmp_path / "old", **MICRO) / FILE)
    return load_model(tmp_path / "old")


def values(model):
    return [np.array(leaf).tobytes() for leaf in jax.tree.leaves(model)]


def before_filling(monkeypatch, action):
    fill = load.fill
    monkeypatch.setattr(load, "fill", lambda *args: (action(), fill(*args)))


@pytest.mark.parametrize("change", CHANGES)
def test_a_first_load_is_refused(change, folder, monkeypatch):
    before_filling(monkeypatch, lambda: change(folder / FILE))
    with pytest.raises(CheckpointError, match=f"{FILE} changed while it was read"):
        load_model(folder)


def test_a_config_that_no_longer_belongs_to_the_weights(folder, monkeypatch):
    before_filling(monkeypatch, lambda: write_config(folder, **MICRO, rope_theta=500))
    with pytest.raises(CheckpointError, match=r"config\.json changed while"):
        load_model(folder)


def test_shards_that_are_replaced_one_by_one(folder, model):
    (folder / FILE).unlink()
    where = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(STORED)}
    for file in set(where.values()):
        save_file({name: STORED[name] for name in where if where[name] == file}, folder / file)
    (folder / f"{FILE}.index.json").write_text(json.dumps({"weight_map": where}))
    update = WeightUpdate(folder, model, None, None, False)
    shard = folder / "part-1.safetensors"
    save_file(changed(load_file(shard)), folder / "new")
    (folder / "new").rename(shard)
    with pytest.raises(CheckpointError, match=r"part-1\.safetensors changed while"):
        update.dry_run(model)


@pytest.mark.parametrize("change", CHANGES)
def test_an_update_is_refused_until_the_copy_begins(change, folder, model):
    before, update = values(model), WeightUpdate(folder, model, None, None, False)
    change(folder / FILE)
    with pytest.raises(CheckpointError, match=f"{FILE} changed while it was read"):
        update.dry_run(model)
    assert values(model) == before


@pytest.mark.parametrize("change", [renamed, Path.unlink])
def test_the_copy_reads_the_version_that_was_checked(change, folder, model):
    expected, update = values(load_model(folder)), WeightUpdate(folder, model, None, None, False)
    update.dry_run(model)
    change(folder / FILE)
    update.apply(model)
    assert values(model) == expected


def is_waiting_for(path):
    """Whether someone waits for a lease on this file, which only Linux tells."""
    lines = Path("/proc/locks").read_text().splitlines()
    own = [line for line in lines if f":{path.stat().st_ino} " in line]
    return any("->" in line or "BREAKING" in line for line in own)


def apply_beside(write, is_waiting, update, model):
    update.dry_run(model)
    (writer := threading.Thread(target=write)).start()
    eventually(lambda: not writer.is_alive() or is_waiting(), "the writer")
    update.apply(model)
    writer.join()


@pytest.mark.skipif(sys.platform != "linux", reason="needs file leases")
@pytest.mark.parametrize("change", [rewritten, truncated])
def test_a_writer_waits_for_the_copy(change, folder, model):
    path, expected = folder / FILE, values(load_model(folder))
    before = path.read_bytes()
    update = WeightUpdate(folder, model, None, None, False)
    apply_beside(lambda: change(path), lambda: is_waiting_for(path), update, model)
    assert values(model) == expected
    assert path.read_bytes() != before


def test_a_converted_folder_that_is_converted_again(folder, model, tmp_path, monkeypatch):
    commands.run("convert", folder, converted := tmp_path / "converted")

    def convert(source):
        commands.run("convert", source, converted, "--force")

    update = WeightUpdate(converted, model, None, None, False)
    convert(tmp_path / "old")
    with pytest.raises(CheckpointError, match="changed while it was read"):
        update.dry_run(model)

    def watched(descriptor, lock=filelock.lock_descriptor):
        if not lock(descriptor, blocking=False):
            waiting.set()
            lock(descriptor)

    convert(folder)
    waiting = threading.Event()
    monkeypatch.setattr(filelock, "lock_descriptor", watched)
    update = WeightUpdate(converted, model, None, None, False)
    apply_beside(lambda: convert(tmp_path / "old"), waiting.is_set, update, model)
    assert waiting.is_set()
    assert values(model) == values(load_model(folder))


def test_a_conversion_whose_source_changes_leaves_nothing(folder, tmp_path, monkeypatch):
    from convert import conversion

    write = conversion.write_tensors
    monkeypatch.setattr(
        conversion, "write_tensors", lambda *args: rewritten(folder / FILE) or write(*args)
    )
    assert "changed while" in commands.run("convert", folder, tmp_path / "out", status=2).err
    assert not (tmp_path / "out").exists()


def test_heads_are_those_that_were_found(folder, tmp_path):
    tensors = make_heads(hidden=16, vocab=24)
    path = write_heads(tmp_path / "heads", tensors) / "medusa_lm_head.safetensors"
    heads = find_heads(Source(path.parent), None, config_of(folder))
    renamed(path)
    for name, tensor in heads.tensors.items():
        np.testing.assert_array_equal(tensor.read(), tensors[name])


@pytest.mark.parametrize("source", ["zip.bin", "legacy.bin"])
def test_a_torch_file_that_is_replaced_or_truncated(source, tmp_path):
    path, name = tmp_path / "pytorch_model.bin", "model.norm.weight"
    first = list_tensors({shutil.copy(REFERENCES / source, path): None})[name]
    path.unlink()
    path.write_bytes(bytes(100_000))
    np.testing.assert_array_equal(first.read(), STORED[name])

    second = list_tensors({shutil.copy(REFERENCES / source, path): None})[name]
    truncated(path)
    with pytest.raises(CheckpointError, match="changed while it was read"):
        second.read()


def test_what_was_read_outlives_its_file(folder):
    """Touching a mapped file that has shrunk kills a process, so this runs in its own."""
    program = f"""
import os, pathlib
from jaxllm.weights.tensors import list_tensors
path = pathlib.Path({str(folder / FILE)!r})
array = list_tensors({{path: None}})["model.norm.weight"].read()
os.truncate(path, 0)
print(array.tolist())"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.strip() == str(STORED["model.norm.weight"].tolist())


def test_no_file_stays_open(folder, model):
    load_model(folder)
    update = WeightUpdate(folder, model, None, None, False)
    update.dry_run(model)
    update.apply(model)
    del update
    assert not [file for file in psutil.Process().open_files() if str(folder) in file.path]
