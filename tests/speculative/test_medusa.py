import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxllm import LLM, CheckpointError, ConfigError, Medusa, NGram
from jaxllm.layers.context import TrainingContext
from jaxllm.speculative.tree import usual_tree
from tests.support.engines import REFERENCES, SMALL, weights_of
from tests.support.heads import (
    head_logits,
    in_vllm_layout,
    make_heads,
    without_projections,
    write_heads,
)
from tests.support.tiny_models import BASE, MICRO, make_tensors, write_config, write_model

HEADS, DEEP = make_heads(), make_heads(num_blocks=2)
LM_HEAD = make_tensors(BASE)["lm_head.weight"]
TOKEN_MAP = np.random.RandomState(0).permutation(320)[:50]
TREE = REFERENCES / "medusa_tree.v1.json"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


def start(model, drafter="auto", **options):
    with LLM(model, drafter=drafter, **SMALL | options) as llm:
        return weights_of(llm)


def check_guesses(weights, tensors, num_heads=3, projection=None, ids=None):
    model, drafter, _ = weights
    config = model.config
    hidden = np.random.RandomState(1).randn(5, config.hidden_size).astype(np.float32)
    logits = np.stack([head_logits(tensors, hidden, i, projection) for i in range(num_heads)])
    ids = np.arange(config.vocab_size) if ids is None else ids
    np.testing.assert_allclose(
        drafter.heads(hidden, model, TrainingContext()), logits[..., ids], atol=1e-4
    )

    real = ids[ids < config.vocab_size - 9]  # the rest is padding
    best = real[np.argsort(-logits[..., real])[..., :10]].swapaxes(0, 1)
    np.testing.assert_array_equal(
        drafter.draft_tokens(model, TrainingContext(), hidden, config.vocab_size - 9, 10), best
    )


def test_a_file_that_pytorch_saved(tmp_path):
    """As in the published Vicuna heads, the config miscounts them."""
    model, folder = write_model(tmp_path / "model", **MICRO), tmp_path / "heads"
    folder.mkdir()
    file = shutil.copy(REFERENCES / "medusa_lm_head.pt", folder)
    (folder / "config.json").write_text('{"medusa_num_heads": 2, "medusa_num_layers": 1}')
    tensors = make_heads(5, 1, MICRO["hidden_size"], MICRO["vocab_size"])
    check_guesses(start(model, Medusa(folder)), tensors, 4)
    check_guesses(start(model, Medusa(file, [[0] * 5])), tensors, 5)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("tensors", [HEADS, DEEP], ids=["1 block", "2 blocks"])
def test_own_projections(tensors, size, model, tmp_path):
    heads = Medusa(write_heads(tmp_path, tensors))
    check_guesses(start(model, heads, tensor_parallel_size=size), tensors)


def test_the_models_projection(model, tmp_path):
    heads = Medusa(write_heads(tmp_path, without_projections(HEADS)))
    check_guesses(start(model, heads), HEADS, projection=LM_HEAD)


@pytest.mark.parametrize("prefix", ["", "medusa_heads."])
@pytest.mark.parametrize("bias", [False, True])
def test_vllm_layout(bias, prefix, model, tmp_path):
    tensors = {name: t for name, t in DEEP.items() if bias or "bias" not in name}
    stored = {prefix + name: t for name, t in in_vllm_layout(tensors).items()}
    write_heads(tmp_path, stored, "model.safetensors", model_type="medusa")
    check_guesses(start(model, Medusa(tmp_path)), tensors)


def test_vllm_layout_with_one_projection(model, tmp_path):
    stored = in_vllm_layout(without_projections(HEADS)) | {"lm_heads.0.weight": HEADS["1.1.weight"]}
    write_heads(tmp_path, stored, "model.safetensors", original_lm_head=True)
    check_guesses(start(model, Medusa(tmp_path)), HEADS, projection=HEADS["1.1.weight"])


@pytest.mark.parametrize("prefix", ["", "medusa_heads."])
@pytest.mark.parametrize("is_cut", [False, True])
def test_vllm_layout_with_a_token_map(is_cut, prefix, model, tmp_path):
    stored = {
        prefix + name: t[TOKEN_MAP] if is_cut and "lm_heads" in name else t
        for name, t in in_vllm_layout(HEADS).items()
    }
    write_heads(tmp_path, stored | {"token_map": TOKEN_MAP}, "model.safetensors")
    check_guesses(start(model, Medusa(tmp_path)), HEADS, ids=TOKEN_MAP)


@pytest.mark.parametrize("prefix", ["medusa_head.", "medusa_heads."])
def test_heads_among_the_models_tensors(prefix, model, tmp_path):
    tensors = make_tensors(BASE) | {prefix + name: t for name, t in HEADS.items()}
    save_file(tensors, write_config(tmp_path) / "model.safetensors")
    check_guesses(start(tmp_path), HEADS)
    check_guesses(start(tmp_path, Medusa(tmp_path, num_heads=2)), HEADS, 2)
    check_guesses(start(model, Medusa(tmp_path)), HEADS)
    assert start(tmp_path, None).drafter is None
    assert start(tmp_path, NGram()).drafter.needs.reads_history


def test_heads_beside_the_model(model, tmp_path):
    check_guesses(start(write_heads(write_model(tmp_path), HEADS)), HEADS)
    assert start(model).drafter is None


def test_random_heads_take_their_shape_from_the_config(tmp_path):
    (tmp_path / "config.json").write_text('{"medusa_num_heads": 2, "version": "2"}')
    heads = start(write_config(tmp_path / "m"), Medusa(tmp_path), load_format="dummy").drafter.heads
    assert (heads.blocks[0].weight.shape, heads.projection) == ((2, 64, 64), None)


def test_which_tree_is_used(model, tmp_path):
    def paths(**arguments):
        return start(model, Medusa(tmp_path, **arguments)).drafter.tree.paths[1:]

    write_heads(tmp_path, HEADS)
    assert set(paths()) == {path for path in usual_tree().paths if 0 < len(path) <= 3}
    assert paths(num_heads=1) == tuple((rank,) for rank in range(10))
    shutil.copy(TREE, tmp_path / "medusa_tree.json")
    assert paths() == ((0,), (0, 0), (1,), (0, 0, 0), (1, 0))
    assert paths(num_heads=2) == ((0,), (0, 0), (1,), (1, 0))
    assert set(paths(choices=[[2, 1], [0]])) == {(0,), (2,), (2, 1)}


def lacking(name):
    return {other: tensor for other, tensor in HEADS.items() if not other.startswith(name)}


@pytest.mark.parametrize(
    ("tensors", "reason"),
    [
        (make_heads(hidden=32), "has shape (32, 32), but this model calls for (64, 64)"),
        (make_heads(vocab=300), "has shape (300, 64), but this model calls for (320, 64)"),
        (lacking("1."), "lacks tensors that this model calls for: 1.0.linear.bias"),
        (lacking("2.1.weight"), "2.1.weight"),
        (lacking("0.0.linear.bias"), "0.0.linear.bias"),
        (HEADS | {"0.0.linear.weight_scale": np.ones(1, "f4")}, "0.0.linear.weight_scale"),
        (HEADS | {"0.1.weight": np.ones((320, 64), "i1")}, "unsupported type int8"),
        (HEADS | {"token_map": np.array([5, 320])}, "token_map"),
        (without_projections(HEADS) | {"token_map": TOKEN_MAP}, "no projection"),
        ({"fc.weight": LM_HEAD}, "no Medusa heads in a known layout; its tensors are: fc.weight"),
    ],
)
def test_heads_that_do_not_fit(tensors, reason, tmp_path):
    """The model has no weights, so these are refused before any is read."""
    with pytest.raises(CheckpointError, match=re.escape(reason)):
        start(write_config(tmp_path / "model"), Medusa(write_heads(tmp_path / "heads", tensors)))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"choices": [[0, 0, 0, 1]]}, r"\[0, 0, 0, 1\] in choices needs 4 heads, but .* holds 3"),
        ({"choices": [[0, 0]], "num_heads": 1}, "needs 2 heads, but num_heads=1"),
        ({"num_heads": 4}, "num_heads=4, but there are 3"),
        ({"choices": [[60]]}, "61 guesses of a head, but the heads know only 50"),
    ],
)
def test_trees_that_do_not_fit(arguments, reason, model, tmp_path):
    write_heads(tmp_path, HEADS | {"token_map": TOKEN_MAP})
    with pytest.raises(ConfigError, match=reason):
        start(model, Medusa(tmp_path, **arguments))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"format_version": 2}, "upgrade jaxllm"),
        ({"chances": [0.5]}, "one for each path"),
        ({"chances": [0.1, 0.2, 0.15, 0.1, 0.05]}, "less likely"),
        ({"choices": [[0] * n for n in range(1, 6)]}, "needs 5 heads, but there are 3"),
        ({"choices": None}, "choices"),
    ],
)
def test_a_bad_tree_file(changes, reason, model, tmp_path):
    (tmp_path / "medusa_tree.json").write_text(json.dumps(json.loads(TREE.read_text()) | changes))
    with pytest.raises(CheckpointError, match=reason):
        start(model, Medusa(write_heads(tmp_path, HEADS)))


def test_heads_and_model_mixed_up(model, tmp_path):
    write_heads(tmp_path, HEADS, medusa_num_heads=3, base_model_name_or_path="a/b")
    with pytest.raises(CheckpointError, match="a/b"):
        start(tmp_path)
    with pytest.raises(CheckpointError, match="no Medusa heads"):
        start(model, Medusa(model))
    with pytest.raises(ConfigError, match="Medusa"):
        start(model, str(tmp_path))
