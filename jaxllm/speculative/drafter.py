"""The interface of a drafter, which proposes the draft tokens of speculative decoding."""

from typing import NamedTuple, Protocol

import jax

from jaxllm.layers.context import Context
from jaxllm.models.model import Model
from jaxllm.speculative.tree import Tree


class DraftInputs(NamedTuple):
    """What a drafter knows of each batch row's sequence at the end of a step."""

    model: Model
    ctx: Context
    hidden: jax.Array  # [rows, hidden] the normed state that `token` was sampled from
    token: jax.Array  # [rows] the newest one
    position: jax.Array  # [rows] where it stands
    history: jax.Array | None  # [rows, positions] all tokens, then anything; if `reads_history`
    num_token_ids: jax.Array  # higher ids are padding


class Drafter(Protocol):
    """Proposes draft tokens. It is a pytree, passed to the compiled step beside the model."""

    @property
    def tree(self) -> Tree: ...

    @property
    def reads_history(self) -> bool: ...

    def weights(self, model: Model) -> object:
        """Returns the arrays that a call reads whole, from which its cost is estimated."""
        ...

    def __call__(self, inputs: DraftInputs) -> jax.Array:
        """Returns token ids `[rows, tree.max_depth, tree.num_ranks]`. Entry `[d, r]` is the draft
        token of rank r for the position d + 1 after the newest."""
        ...
