"""Draft networks that run their layers once for each level of the tree."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.layers.context import Context
from jaxllm.models.model import Model
from jaxllm.speculative.drafter import DraftInputs, DraftNeeds, DraftPass, Work
from jaxllm.speculative.networks.network import Network, NetworkConfig
from jaxllm.speculative.tree import TreeShape
from pallas_kernels.paged_attention import Mask
from pallas_kernels.tree_mask import own_bits


@dataclass(frozen=True, kw_only=True)
class AutoregressiveConfig(NetworkConfig):
    def needs(self, tree: TreeShape) -> DraftNeeds:
        layers, lookahead = self.layers, 1 + (tree.max_depth - 1) * tree.width
        if not self.taps:
            return DraftNeeds(False, layers, layers.layer_kvs, lookahead, extends_by_attention=True)
        # Token i's features are paired with token i + 1. That KV lies at index i + 1, so a page
        # depends only on the tokens up to its end. Index 0 has no pair, and is masked.
        kvs = tuple(kv and replace(kv, mask=Mask(first_key=1)) for kv in layers.layer_kvs)
        return DraftNeeds(False, layers, kvs, lookahead, self.taps, layers.hidden_size)


class Level(NamedTuple):
    """What the nodes that ran last pass on to their children."""

    pool: jax.Array
    features: jax.Array | None  # [rows, width, hidden]
    ancestors: jax.Array  # [rows, nodes, words] only those of that level and earlier ones are set


class Autoregressive(Network):
    def forward(self, embedded: jax.Array, features: Any, ctx: Context) -> tuple[Any, jax.Array]:
        """Takes tokens, each with the features of the one before it. Returns their own features,
        and the input of `logits`."""
        raise NotImplementedError

    def extend(self, embedded: jax.Array, features: Any, ctx: Context) -> None:
        if self.embedding is not None:
            own = ctx.embed(self.embedding[...], ctx.token_ids)
            is_text = (ctx.token_ids < self.config.layers.vocab_size)[:, None]  # not an image
            embedded = jnp.where(is_text, own, embedded if own.shape == embedded.shape else 0)
        self.forward(embedded, features, ctx)

    def start(self, inputs: DraftInputs, tree: TreeShape) -> tuple[Level, jax.Array]:
        tokens = DraftPass(inputs.token[:, None])
        pool, features, logits = self._run(inputs, inputs.pool, tokens, inputs.features)
        num_nodes = (tree.max_depth - 1) * tree.width
        ancestors = jnp.zeros((len(logits), num_nodes, -(-num_nodes // 32)), jnp.int32)
        features = None if features is None else features.repeat(tree.width, axis=1)
        return Level(pool, features, ancestors), logits

    def expand(
        self,
        inputs: DraftInputs,
        state: Level,
        depth: jax.Array,
        parent: jax.Array,
        token: jax.Array,
    ) -> tuple[Level, jax.Array]:
        (rows, width), num_nodes = token.shape, state.ancestors.shape[1]
        row, first = jnp.arange(rows)[:, None], (depth - 1) * width
        above = state.ancestors[row, jnp.maximum(first - width, 0) + parent]  # zeros at depth 1
        own = own_bits(first + jnp.arange(width)[None], num_nodes)
        ancestors = jax.lax.dynamic_update_slice_in_dim(state.ancestors, above | own, first, 1)
        tokens = DraftPass(token, first, ancestors, np.arange(num_nodes, dtype=np.int32) // width)
        features = None if state.features is None else state.features[row, parent]
        pool, features, logits = self._run(inputs, state.pool, tokens, features)
        return Level(pool, features, ancestors), logits

    def work(self, model: Model, tree: TreeShape) -> list[Work]:
        tokens, weights = self.config.needs(tree).lookahead, self.pass_weights(model)
        return [Work(weights, tree.max_depth, tokens, self.config.layers.num_layers)]

    def pass_weights(self, model: Model) -> object:
        return self.layers, self.projection(model)

    def _run(
        self, inputs: DraftInputs, pool: jax.Array, tokens: DraftPass, features: jax.Array | None
    ) -> tuple[jax.Array, jax.Array | None, jax.Array]:
        def run(ctx: Context) -> tuple[Any, jax.Array]:
            before = None if features is None else features.reshape(-1, features.shape[-1])
            own, hidden = self.forward(self.embed(inputs.model, ctx.token_ids, ctx), before, ctx)
            return own, self.logits(inputs.model, hidden, ctx)

        pool, outputs = inputs.run_pass(pool, tokens, run)
        return pool, *jax.tree.map(lambda x: x.reshape(*tokens.token_ids.shape, -1), outputs)
