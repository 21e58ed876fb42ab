"""What a source of guesses must provide."""

from typing import Protocol

import jax

from jaxllm.types.tree import Tree


class Drafter(Protocol):
    """A pytree, whose arrays are passed to the compiled step beside the model's."""

    @property
    def tree(self) -> Tree: ...

    def __call__(self, hidden: jax.Array, token: jax.Array, position: jax.Array) -> jax.Array:
        """Guess what follows each row's newest `token`, which stands at `position`.

        `hidden` `[rows, hidden]` is the normed state that the token was drawn from. Returns
        token ids `[rows, depth, ranks]`: entry `[d, r]` is the guess of rank r for the token
        d + 1 places later.
        """
        ...
