"""DFlash and DSpark, which draft a whole block of positions in one pass.

The block is the newest token, followed by mask tokens. It attends to itself, and to keys and values
that each layer projects from the model's states. DSpark adds a Markov head: a low-rank table that
corrects a position's logits by the token before it.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.layers.context import Context, QKNorm
from jaxllm.layers.lazy import Activation
from jaxllm.layers.linear import (
    Linear,
    Projection,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.rope import Rotation, rotation_at
from jaxllm.layers.sharding import Placement
from jaxllm.models.model import Model
from jaxllm.models.qwen3 import Qwen3, Qwen3Layer
from jaxllm.speculative.drafter import DraftInputs, DraftNeeds, DraftPass, Work
from jaxllm.speculative.networks.network import Network, NetworkConfig, project, vocab_table
from jaxllm.speculative.tree import TreeShape
from jaxllm.weights.weight_map import WeightNames, with_prefix
from pallas_kernels.paged_attention import Mask

_ATTENTION = "layers.{}.self_attn"


@dataclass(frozen=True, kw_only=True)
class DFlashConfig(NetworkConfig):
    """Its `depth` is the block's size if each token there predicts the next position, and one less
    if each mask predicts its own."""

    title = "DFlash or DSpark"

    block_size: int
    mask_token_id: int
    is_causal: tuple[bool, ...]  # for each layer, within the block
    markov_rank: int = 0
    has_fixed_windows: bool = False  # whether a whole block has the window of its first token

    @property
    def depth_limit(self) -> int:
        return self.depth

    def needs(self, tree: TreeShape) -> DraftNeeds:
        masks = (Mask(is_causal, 0, self.has_fixed_windows) for is_causal in self.is_causal)
        pairs = zip(self.layers.layer_kvs, masks, strict=True)
        kvs = tuple(kv and replace(kv, mask=mask) for kv, mask in pairs)
        return DraftNeeds(False, self.layers, kvs, self.block_size, self.taps)

    def build(self, placement: Placement) -> "DFlash":
        return DFlash(self, placement)


class DFlashLayer(Qwen3Layer):
    """Its queries have a matmul of their own, so that `store` does not read their weights."""

    def build_attention(self, config: Any, placement: Placement) -> None:
        hidden, heads, kv_heads = config.hidden_size, config.num_heads, config.num_kv_heads
        size, bias = config.head_dim, config.qkv_bias
        self.q = QKVParallelLinear(hidden, heads, kv_heads, size, bias, placement, 0)
        outputs = dict(zip(self.q.output_axes, (self.q.output_shape[0], 2, size), strict=True))
        halves = (Projection((kv_heads, 1, size), (slice(None), slice(i, i + 1))) for i in (0, 1))
        self.kv = Linear(outputs, {self.q.input_axis: hidden}, bias, placement, tuple(halves))
        self.out = RowParallelLinear(heads * size, hidden, config.out_bias, placement)

    def attention(self, x: Activation, rotation: Rotation, ctx: Context) -> Activation:
        return self.out(self._attend(jnp.asarray(self.q(x, ctx)), x, rotation, ctx), ctx)

    def store(self, x: Activation, rotation: Rotation, ctx: Context) -> Activation:
        """Writes the keys and values of the model's features, and passes those on."""
        self._attend(None, x, rotation, ctx)
        return x

    def _attend(
        self, q: jax.Array | None, x: Activation, rotation: Rotation, ctx: Context
    ) -> jax.Array:
        kv = jnp.asarray(self.kv(x, ctx))
        qkv = jnp.concatenate([kv[..., :1, :] if q is None else q, kv], axis=-2)
        qk_norm = QKNorm(self.q_norm.operands, self.k_norm.operands)
        return ctx.attention(qkv, rotation, qk_norm=qk_norm)


class Block(NamedTuple):
    pool: jax.Array
    logits: jax.Array  # [rows, depth, outputs] without the Markov head's


class DFlash(Network):
    def __init__(self, config: DFlashConfig, placement: Placement) -> None:
        super().__init__(config, placement)
        sizes: Any = config.layers
        hidden, rank = sizes.hidden_size, config.markov_rank
        self.fc = ReplicatedLinear(len(config.taps) * config.tap_size, hidden, placement)
        self.hidden_norm = RMSNorm(hidden, sizes.norm_eps, placement)
        self.layers = nnx.List([DFlashLayer(sizes, placement) for _ in range(sizes.num_layers)])
        self.norm = RMSNorm(hidden, sizes.norm_eps, placement)
        rows = self.table_rows()
        self.markov_in = vocab_table(rank and rows["markov_in"], rank, placement)
        self.markov_out = vocab_table(rank and rows["markov_out"], rank, placement)

    def features(self, taps: list[jax.Array], ctx: Context) -> Activation:
        return self.hidden_norm(self.fc(jnp.concatenate(taps, axis=-1), ctx))

    def extend(self, embedded: Any, features: Activation, ctx: Context) -> None:
        rotation = self._rotation(ctx)
        for index, layer in enumerate(self.layers):
            store: Any = jax.tree_util.Partial(DFlashLayer.store, layer)
            features = ctx.run_layer(index, store, features, rotation)

    def block_ids(self, token: jax.Array) -> jax.Array:
        """Returns `[..., block_size]`, the block that starts with each token."""
        masks = jnp.full((*token.shape, self.config.block_size - 1), self.config.mask_token_id)
        return jnp.concatenate([token[..., None], masks], axis=-1)

    def forward(self, x: Activation, ctx: Context) -> jax.Array:
        """Maps embedded blocks to the input of `logits`."""
        rotation = self._rotation(ctx)
        for index, layer in enumerate(self.layers):
            x = ctx.run_layer(index, layer, x, rotation)
        return jnp.asarray(self.norm(x))

    def with_markov_head(self, logits: jax.Array, previous: jax.Array, ctx: Context) -> jax.Array:
        if self.markov_in is None:
            return logits
        rows = ctx.embed(self.markov_in[...], previous.reshape(-1)).reshape(*previous.shape, -1)
        return logits + project(rows, self.markov_out[...], ctx)[..., : logits.shape[-1]]

    def start(self, inputs: DraftInputs, tree: TreeShape) -> tuple[Block, jax.Array]:
        model, ids = inputs.model, self.block_ids(inputs.token)
        pool, hidden = inputs.run_pass(
            inputs.pool,
            DraftPass(ids),
            lambda ctx: self.forward(self.embed(model, ctx.token_ids, ctx), ctx),
        )
        hidden = hidden.reshape(*ids.shape, -1)[:, -self.config.depth :][:, : tree.max_depth]
        logits = self.logits(model, hidden, inputs.ctx)
        first = self.with_markov_head(logits[:, :1], inputs.token[:, None], inputs.ctx)
        return Block(pool, logits), first

    def expand(
        self,
        inputs: DraftInputs,
        state: Block,
        depth: jax.Array,
        parent: jax.Array,
        token: jax.Array,
    ) -> tuple[Block, jax.Array]:
        return state, self.with_markov_head(state.logits[:, depth, None], token, inputs.ctx)

    def work(self, model: Model, tree: TreeShape) -> list[Work]:
        depth = tree.max_depth
        return [
            Work(self.layers, 1, self.config.block_size, len(self.layers)),
            Work(self.projection(model), 1, depth),
            Work(self.markov_out, depth, depth * tree.width),
        ]

    def table_rows(self) -> dict[str, int]:
        size = self.config.layers.vocab_size
        own = {"markov_in": size, "markov_out": self.config.num_outputs or size}
        return super().table_rows() | own

    def weight_names(self) -> WeightNames:
        return {
            **with_prefix(Qwen3.weight_names, "model.", ""),
            "layers.{}.q": f"{_ATTENTION}.q_proj",
            "layers.{}.kv": (f"{_ATTENTION}.k_proj", f"{_ATTENTION}.v_proj"),
            "markov_in": "markov_head.markov_w1",
            "markov_out": "markov_head.markov_w2",
        }

    def _rotation(self, ctx: Context) -> Rotation:
        return rotation_at(ctx, self.config.layers.ropes[0], self.config.layers.head_dim)
