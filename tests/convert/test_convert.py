import shutil

import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm import LLM, CheckpointError, load_model
from jaxllm.speculative.medusa.load import find_heads
from jaxllm.speculative.medusa.tree_file import read_tree, tree_as_json
from jaxllm.speculative.tree import Tree
from jaxllm.weights.formats.json_file import read_json
from jaxllm.weights.source import Source
from jaxllm.weights.tensors import list_tensors
from tests.support.checkpoints import config_of
from tests.support.commands import run
from tests.support.engines import REFERENCES, SMALL, greedy, tokens
from tests.support.heads import in_vllm_layout, make_heads, without_projections, write_heads
from tests.support.tiny_models import MICRO, write_model
from tests.support.vision import write_vision_model

FIXTURE = REFERENCES / "converted.v1"
CHAT = [{"role": "user", "content": "Hi"}]
NORM = "weights/model.norm.weight"


def arrays(folder):
    return {n: t.read() for n, t in list_tensors(Source.find(str(folder)).weight_files()).items()}


def assert_same_arrays(found, expected):
    def exactly(tensors):
        return {name: (a.dtype, a.shape, a.tobytes()) for name, a in tensors.items()}

    assert exactly(found) == exactly(expected)


def heads_of(folder, model):
    heads = find_heads(Source.find(str(folder)), None, config_of(model))
    token_map = None if heads.token_map is None else heads.token_map.tolist()
    return heads.shape, token_map, {name: t.read().tolist() for name, t in heads.tensors.items()}


def change_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def test_the_tokens_are_the_sources_at_another_tensor_parallel_size(tiny_folder, llm, tmp_path):
    run("convert", tiny_folder, out := tmp_path / "new" / "out")
    assert list(out.parent.iterdir()) == [out]
    with LLM(out, tensor_parallel_size=2, **SMALL) as converted:
        assert tokens(converted.chat(CHAT, greedy(12))) == tokens(llm.chat(CHAT, greedy(12)))
    run("convert", out, tmp_path / "again")
    assert_same_arrays(arrays(tmp_path / "again"), arrays(tiny_folder))
    assert_same_arrays(ocp.PyTreeCheckpointer().restore(out / "weights"), arrays(tiny_folder))


def test_the_folder_of_the_first_format_still_opens():
    expected = read_json(REFERENCES / "converted.v1.json")
    with LLM(FIXTURE, dtype="float32", **SMALL) as llm:
        assert tokens(llm.chat(expected["messages"])) == [[expected["token_ids"]]]
        assert llm.stats().accepted_by_path.keys() == {(0,), (1,), (0, 0)}


def test_a_vision_model(tmp_path):
    model = write_vision_model(tmp_path / "model")
    run("convert", model, out := tmp_path / "out")
    assert_same_arrays(arrays(out), arrays(model))
    assert {p.name for p in model.glob("*.json")} < {p.name for p in out.iterdir()}
    LLM(out, **SMALL).close()
    change_tensors(model, lambda old: {n: t for n, t in old.items() if "connector" not in n})
    assert "connector" in run("convert", model, tmp_path / "bad", status=2).err


@pytest.mark.parametrize(
    ("tensors", "config"),
    [
        (make_heads(), {}),
        (without_projections(make_heads()), {}),
        (in_vllm_layout(make_heads(2, 2)), {"original_lm_head": True}),
        (in_vllm_layout(make_heads(vocab=9)) | {"token_map": np.arange(9) * 2}, {}),
    ],
)
def test_heads_of_each_layout(tensors, config, tiny_folder, tmp_path):
    heads = write_heads(tmp_path / "heads", tensors, **config)
    (heads / "medusa_tree.json").write_text(tree_as_json(Tree.from_paths([[0, 0], [1]]), []))
    run("convert", tiny_folder, out := tmp_path / "out", "--medusa", heads)
    assert heads_of(out, out) == heads_of(heads, tiny_folder)
    assert read_tree(out, 4) == read_tree(heads, 4)
    run("convert", out, one := tmp_path / "one", "--medusa-num-heads", 1)
    assert heads_of(one, one)[0].num_heads == read_tree(one, 4).max_depth == 1


def test_new_heads_replace_a_models_own_and_their_tree(tmp_path):
    heads = write_heads(tmp_path / "heads", make_heads(1, hidden=16, vocab=300))
    run("convert", FIXTURE, out := tmp_path / "out", "--medusa", heads)
    assert heads_of(out, out) == heads_of(heads, FIXTURE)
    assert read_tree(out, 4) is None


def test_heads_in_a_file_beside_the_model(tmp_path):
    model = write_heads(write_model(tmp_path / "model"), make_heads())
    run("convert", model, out := tmp_path / "out")
    assert heads_of(out, out) == heads_of(model, model)


@pytest.mark.parametrize("kind", ["fp8", "int8", "int4"])
def test_quantising_now_gives_what_quantising_at_load_does(kind, tmp_path):
    model, out = write_model(tmp_path / "model", num_hidden_layers=1), tmp_path / "out"
    run("convert", model, out, "--quantization", kind, "--kv-cache-dtype", "fp8")
    assert read_json(out / "config.json")["kv_cache_dtype"] == "fp8"
    with LLM(out, **SMALL) as a, LLM(model, quantization=kind, kv_cache_dtype="fp8", **SMALL) as b:
        assert tokens(a.generate([1, 2], greedy(12))) == tokens(b.generate([1, 2], greedy(12)))
    assert "already" in run("convert", out, tmp_path / "x", "--quantization", kind, status=2).err

    run("convert", out, tmp_path / "cast", "--dtype", "bf16")
    expected = {
        name: array if "_proj" in name else array.astype(ml_dtypes.bfloat16)
        for name, array in arrays(out).items()
    }
    assert_same_arrays(arrays(tmp_path / "cast"), expected)
    assert config_of(tmp_path / "cast").stored_dtype == "bfloat16"


def test_modelopts_scalars_heads_and_file_are_copied(tmp_path):
    def quantise(tensors):
        tensors |= {f"medusa_heads.{n}": t for n, t in make_heads(2, 1, 16, 24).items()}
        for name in [
            n for n in tensors if n.endswith("weight") and ("_proj" in n or "medusa" in n)
        ]:
            tensors[name] = tensors[name].astype(ml_dtypes.float8_e4m3fn)
            for scale in "weight_scale", "input_scale":
                tensors[name.replace("weight", scale)] = np.array(0.7, np.float32)
        return tensors

    model = change_tensors(write_model(tmp_path / "model", **MICRO), quantise)
    (model / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    run("convert", model, out := tmp_path / "out", "--medusa-num-heads", 1)
    expected = {n: a for n, a in arrays(model).items() if not n.startswith("medusa_heads.1")}
    assert_same_arrays(arrays(out), expected)
    assert heads_of(out, out)[0].scheme.kind == "fp8"


@pytest.mark.parametrize(
    ("change", "flags", "named"),
    [
        (lambda t: t | {"model.norm.weight": np.ones(3, "f")}, [], "shape"),
        (lambda t: t | {"model.norm.weight": np.ones(16, "u1")}, [], "uint8"),
        (lambda t: t | {"model.norm.weight": np.full(16, 1e6)}, ["--dtype", "half"], "bfloat16"),
        (lambda t: t, ["--medusa", "./absent"], "absent"),
        (lambda t: t, ["--medusa-num-heads", 2], "no Medusa heads"),
        (lambda t: t, ["--quantization", "int3"], "quantization"),
    ],
)
def test_a_bad_model_leaves_nothing(change, flags, named, tmp_path):
    model = change_tensors(write_model(tmp_path / "model", **MICRO), change)
    [line] = run("convert", model, tmp_path / "out", *flags, status=2).err.splitlines()
    assert named in line
    assert list(tmp_path.iterdir()) == [model]


def edit(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    ("file", "damage", "reason"),
    [
        (f"{NORM}/c/0", lambda path: path.unlink(), "model.norm.weight has"),
        (NORM, shutil.rmtree, "has 0 of"),
        (f"{NORM}/c/0", edit(lambda data: data[:-1]), "damaged"),
        (f"{NORM}/c/0", edit(lambda data: bytes([data[0] ^ 1]) + data[1:]), "checksum"),
        (f"{NORM}/c/0", edit(lambda data: data[:-1] + bytes([data[-1] ^ 1])), "cannot be read"),
        (f"{NORM}/zarr.json", edit(lambda data: data[::-1]), "cannot be read"),
        ("chat_template.jinja", lambda path: path.unlink(), "lacks chat_template.jinja"),
        ("jaxllm.json", lambda path: path.unlink(), "incomplete"),
        ("jaxllm.json", edit(lambda data: data[:99]), "not readable"),
        ("jaxllm.json", edit(lambda data: data.replace(b"shape", b"shapf")), "unusable"),
        ("jaxllm.json", edit(lambda data: b'{"format_version": 2}'), "upgrade jaxllm"),
    ],
)
def test_a_damaged_folder(file, damage, reason, tmp_path):
    damage((folder := shutil.copytree(FIXTURE, tmp_path / "copy")) / file)
    with pytest.raises(CheckpointError, match=reason):
        load_model(folder)
