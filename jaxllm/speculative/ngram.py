"""N-gram drafter (prompt lookup): finds the newest tokens earlier on, and copies what followed."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.models.model import Model
from jaxllm.speculative.drafter import DraftInputs, DraftNeeds, Drafts, Work
from jaxllm.speculative.tree import Tree

_LONGEST_MATCH = 4
# For each rank: its chain's length, and the acceptance probability of its first token.
_CHAINS = ((8, 0.3), (4, 0.06), (3, 0.03))
_CONTINUE_PROBABILITY = 0.65


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NGramDrafter:
    """Drafts one chain for each rank. Longer matches rank first, then later ones, and no two chains
    start with the same token."""

    needs = DraftNeeds(reads_history=True)
    tree = Tree.from_probabilities(
        {
            (rank,) * (level + 1): probability * _CONTINUE_PROBABILITY**level
            for rank, (length, probability) in enumerate(_CHAINS)
            for level in range(length)
        }
    )

    def work(self, model: Model) -> list[Work]:
        return []

    def __call__(self, inputs: DraftInputs) -> Drafts:
        return Drafts.by_rank(self.tree, self.chains(inputs))

    def chains(self, inputs: DraftInputs) -> jax.Array:
        """Returns `[rows, depth, ranks]`."""
        history, newest = inputs.history, inputs.position[:, None]
        assert history is not None
        size = history.shape[1]

        def at(index: jax.Array) -> jax.Array:
            return jnp.take_along_axis(history, index, axis=1, mode="clip")

        # A candidate is the index at which copying would start.
        start = jnp.arange(size, dtype=jnp.int32)[None]
        matches, score = start <= newest, jnp.where(start <= newest, start, 0)
        for back in range(_LONGEST_MATCH):
            earlier = jnp.pad(history, ((0, 0), (back + 1, 0)), constant_values=-1)[:, :size]
            matches &= earlier == at(newest - back)
            score += size * matches

        chains, level = [], jnp.arange(self.tree.max_depth)[None]
        for _ in _CHAINS:
            best = lax.argmax(score, 1, jnp.int32)[:, None]
            # A copy that reaches the newest token goes round again, as the text would.
            chains.append(at(best + level % (newest + 1 - best)))
            score = jnp.where(history == chains[-1][:, :1], 0, score)
        return jnp.stack(chains, axis=-1)
