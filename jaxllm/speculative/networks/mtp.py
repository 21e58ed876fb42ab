"""Multi-token prediction: the draft layer that comes in a model's own checkpoint."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.errors import ConfigError
from jaxllm.layers.context import Context
from jaxllm.layers.linear import ReplicatedLinear
from jaxllm.layers.rope import rotation_at
from jaxllm.layers.sharding import Placement
from jaxllm.models.config import ModelConfig
from jaxllm.models.model import Model
from jaxllm.models.qwen3_5 import Qwen35
from jaxllm.speculative.networks.autoregressive import Autoregressive, AutoregressiveConfig
from jaxllm.weights.weight_map import WeightNames, with_prefix

_MODULES = "embedding_norm", "feature_norm", "fc", "norm"
_IN_QWEN = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
_IN_DEEPSEEK = "enorm", "hnorm", "eh_proj", "shared_head.norm"
# Copies of the model's own tables, and draft layers after the first.
_UNUSED = re.compile(r"\.(embed_tokens|shared_head\.head)\.|^mtp\.layers\.[1-9]")


@dataclass(frozen=True, kw_only=True)
class MtpConfig(AutoregressiveConfig):
    title = "the model's MTP layer"

    depth: int = 3
    prefix: str  # of its tensors
    layer_prefix: str
    stored_names: tuple[str, ...]  # of `_MODULES`

    @classmethod
    def of(cls, model: ModelConfig) -> "MtpConfig":
        prefix = layer_prefix = f"model.layers.{model.num_layers}."
        names = _IN_DEEPSEEK
        if issubclass(model.family, Qwen35):
            prefix, layer_prefix, names = "mtp.", "mtp.layers.0.", _IN_QWEN
        elif not model.num_draft_layers:
            raise ConfigError(
                f"drafter is MTP, but this {model.family.__name__} model has no MTP layer; "
                "Qwen3.5, Qwen3-Next, DeepSeek V3 and GLM-4.5 and their successors have one"
            )
        moe = model.moe and replace(model.moe, dense_layers=())
        one = replace(model, windows=model.windows[-1:], ropes=model.ropes[-1:])
        return cls(
            layers=replace(one, moe=moe, recurrent=None),
            taps=(model.num_layers,),
            tap_size=model.hidden_size,
            prefix=prefix,
            layer_prefix=layer_prefix,
            stored_names=names,
        )

    def own_tensors[T](self, tensors: Mapping[str, T]) -> dict[str, T]:
        own = (name for name in tensors if name.startswith(self.prefix))
        return {name: tensors[name] for name in own if not _UNUSED.search(name)}

    def build(self, placement: Placement) -> "Mtp":
        return Mtp(self, placement)


class Mtp(Autoregressive):
    def __init__(self, config: MtpConfig, placement: Placement) -> None:
        super().__init__(config, placement)
        sizes: Any = config.layers
        layer_class = sizes.family.layer_class
        self.embedding_norm, self.feature_norm, self.norm = (
            layer_class.norm_class(sizes.hidden_size, sizes.norm_eps, placement) for _ in range(3)
        )
        self.fc = ReplicatedLinear(2 * sizes.hidden_size, sizes.hidden_size, placement)
        self.layers = nnx.List([layer_class(sizes, placement)])

    def features(self, taps: list[jax.Array], ctx: Context) -> jax.Array:
        return taps[0]

    def forward(self, embedded: jax.Array, features: Any, ctx: Context) -> tuple[Any, jax.Array]:
        sizes = self.config.layers
        both = jnp.concatenate([self.embedding_norm(embedded), self.feature_norm(features)], -1)
        rotation = rotation_at(ctx, sizes.ropes[0], sizes.head_dim)
        x = jnp.asarray(self.norm(ctx.run_layer(0, self.layers[0], self.fc(both, ctx), rotation)))
        return x, x

    def pass_weights(self, model: Model) -> object:
        return self.fc, super().pass_weights(model)

    def weight_names(self) -> WeightNames:
        config = self.config
        names = config.layers.family.weight_names
        own = zip(_MODULES, config.stored_names, strict=True)
        return {
            **with_prefix(names, "model.layers.{}.", config.layer_prefix),
            **{module: config.prefix + name for module, name in own},
        }
