import json
import os
import pickle
import shutil
import zipfile
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from jaxllm import CheckpointError, load_model
from jaxllm.layers.sharding import Placement, abstract_mesh
from jaxllm.weights.assembly import local_rows
from jaxllm.weights.formats import torch_file
from jaxllm.weights.tensors import list_tensors
from tests.support.checkpoints import config_of
from tests.support.engines import REFERENCES
from tests.support.tiny_models import BASE, MICRO, make_tensors, write_config, write_model

TENSORS = make_tensors(BASE | MICRO)


@pytest.fixture
def folder(tmp_path):
    return write_config(tmp_path / "model", **MICRO)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return load_model(write_model(tmp_path_factory.mktemp("micro"), **MICRO))


def assert_loads_as(folder, expected, rtol=0):
    for a, b in zip(jax.tree.leaves(load_model(folder)), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol / 100)


def write_index(folder, name, shards):
    weight_map = {tensor: file for file, tensors in shards.items() for tensor in tensors}
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": weight_map}))


def write_shards(folder):
    shards = {f"part-{i}.safetensors": sorted(TENSORS)[i::2] for i in range(2)}
    for file, names in shards.items():
        save_file({name: TENSORS[name] for name in names}, folder / file)
    write_index(folder, "model.safetensors", shards)


def write_pickle(folder, content):
    with zipfile.ZipFile(folder / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(content, protocol=2))


def test_only_indexed_shards_are_read(folder, expected):
    write_shards(folder)
    (folder / "consolidated.safetensors").write_text("not read")
    (folder / "pytorch_model.bin").write_text("not read")
    (folder / "pytorch_model.bin.index.json").write_text("not read")
    assert_loads_as(folder, expected)


@pytest.mark.parametrize("file", ["zip.bin", "legacy.bin"])
def test_torch_files(file, folder, expected):
    shutil.copy(REFERENCES / file, folder / "pytorch_model.bin")
    (folder / "training_args.bin").write_text("not read")
    assert_loads_as(folder, expected)


def test_sharded_torch_files(folder, expected):
    files = [shutil.copy(path, folder) and path for path in REFERENCES.glob("shard-*.bin")]
    write_index(folder, "pytorch_model.bin", {f.name: torch_file.list_tensors(f) for f in files})
    assert_loads_as(folder, expected, rtol=2**-8)


def test_missing_shard(folder):
    with pytest.raises(CheckpointError, match=r"neither model\.safetensors nor pytorch_model"):
        load_model(folder)
    write_shards(folder)
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"missing shards: part-1\.safetensors"):
        load_model(folder)


def test_index_cannot_point_outside_the_folder(folder):
    write_index(folder, "model.safetensors", {"../other.safetensors": TENSORS})
    with pytest.raises(CheckpointError, match="no file name"):
        load_model(folder)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
@pytest.mark.parametrize("source", ["shards", "zip.bin", "legacy.bin"])
def test_truncated_file(source, share, folder):
    path = folder / ("part-0.safetensors" if source == "shards" else "pytorch_model.bin")
    write_shards(folder) if source == "shards" else shutil.copy(REFERENCES / source, path)
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(CheckpointError, match=f"{path.name} is truncated"):
        load_model(folder)


@pytest.mark.parametrize(
    "entry",
    [
        {},
        {"shape": [3]},
        {"shape": [-1, -2]},
        {"shape": [2.0]},
        {"data_offsets": [0, 8]},
        {"data_offsets": [8, 12], "shape": [1]},
        {"data_offsets": [12, 20]},
        {"data_offsets": [16, 8]},
        {"data_offsets": None},
        {"dtype": 4},
    ],
    ids=str,
)
def test_a_safetensors_header_is_judged_as_its_library_judges_it(entry, tmp_path):
    first = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    header = json.dumps({"a": first, "b": first | {"data_offsets": [8, 16]} | entry}).encode()
    path = tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(range(16)))
    if entry:
        with pytest.raises(SafetensorError):
            load_file(path)
        with pytest.raises(CheckpointError, match="truncated or damaged"):
            list_tensors({path: None})
    else:
        np.testing.assert_array_equal(list_tensors({path: None})["b"].read(), load_file(path)["b"])


def test_a_large_tensor_is_read_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxllm.weights.formats.file_version._BLOCK_BYTES", 100)
    save_file(TENSORS, path := tmp_path / "model.safetensors")
    for name, tensor in list_tensors({path: None}).items():
        np.testing.assert_array_equal(tensor.read(), TENSORS[name])


def test_a_process_reads_only_the_rows_of_its_own_devices(tmp_path):
    """Here a process holds the third and fourth of four shards, which share a KV head."""
    name, indices = "model.layers.0.self_attn.k_proj.weight", [(slice(2, 3),), (slice(3, 4),)]
    shards = {device: (*index, *[slice(None)] * 3) for device, index in enumerate(indices)}
    sharding = SimpleNamespace(addressable_devices_indices_map=lambda shape: shards)
    like = SimpleNamespace(shape=(4, 4, 2, 16), sharding=sharding)
    config = config_of(write_model(tmp_path, **MICRO))
    _, [_, part, _] = (
        config.build(Placement("float32", abstract_mesh(4)))
        .weight_map()
        .linears["layers", 0, "qkv"]
    )
    read = list_tensors({tmp_path / "model.safetensors": None})[name].read(local_rows(part, like))
    np.testing.assert_array_equal(read, TENSORS[name] * np.c_[[0, 0, 1, 1]])


def test_pickle_cannot_run_code(folder):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    write_pickle(folder, {"weight": Trap()})
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin.*mkdir"):
        load_model(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(("content", "named"), [({"step": 7}, "'step'"), ([], "list")])
def test_pickle_with_more_than_tensors(content, named, folder):
    write_pickle(folder, content)
    with pytest.raises(CheckpointError, match=named):
        load_model(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"lm_head.weight": None}, r"lacks.*lm_head\.weight"),
        ({"model.layers.0.mlp.up_proj.bias": np.zeros(8, "f4")}, r"no place.*up_proj\.bias"),
        ({"model.norm.weight": np.zeros(17, "f4")}, r"model\.norm\.weight has shape \(17,\)"),
        ({"model.norm.weight": np.zeros(16, "i1")}, r"model\.norm\.weight.*int8"),
    ],
)
def test_every_tensor_is_accounted_for(changes, named, folder):
    tensors = {name: t for name, t in (TENSORS | changes).items() if t is not None}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=named):
        load_model(folder)


def test_tied_embeddings_however_they_are_stored(folder, expected):
    write_config(folder, **MICRO, tie_word_embeddings=True)
    table = TENSORS["model.embed_tokens.weight"]
    rest = {name: t for name, t in TENSORS.items() if t.shape != table.shape}
    both = ["model.embed_tokens.weight", "lm_head.weight"]
    for names in both, both[:1], both[1:]:
        save_file(rest | dict.fromkeys(names, table), folder / "model.safetensors")
        model = load_model(folder)
        assert model.lm_head is None
        np.testing.assert_array_equal(model.embedding[...], table)

    save_file(TENSORS, folder / "model.safetensors")  # a head of its own is not thrown away
    assert_loads_as(folder, expected)


def test_an_untied_model_needs_its_head(folder):
    write_config(folder, **MICRO, tie_word_embeddings=False)
    tensors = {name: t for name, t in TENSORS.items() if name != "lm_head.weight"}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"lacks.*lm_head\.weight"):
        load_model(folder)


def test_dummy_weights_are_random_and_repeatable(folder):
    a, b = (load_model(folder, load_format="dummy") for _ in range(2))
    np.testing.assert_array_equal(a.embedding[...], b.embedding[...])
    assert np.std(a.embedding[...]) == pytest.approx(0.02, rel=0.2)
    assert not np.array_equal(a.embedding[...], a.lm_head[...])


def test_ids_outside_the_vocabulary_are_not_clamped(expected):
    finite = np.isfinite(expected([[1, 23], [1, 24], [-1, 1]])).all(axis=(1, 2))
    assert finite.tolist() == [True, False, False]
