from dataclasses import replace

import jax
import numpy as np
import pytest

from pallas_kernels.target import Target
from pallas_kernels.tree_mask import ancestor_bits, sees
from tests.pallas_kernels.tree_cases import TREE_CASES, random_parents

KIND = "tree"
IN_16_BITS = {
    f"{name}, bfloat16": replace(case, dtype="bfloat16")
    for name, case in TREE_CASES.items()
    if name.startswith("compaction")
}


@pytest.mark.parametrize("num_nodes", [1, 31, 32, 33, 128])
def test_a_node_sees_itself_and_its_ancestors(num_nodes):
    parent = random_parents(np.random.default_rng(0), num_nodes)
    nodes, expected = np.arange(num_nodes), np.zeros((num_nodes, num_nodes), bool)
    for node in nodes:
        above = node
        while above >= 0:
            expected[node, above], above = True, parent[above]
    np.testing.assert_array_equal(sees(ancestor_bits(parent), nodes[:, None], nodes), expected)


@pytest.mark.parametrize("name", TREE_CASES)
def test_reference(name):
    np.testing.assert_array_equal(TREE_CASES[name].run(Target()), TREE_CASES[name].expected())


@pytest.mark.parametrize("name", TREE_CASES)
def test_interpreted_kernel(name, interpreted):
    np.testing.assert_array_equal(interpreted[name], TREE_CASES[name].expected())


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("path, 37 nodes", "child_kernel"), ("compaction, odd sizes, bfloat16", "compaction_kernel")],
)
def test_kernel_compiles(name, kernel, compile_kernels):
    case = (TREE_CASES | IN_16_BITS)[name]
    assert compile_kernels(case.function, case.arguments()) == [kernel]


@pytest.mark.gpu
@pytest.mark.parametrize("name", TREE_CASES | IN_16_BITS)
def test_kernel_on_gpu(name):
    case, target = (TREE_CASES | IN_16_BITS)[name], Target.of(jax.devices()[0])
    assert target.uses_triton
    np.testing.assert_array_equal(case.run(target), case.expected())
