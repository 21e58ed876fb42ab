"""Checks that a user's model can be run in pieces, as the engine runs it.

A step holds tokens of many requests side by side, and only attention knows which belong together.
A model that mixes tokens in any other way would not fail there, but give wrong text.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.errors import ConfigError
from jaxllm.jax_settings import UNTUNED
from jaxllm.layers.context import TrainingContext
from jaxllm.layers.lazy import Activation
from jaxllm.models.config import ModelConfig
from jaxllm.models.model import Model
from pallas_kernels.rope_and_cache import QKNorm, Rotation
from pallas_kernels.rope_and_cache.reference import split_and_rotate

_NUM_TOKENS = 7
_TOLERANCE = 1e-3  # a row of a matmul may round in another way in another place


@dataclass(frozen=True, kw_only=True)
class _Probe(TrainingContext):
    """Records a model's calls. Its attention reads no token but the query's own."""

    config: ModelConfig
    num_devices: int
    layers_run: list[int] = field(default_factory=list)
    layers_attended: list[int] = field(default_factory=list)
    index: int | None = None

    def run_layer(self, index: int, layer: Any, x: Activation, *shared: Any) -> Activation:
        self.layers_run.append(index)
        return layer(x, *shared, replace(self, index=index))

    def attention(
        self,
        qkv: Activation,
        rotation: Rotation | None = None,
        *,
        qk_norm: QKNorm | None = None,
        scale: float | None = None,
        softcap: float | None = None,
    ) -> jax.Array:
        if self.index is None:
            raise ValueError("it calls attention outside ctx.run_layer")
        if self.index in self.layers_attended:
            raise ValueError(f"layer {self.index} attends twice, but has room for one KV")
        self.layers_attended.append(self.index)
        if qkv.ndim != 4 or len(qkv) != _NUM_TOKENS:
            raise ValueError("attention must get the tokens as they came, with no axis added")
        _, kv_heads, pieces, head_dim = qkv.shape
        config, heads = self.config, kv_heads * (pieces - 2)
        # `QKVParallelLinear` repeats KV heads, if there are more devices.
        is_repeated = kv_heads == self.num_devices > config.num_kv_heads
        found = heads, config.num_kv_heads if is_repeated else kv_heads, head_dim
        if found != (wanted := (config.num_heads, config.num_kv_heads, config.head_dim)):
            raise ValueError(
                f"layer {self.index} attends with (num_heads, num_kv_heads, head_dim) = {found}, "
                f"but its config has {wanted}"
            )
        rotation = rotation or Rotation.none(qkv.shape)
        q, k, v = split_and_rotate(jnp.asarray(qkv), rotation, qk_norm, 1.0)
        return (jnp.tanh(q + k) + v).reshape(len(q), -1)


def check_contract(model: Model) -> None:
    """Runs a few tokens in two orders, which must give the same rows."""
    config = model.config

    @jax.jit(compiler_options=UNTUNED)
    def run(model: Model, token_ids: jax.Array, positions: jax.Array) -> jax.Array:
        ctx = _Probe(positions, config=config, num_devices=model.num_shards)
        x = model.forward(model.embed(token_ids, ctx), ctx)
        if ctx.layers_run != list(range(config.num_layers)):
            raise ValueError(
                "forward must call ctx.run_layer once for each layer, in order; it did so for "
                f"{ctx.layers_run}"
            )
        if not ctx.layers_attended:
            raise ValueError("no layer calls jaxllm's attention")
        if (shape := np.shape(x)) != (_NUM_TOKENS, config.hidden_size):
            raise ValueError(f"forward must return [tokens, hidden_size], not {shape}")
        logits = model.logits(jnp.asarray(model.norm(x)), ctx)
        if logits.shape != (_NUM_TOKENS, config.vocab_size) or logits.dtype != jnp.float32:
            raise ValueError(f"logits must return float32 [tokens, vocab_size], not {logits.aval}")
        return logits

    index, order = np.arange(_NUM_TOKENS), np.array([3, 6, 0, 5, 1, 4, 2])
    token_ids, positions = (index * 7 + 1) % config.vocab_size, index % config.max_positions
    try:
        first, second = (
            np.asarray(run(model, token_ids[at], positions[at])) for at in (index, order)
        )
    except Exception as error:
        raise ConfigError(
            f"{type(model).__name__} cannot run {_NUM_TOKENS} tokens as the engine gives them, "
            f"with no batch axis: {error}"
        ) from error
    if np.linalg.norm(first[order] - second) > _TOLERANCE * np.linalg.norm(first):
        raise ConfigError(
            f"{type(model).__name__}'s output depends on the order of a step's tokens. Only "
            "jaxllm's attention may mix tokens, and positions must come from ctx.positions"
        )
