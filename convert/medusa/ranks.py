"""Measures at which rank each head drafts the right token, and derives the best tree."""

from collections import Counter

import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from convert.medusa.features import NO_LABEL, Features
from convert.training.corpus import Example
from convert.training.packing import in_groups
from jaxllm.cli.log import pace
from jaxllm.layers.context import TrainingContext
from jaxllm.speculative.medusa.drafter import MedusaDrafter
from jaxllm.speculative.tree import MAX_NODES, Tree, TreePath

NUM_RANKS = 16
MISSED = NUM_RANKS
_ROWS_PER_CALL = 512


def measure(drafter: MedusaDrafter, features: Features, examples: list[Example]) -> np.ndarray:
    """Returns `[tokens, heads]`, in the examples' order: a rank, `MISSED` or `NO_LABEL`."""
    count, vocab_size = (
        min(NUM_RANKS, drafter.heads.shape.vocab_size),
        features.model.config.vocab_size,
    )
    draft = features.jit(
        lambda model, drafter, hidden: drafter.draft_tokens(
            model, TrainingContext(), jnp.asarray(hidden), vocab_size, count
        )
    )
    found = []
    for batch in map(features, tqdm(in_groups(examples), "Measuring", unit="group", **pace())):
        draft_tokens = [draft(drafter, piece.hidden) for piece in batch.pieces(_ROWS_PER_CALL)]
        is_right = np.concatenate(draft_tokens)[: len(batch.labels)] == batch.labels[..., None]
        ranks = np.where(is_right.any(-1), is_right.argmax(-1), MISSED)
        found.append(np.where(batch.labels == NO_LABEL, NO_LABEL, ranks))
    return np.concatenate(found)


def accuracy(ranks: np.ndarray) -> list[list[float]]:
    """Returns `[heads][ranks]`: how often the draft token of exactly that rank is right."""
    heads = (head[head != NO_LABEL] for head in ranks.T)
    counts = (np.bincount(head, minlength=MISSED + 1) for head in heads)
    return [(count[:MISSED] / max(1, int(count.sum()))).tolist() for count in counts]


def best_tree(ranks: np.ndarray) -> Tree:
    """Returns a tree whose first n nodes are the best tree of n nodes.

    A tree's worth is the sum of its nodes' acceptance probabilities, and no node is likelier than
    its parent, so the likeliest paths are the best tree. Whole paths are counted, since heads tend
    to be right together. Steps begin mostly after a miss, so the second count is of those positions
    alone.
    """
    first = _likeliest(ranks)
    return _likeliest(ranks[step_starts(ranks, first, len(first))])


def step_starts(ranks: np.ndarray, tree: Tree, size: int) -> list[int]:
    """Returns the positions at which steps would begin with the tree's first `size` nodes."""
    paths, rows, starts, at = set(tree.paths[:size]), ranks.tolist(), [], 0
    while at < len(rows):
        starts.append(at)
        at += sum(tuple(rows[at][:depth]) in paths for depth in range(len(rows[at]) + 1))
    return starts


def _likeliest(ranks: np.ndarray) -> Tree:
    counts: Counter[TreePath] = Counter()
    for row, count in Counter(map(tuple, ranks.tolist())).items():
        for depth, rank in enumerate(row, 1):
            if rank in (MISSED, NO_LABEL):
                break
            counts[row[:depth]] += count
    everything = Tree.from_probabilities(
        {path: count / len(ranks) for path, count in counts.items()}
    )
    return Tree(everything.paths[:MAX_NODES], everything.probability[:MAX_NODES])
