"""The interface of a drafter, which proposes the draft tokens of speculative decoding."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np

from jaxllm.layers.context import Context
from jaxllm.layers.layer_kv import LayerKV
from jaxllm.models.config import ModelConfig
from jaxllm.models.model import Model
from jaxllm.sampling.sampler import Settings
from jaxllm.speculative.tree import Tree, TreeShape


@dataclass(frozen=True)
class DraftNeeds:
    """What the engine keeps for a drafter. One without KV sets at most `reads_history`."""

    reads_history: bool = False
    config: ModelConfig | None = None  # of its layers
    layer_kvs: tuple[LayerKV | None, ...] = ()  # they lie in the model's pages, after its own
    lookahead: int = 0  # it writes KV for this many tokens from the newest on, to draft a tree
    # The model's layers whose inputs it reads. One past the last is the final norm's output.
    taps: tuple[int, ...] = ()
    # If not 0, each token's KV comes from the previous token's features, which have this size.
    feature_size: int = 0
    extends_by_attention: bool = False  # whether a token's KV depends on its own earlier KV


class DraftPass(NamedTuple):
    """Tokens that go through a drafter's layers together. Their KV is dropped after the step."""

    token_ids: jax.Array  # [rows, tokens] a chain from the newest token on, or a level of a tree
    # A tree's level also has these. Its nodes are counted from the first after the root.
    first_node: Any = 0
    ancestors: jax.Array | None = None  # [rows, nodes, words]
    depth: np.ndarray | None = None  # [nodes]


class DraftInputs(NamedTuple):
    """What a drafter knows of each batch row's sequence at the end of a step."""

    model: Model
    ctx: Context
    hidden: jax.Array  # [rows, hidden] the normed state that `token` was sampled from
    token: jax.Array  # [rows] the newest one
    position: jax.Array  # [rows] where it stands
    history: jax.Array | None  # [rows, positions] all tokens, then anything; if `reads_history`
    num_token_ids: jax.Array  # higher ids are padding
    sampling: Settings | None = None  # None if all rows are greedy
    features: Any = None  # [rows, `feature_size`] those of the token before the newest
    pool: Any = None
    run_pass: Any = None  # `Passes` of `jaxllm/runner/drafting.py`


class Drafts(NamedTuple):
    tokens: jax.Array  # [rows, nodes - 1] for all nodes but the root
    parent: jax.Array | None = None  # [rows, nodes] if the tree is grown
    pool: jax.Array | None = None  # if the drafter wrote to it

    @classmethod
    def by_rank(cls, tree: Tree, candidates: jax.Array) -> Self:
        """For tokens that do not depend on their parents: `candidates[row, d, r]` is the token of
        rank r for the position d + 1 after the newest."""
        return cls(candidates[:, np.array(tree.depth[1:]) - 1, np.array(tree.rank[1:])])


class Work(NamedTuple):
    """A part of what it takes to draft a tree, from which that cost is estimated."""

    weights: object  # that are read whole
    num_reads: int = 1
    num_tokens: int = 1  # of each sequence, in all reads together
    num_layers: int = 0  # among those weights


class Drafter(Protocol):
    """Proposes draft tokens. It is a pytree, passed to the compiled step beside the model."""

    @property
    def tree(self) -> TreeShape: ...

    @property
    def needs(self) -> DraftNeeds: ...

    def work(self, model: Model) -> list[Work]: ...

    def __call__(self, inputs: DraftInputs) -> Drafts: ...
