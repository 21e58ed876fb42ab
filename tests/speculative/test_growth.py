"""Trees that are grown from a drafter's probabilities."""

import heapq
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from jaxllm.runner.context import StepContext
from jaxllm.speculative import growth
from jaxllm.speculative.drafter import DraftInputs
from jaxllm.speculative.tree import GrownTree, Tree, usual_tree
from jaxllm.speculative.tree_arrays import TreeArrays
from pallas_kernels.target import Target
from pallas_kernels.tree_mask import ancestor_bits

VOCAB, ROWS = 20, 8


def grown(tree, table, num_token_ids=VOCAB):
    """`table[depth, token]` has the logits after a node. Row r starts from token r."""
    roots = jnp.arange(ROWS)
    inputs = DraftInputs(None, StepContext(Target()), None, roots, roots, None, num_token_ids)

    def expand(state, depth, parent, token):
        return state, jnp.asarray(table)[depth, token]

    def run():
        return growth.grow(tree, inputs, None, ((), table[0, :ROWS, None]), expand, False)[1]

    return jax.device_get(jax.jit(run)())


def paths_of(tokens, parent):
    paths = [()]
    for node, token in enumerate(tokens, 1):
        assert 0 <= parent[node] < node
        paths.append((*paths[parent[node]], token))
    return paths


def logits(depth, spread):
    return np.random.default_rng(0).normal(0, spread, (depth, VOCAB, VOCAB)).astype(np.float32)


@pytest.mark.parametrize(("size", "depth"), [(2, 1), (4, 3), (16, 1), (16, 5), (40, 6)])
def test_a_grown_tree_has_the_likeliest_paths_in_order(size, depth):
    table = logits(depth, 2)
    drafts = grown(GrownTree(size, depth), table)
    logprobs = log_softmax(table / growth._TEMPERATURE, -1)
    for row in range(ROWS):
        best, heap = [], [(0.0, ())]
        while len(best) < size:
            cost, path = heapq.heappop(heap)
            best.append(np.exp(-cost))
            if len(path) < depth:
                for token, value in enumerate(logprobs[len(path), (row, *path)[-1]]):
                    heapq.heappush(heap, (cost - value, (*path, token)))
        found = paths_of(drafts.tokens[row], drafts.parent[row])
        chances = [
            np.exp(sum(logprobs[depth, *pair] for depth, pair in enumerate(pairwise((row, *path)))))
            for path in found
        ]
        assert chances == sorted(chances, reverse=True)
        assert sum(chances) > 0.97 * sum(best)  # the beam may miss some of the last
        assert len(set(found)) == size


def test_a_fixed_tree_takes_each_nodes_rank_after_its_own_parent():
    tree, table = usual_tree(), logits(4, 1)
    drafts = grown(tree, table)
    for row in range(ROWS):
        tokens = [row, *drafts.tokens[row]]
        for node in range(1, len(tree)):
            after_parent = table[tree.depth[node] - 1, tokens[tree.parent[node]]]
            assert tokens[node] == np.argsort(-after_parent)[tree.rank[node]]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 0])
def test_any_logits_give_a_tree(value):
    table = logits(4, 1)
    table[1:, ::2] = table[0, 0] = value
    drafts = grown(GrownTree(128, 4), table, num_token_ids=3)
    for tokens, parent in zip(drafts.tokens, drafts.parent, strict=True):
        assert max(map(len, paths_of(tokens, parent))) <= 4
        assert 0 <= tokens.min() <= tokens.max() < VOCAB


@pytest.mark.parametrize("tree", [usual_tree(), Tree.from_paths([[0] * 9]), Tree()])
def test_arrays_follow_from_the_parents(tree):
    arrays = TreeArrays.of_parents(jnp.array([tree.parent]), tree.max_depth)
    assert arrays.depth.tolist() == [tree.depth]
    np.testing.assert_array_equal(arrays.ancestors[0], ancestor_bits(tree.parent))
    nodes = jnp.arange(len(tree))
    for path, listed in zip(tree.paths, arrays.paths(0 * nodes, nodes, 9).tolist(), strict=True):
        above = [tree.paths.index(path[:depth]) for depth in range(len(path) + 1)]
        assert listed == above + [-1] * (9 - len(path))
