"""Drafts with Medusa heads: head d's best tokens are the candidates for depth d + 1."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from jaxllm.layers.context import Context
from jaxllm.models.model import Model
from jaxllm.speculative.drafter import DraftInputs, DraftNeeds, Drafts, Work
from jaxllm.speculative.medusa.heads import Heads, QuantizedHeads
from jaxllm.speculative.tree import Tree
from pallas_kernels.top_k import top_k


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MedusaDrafter:
    heads: Heads | QuantizedHeads  # as many as the tree is deep
    token_map: jax.Array | None  # if the heads draft only some tokens, the id of each
    tree: Tree = field(metadata={"static": True})

    needs = DraftNeeds()

    def work(self, model: Model) -> list[Work]:
        return [Work((self.heads, model.projection if self.heads.projection is None else None))]

    def __call__(self, inputs: DraftInputs) -> Drafts:
        model, ctx, num_ranks = inputs.model, inputs.ctx, self.tree.num_ranks
        best = self.draft_tokens(model, ctx, inputs.hidden, inputs.num_token_ids, num_ranks)
        return Drafts.by_rank(self.tree, best)

    def draft_tokens(
        self,
        model: Model,
        ctx: Context,
        hidden: jax.Array,
        num_token_ids: jax.Array | int,
        num_ranks: int,
    ) -> jax.Array:
        """Returns each head's best tokens, `[rows, heads, ranks]`."""
        logits = self.heads(hidden, model, ctx)
        num_heads, num_rows, size = logits.shape
        ids = jnp.arange(size) if self.token_map is None else self.token_map
        logits = jnp.where(ids < num_token_ids, logits, -jnp.inf)
        best = top_k(logits.reshape(-1, size), num_ranks, ctx.target).ids
        best = best if self.token_map is None else self.token_map[best]
        return best.reshape(num_heads, num_rows, num_ranks).swapaxes(0, 1)
