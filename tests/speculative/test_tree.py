import json
import random
import re

import numpy as np
import pytest

from jaxllm import ConfigError, Medusa
from jaxllm.speculative.tree import Tree, usual_tree

# mc_sim_7b_63, from Medusa's authors, with a digit for each rank.
PUBLISHED = """
    0 1 2 3 4 5 6 7 8 9 00 01 02 03 04 05 06 07 08 09 10 11 12 13 14 15 16 20 21 22 30 31 40 50 60
    70 80 90 000 001 002 003 004 005 006 007 008 009 010 011 012 020 021 030 040 050 060 070 100
    101 200 0000 0001"""


def test_the_usual_tree_in_any_order_or_by_its_leaves():
    paths = [tuple(map(int, path)) for path in PUBLISHED.split()]
    assert (len(usual_tree()), set(usual_tree().paths)) == (64, {(), *paths})
    leaves = set(paths) - {path[:-1] for path in paths}
    assert len(leaves) == 42
    random.Random(0).shuffle(paths)
    assert Tree.from_paths(paths) == Tree.from_paths(leaves) == usual_tree()
    assert all(parent < node for node, parent in enumerate(usual_tree().parent))


def test_128_nodes_with_the_root():
    assert len(Tree.from_paths(Medusa("x", np.arange(127)[:, None]).choices)) == 128
    for choices in [[rank] for rank in range(128)], [[0] * 128], [[i, 0] for i in range(64)]:
        with pytest.raises(ConfigError, match="more than 128 nodes"):
            Medusa("x", choices)


@pytest.mark.parametrize(
    ("choices", "named"),
    [
        ("[]", "choices must"),
        ('"[[0]]"', "choices must"),
        ("[0, 1]", "choices[0] must"),
        ("[[0], []]", "choices[1] must"),
        ("[[0, 1.5]]", "choices[0][1] must"),
        ("[[true]]", "choices[0][0] must"),
        ("[[128]]", "choices[0][0] must"),
    ],
)
def test_bad_choices(choices, named):
    with pytest.raises(ConfigError, match=re.escape(named)):
        Medusa("x", json.loads(choices))
