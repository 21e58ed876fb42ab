"""A small language model as the drafter of a larger one with the same vocabulary."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.layers.context import Context
from jaxllm.layers.sharding import Placement
from jaxllm.models.model import Model
from jaxllm.speculative.networks.autoregressive import Autoregressive, AutoregressiveConfig


@dataclass(frozen=True, kw_only=True)
class SmallModelConfig(AutoregressiveConfig):
    title = "a small model"

    depth: int = 4

    def build(self, placement: Placement) -> "SmallModel":
        return SmallModel(self, self.layers.build(placement))


class SmallModel(Autoregressive):
    is_cheap_to_unroll = False

    def __init__(self, config: SmallModelConfig, own: Model) -> None:
        self.config, self.own = config, own

    def features(self, taps: list[jax.Array], ctx: Context) -> None:
        return None

    def extend(self, embedded: jax.Array, features: None, ctx: Context) -> None:
        self.forward(self.embed(self.own, ctx.token_ids, ctx), None, ctx)

    def forward(self, embedded: jax.Array, features: Any, ctx: Context) -> tuple[None, jax.Array]:
        return None, jnp.asarray(self.own.norm(self.own.forward(embedded, ctx)))

    def embed(self, model: Model, token_ids: jax.Array, ctx: Context) -> jax.Array:
        """The two models may pad their vocabularies differently."""
        return self.own.embed(jnp.minimum(token_ids, self.own.config.vocab_size - 1), ctx)

    def logits(self, model: Model, hidden: jax.Array, ctx: Context) -> jax.Array:
        return self.own.logits(hidden, ctx)[..., : model.config.vocab_size]

    def pass_weights(self, model: Model) -> object:
        return self.own.layers, self.own.projection
