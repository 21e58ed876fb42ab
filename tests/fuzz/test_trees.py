import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxllm import CheckpointError, ConfigError, Medusa
from jaxllm.speculative.medusa.tree_file import read_tree, tree_as_json
from jaxllm.speculative.tree import Tree
from tests.support.engines import REFERENCES
from tests.support.limits import at_most
from tests.support.mutations import damaged_bytes, damaged_json

STORED = (REFERENCES / "medusa_tree.v1.json").read_bytes()
PATHS = st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=5), min_size=1, max_size=20)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "medusa_tree.json"


def assert_is_a_tree_of(tree, paths):
    nodes = {tuple(path[:depth]) for path in paths for depth in range(len(path) + 1)}
    assert sorted(tree.paths) == sorted(nodes) and len(tree) <= 128
    assert all(parent < node for node, parent in enumerate(tree.parent))


@given(PATHS)
def test_any_paths_give_their_tree_and_survive_storing(file, paths):
    tree = Tree.from_paths(Medusa("x", paths).choices)
    assert_is_a_tree_of(tree, paths)
    file.write_text(tree_as_json(tree, []))
    assert_is_a_tree_of(read_tree(file.parent, num_heads=5), paths)


@settings(max_examples=200)
@given(PATHS.flatmap(damaged_json).filter(lambda paths: paths is not None))
def test_damaged_paths(paths):
    try:
        choices = Medusa("x", paths).choices
    except ConfigError as error:
        assert str(error).startswith("choices")
    else:
        assert_is_a_tree_of(Tree.from_paths(choices), paths)


@settings(max_examples=200)
@given(damaged_json(json.loads(STORED)).map(json.dumps).map(str.encode) | damaged_bytes(STORED))
def test_damaged_files(file, data):
    file.write_bytes(data)
    try:
        tree = read_tree(file.parent, num_heads=4)
    except CheckpointError as error:
        assert str(file) in str(error)
    else:
        assert_is_a_tree_of(tree, json.loads(data)["choices"])


@pytest.mark.parametrize(
    "paths",
    [[[i // 128, i % 128, *[0] * 125] for i in range(2000)], [[0] * 10**6]],
    ids=["many", "long"],
)
def test_a_huge_tree_is_refused_before_it_is_built(paths):
    with at_most(lines=50_000, megabytes=1), pytest.raises(ConfigError, match="128 nodes"):
        Medusa("x", paths)
