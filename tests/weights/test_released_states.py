"""What a trainer saved with Orbax from release 0.1.0's `load_model` restores into today's."""

import re
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

from jaxllm import load_model
from tests.support.engines import REFERENCES


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folders that `tests/references/record_states.py` wrote."""
    folder = tmp_path_factory.mktemp("states")
    shutil.unpack_archive(REFERENCES / "states.v1.tar.xz", folder, filter="data")
    return folder


def random_model(folder, size):
    return load_model(folder, load_format="dummy", dtype="float32", tensor_parallel_size=size)


def assert_gives_the_recorded_logits(model, folder):
    outputs = np.load(folder / "outputs.npz")
    logits = jax.jit(lambda model, ids: model(ids))(model, outputs["token_ids"])
    np.testing.assert_allclose(logits, outputs["logits"], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "size", "form"),
    [
        ("qwen3", 1, "state"),
        ("qwen3", 1, "pure_dict"),
        ("qwen3", 1, "leaves"),
        ("qwen3", 4, "state"),
        ("tied", 2, "state"),
    ],
)
def test_a_saved_model_gives_the_logits_that_it_gave(name, size, form, saved):
    model = random_model(saved / name, size)
    state, (leaves, structure) = nnx.state(model), jax.tree.flatten(model)
    target = {"state": state, "pure_dict": nnx.to_pure_dict(state), "leaves": leaves}[form]
    restored = ocp.StandardCheckpointer().restore(saved / name / form, target)
    if form == "leaves":
        model = structure.unflatten(restored)
    else:
        nnx.update(model, restored)
    assert_gives_the_recorded_logits(model, saved / name)


def test_the_changelog_upgrades_a_state_with_repeated_kv_heads(saved, pytestconfig):
    text, folder = (pytestconfig.rootpath / "CHANGELOG.md").read_text(), saved / "repeated_kv"
    [code] = re.findall(r"^### Saved states.*?^```python\n(.*?)^```", text, re.M | re.S)
    model = random_model(folder, 4)
    shardings = [leaf.sharding for leaf in jax.tree.leaves(model)]
    exec(code, {"model": model, "STATE": folder / "state"})
    assert_gives_the_recorded_logits(model, folder)
    assert [leaf.sharding for leaf in jax.tree.leaves(model)] == shardings
