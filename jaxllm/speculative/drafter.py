"""What a source of guesses must provide."""

from typing import NamedTuple, Protocol

import jax

from jaxllm.layers.context import Context
from jaxllm.models.model import Model
from jaxllm.speculative.tree import Tree


class DraftInputs(NamedTuple):
    """Each row's sequence as a step leaves it."""

    model: Model
    ctx: Context
    hidden: jax.Array  # [rows, hidden] the normed state that `token` was drawn from
    token: jax.Array  # [rows] the newest one
    position: jax.Array  # [rows] where it stands
    history: jax.Array | None  # [rows, positions] all tokens, then anything; if `reads_history`
    num_token_ids: jax.Array  # higher ids are padding


class Drafter(Protocol):
    """A pytree, whose arrays are passed to the compiled step beside the model's."""

    @property
    def tree(self) -> Tree: ...

    @property
    def reads_history(self) -> bool: ...

    def weights(self, model: Model) -> object:
        """The arrays that a call reads whole, from which its cost is estimated."""
        ...

    def __call__(self, inputs: DraftInputs) -> jax.Array:
        """Token ids `[rows, tree.max_depth, tree.num_ranks]`: entry `[d, r]` is the guess of rank r
        for the token d + 1 places after the newest."""
        ...
