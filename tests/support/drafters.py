"""A drafter whose accepted runs are long, so that a test can place their edges."""

from dataclasses import dataclass, field
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm import LLM, Medusa
from jaxllm.speculative.drafter import DraftNeeds, Drafts
from jaxllm.speculative.load import Drafting
from jaxllm.speculative.tree import Tree

SMALL_TREE = Tree.from_paths([[0, 0, 1], [1, 1, 0], [1, 0, 1, 0], [0, 1, 0, 1]])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Oracle:
    """A drafter that knows some answers. It lays them along each long branch of its tree in turn,
    so that walks leave the first branch."""

    table: jax.Array  # [position, token % 320, depth, rank]
    tree: Tree = field(metadata={"static": True})

    needs = DraftNeeds()

    @classmethod
    def knowing(cls, results, tree=SMALL_TREE, error_rate=0.1):
        texts = [r.prompt_token_ids + output.token_ids for r in results for output in r.outputs]
        # Oracles whose tables have one shape share their engines' compiled programs.
        length, rng = max([256, *map(len, texts)]), np.random.default_rng(0)
        table = np.zeros((length, 320, tree.max_depth, tree.num_ranks), np.int32)
        inner = {path[:-1] for path in tree.paths}
        paths = [path for path in tree.paths if path not in inner and len(path) >= 3]
        for ids in texts:
            for at, token in enumerate(ids):
                ranks, later = paths[at % len(paths)], ids[at + 1 :]
                for depth, (rank, draft_token) in enumerate(zip(ranks, later, strict=False)):
                    table[at, token % 320, depth, rank] = draft_token ^ (rng.random() < error_rate)
        return cls(jnp.asarray(table), tree)

    def work(self, model):
        return []

    def __call__(self, inputs):
        candidates = self.table[inputs.position, inputs.token % 320]
        return Drafts.by_rank(self.tree, candidates)


def llm_with_drafter(folder, drafter, **options):
    """An engine around any `Drafter`, whose tree is used whole."""
    with mock.patch("jaxllm.engine.startup.open_drafter", return_value=Drafting(drafter)):
        return LLM(folder, drafter=Medusa("unused", [[0]]) if drafter else None, **options)
