"""What all draft networks share: their vocabulary, and the way from their logits to a tree."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
from flax import nnx

from jaxllm.layers.context import Context
from jaxllm.layers.sharding import Placement, padded_vocab_size
from jaxllm.models.config import ModelConfig
from jaxllm.models.model import Model
from jaxllm.speculative.drafter import DraftInputs, DraftNeeds, Drafts, Work
from jaxllm.speculative.growth import grow
from jaxllm.speculative.tree import TreeShape
from jaxllm.weights.weight_map import WeightMap, WeightNames
from pallas_kernels.matmul import matmul_to_float32


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    title: ClassVar[str]  # for messages

    layers: ModelConfig  # the sizes of its own
    depth: int  # of the trees that it grows
    taps: tuple[int, ...] = ()  # see `DraftNeeds`
    tap_size: int = 0  # the model's hidden size
    has_embedding: bool = False  # if not, it uses the model's
    num_outputs: int | None = None  # the rows of its own `lm_head`, if it has one

    @property
    def depth_limit(self) -> int | None:
        return None

    def needs(self, tree: TreeShape) -> DraftNeeds:
        raise NotImplementedError

    def build(self, placement: Placement) -> "Network":
        """Returns the abstract network."""
        raise NotImplementedError


class Network(nnx.Module):
    """A draft network has KV for every token that the model has KV for. `extend` writes it, and
    `start` and `expand` then give the logits of a tree's nodes."""

    is_cheap_to_unroll = True
    layers: nnx.List[Any]

    def __init__(self, config: NetworkConfig, placement: Placement) -> None:
        self.config: Any = config
        rows, hidden = config.layers.vocab_size * config.has_embedding, config.layers.hidden_size
        self.embedding = vocab_table(rows, hidden, placement)
        self.lm_head = vocab_table(config.num_outputs or 0, hidden, placement)

    def features(self, taps: list[jax.Array], ctx: Context) -> Any:
        """Returns what it takes from the model for each token."""
        raise NotImplementedError

    def extend(self, embedded: jax.Array, features: Any, ctx: Context) -> None:
        """Writes the KV of the tokens that the model has just run. `embedded` is its input."""
        raise NotImplementedError

    def start(self, inputs: DraftInputs, tree: TreeShape) -> tuple[Any, jax.Array]:
        """Returns a state with the KV pool as `pool`, and the logits `[rows, 1, outputs]` after the
        newest token."""
        raise NotImplementedError

    def expand(
        self, inputs: DraftInputs, state: Any, depth: jax.Array, parent: jax.Array, token: jax.Array
    ) -> tuple[Any, jax.Array]:
        """See `growth.Expand`."""
        raise NotImplementedError

    def work(self, model: Model, tree: TreeShape) -> list[Work]:
        raise NotImplementedError

    def weight_names(self) -> WeightNames:
        raise NotImplementedError

    def weight_map(self) -> WeightMap:
        rows = self.table_rows()
        tables = {path: table for path in rows if (table := getattr(self, path)) is not None}
        unpadded = {path: (rows[path], table.shape[1]) for path, table in tables.items()}
        return WeightMap.of(self, self.weight_names(), unpadded)

    def table_rows(self) -> dict[str, int]:
        """Returns, for each table that is padded, the number of its stored rows."""
        return {"embedding": self.config.layers.vocab_size, "lm_head": self.config.num_outputs}

    def embed(self, model: Model, token_ids: jax.Array, ctx: Context) -> jax.Array:
        if self.embedding is None:
            return model.embed(token_ids, ctx)
        return ctx.embed(self.embedding[...], token_ids)

    def logits(self, model: Model, hidden: jax.Array, ctx: Context) -> jax.Array:
        if self.lm_head is None:
            return model.logits(hidden, ctx)
        return project(hidden, self.lm_head[...], ctx)[..., : self.config.num_outputs]

    def projection(self, model: Model) -> jax.Array:
        return model.projection if self.lm_head is None else self.lm_head.get_value()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NetworkDrafter:
    network: Network
    token_map: jax.Array | None  # if it drafts only some tokens, the id of each
    tree: TreeShape = field(metadata={"static": True})

    @property
    def needs(self) -> DraftNeeds:
        return self.network.config.needs(self.tree)

    def work(self, model: Model) -> list[Work]:
        return self.network.work(model, self.tree)

    def __call__(self, inputs: DraftInputs) -> Drafts:
        network = self.network
        state, drafts = grow(
            self.tree,
            inputs,
            self.token_map,
            network.start(inputs, self.tree),
            lambda *level: network.expand(inputs, *level),
            unroll=inputs.ctx.target.uses_triton and network.is_cheap_to_unroll,
        )
        return drafts._replace(pool=state.pool)


def vocab_table(rows: int, size: int, placement: Placement) -> Any:
    """Returns a parameter that is sharded by its rows, or None if there are none."""
    if not rows:
        return nnx.data(None)
    return placement.param(vocab=padded_vocab_size(rows, placement.mesh), hidden=size)


def project(x: jax.Array, table: jax.Array, ctx: Context) -> jax.Array:
    """Maps `[..., size]` to float32 logits for all rows of a `vocab_table`, padding included."""
    logits = matmul_to_float32(x.reshape(-1, x.shape[-1]), table, ctx.target).total()
    return ctx.all_gather(logits).reshape(*x.shape[:-1], -1)
