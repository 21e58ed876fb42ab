"""One decoder, shaped by its config, for Llama, Mistral, Qwen2 and Qwen3."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxllm.models.attention import Attention, CausalAttention
from jaxllm.models.layers import Linear, Placement, RMSNorm, project
from jaxllm.models.lora import Adapters
from jaxllm.models.quantized import make_linear
from jaxllm.models.rope import Rotation
from jaxllm.models.sharding import by_compiler, num_shards, padded_vocab_size, stored_kv_heads
from jaxllm.types.model_config import ModelConfig


class Layer(nnx.Module):
    """QKV is fused by KV head, and gate with up on an axis of their own, so that splitting them
    never crosses devices: the layer's only collectives are the sums after `out` and `down`."""

    def __init__(self, config: ModelConfig, placement: Placement, index: int) -> None:
        kv_heads = stored_kv_heads(config, placement.mesh)
        hidden, ffn = {"hidden": config.hidden_size}, {"ffn": config.ffn_size}
        group, head_dim = config.num_heads // kv_heads, config.head_dim
        norm = partial(RMSNorm, eps=config.norm_eps, placement=placement)

        def linear(
            name: str, outputs: dict[str, int], inputs: dict[str, int], bias: bool
        ) -> Linear:
            return make_linear(outputs, inputs, bias, placement, config.scheme(index, name))

        self.kv_copies = kv_heads // config.num_kv_heads
        self.attention_norm = norm(config.hidden_size)
        qkv = {"heads": kv_heads, "queries_key_value": group + 2, "head_dim": head_dim}
        self.qkv = linear("qkv", qkv, hidden, config.qkv_bias)
        self.q_norm = norm(head_dim) if config.qk_norm else nnx.data(None)
        self.k_norm = norm(head_dim) if config.qk_norm else nnx.data(None)
        self.out = linear("out", hidden, {"heads": config.num_heads * head_dim}, config.out_bias)
        self.mlp_norm = norm(config.hidden_size)
        self.gate_up = linear("gate_up", {"gate_up": 2, **ffn}, hidden, config.mlp_bias)
        self.down = linear("down", hidden, ffn, config.mlp_bias)
        self.kv_scale = placement.param(key_value=2) if config.has_kv_scales else nnx.data(None)

    def __call__(
        self,
        x: jax.Array,
        rotation: Rotation,
        attention: Attention,
        index: jax.Array,
        window: int | None,
        adapters: Adapters | None,
    ) -> tuple[jax.Array, Attention]:
        def linear(name: str, x: jax.Array) -> jax.Array:
            module = getattr(self, name)
            return module(x) if adapters is None else adapters.apply(name, module, x, index)

        q, k, v = jnp.split(linear("qkv", self.attention_norm(x)), [-2, -1], axis=-2)
        if self.kv_copies > 1 and isinstance(attention, CausalAttention):
            k, v = _tied(k, self.kv_copies), _tied(v, self.kv_copies)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        kv = jnp.concatenate([rotation.apply(k), v], axis=-2)
        q = rotation.apply(q)
        if self.kv_scale is None:
            attended, attention = attention(q, kv, index, window)
        else:  # the scales cancel, and only bring keys and values into the cache's range
            scale = self.kv_scale[...]
            kv /= jnp.broadcast_to(scale[:, None], kv.shape)
            attended, attention = attention(q * scale[0], kv, index, window)
            attended *= scale[1]
        x = x + linear("out", attended.reshape(*x.shape[:-1], -1))

        gate, up = jnp.unstack(linear("gate_up", self.mlp_norm(x)), axis=-2)
        return x + linear("down", jax.nn.silu(gate) * up), attention


def _tied(heads: jax.Array, count: int) -> jax.Array:
    """Each copy of a KV head becomes their mean, or training would move them apart."""
    copies = heads.reshape(*heads.shape[:-3], -1, count, *heads.shape[-2:])
    return jnp.repeat(copies.mean(axis=-3), count, axis=-3)


# Layers that are quantised alike have the same shape, so this is traced and lowered once for them.
_run_layer = jax.jit(Layer.__call__, static_argnames="window")


class Decoder(nnx.Module):
    """A causal language model. Calling it needs no cache and is differentiable."""

    def __init__(self, config: ModelConfig, placement: Placement) -> None:
        self.config, self.num_shards = config, num_shards("vocab", placement.mesh)
        rows = padded_vocab_size(config.vocab_size, placement.mesh)
        table = {"vocab": rows, "hidden": config.hidden_size}
        self.embedding = placement.param(**table)
        self.layers = nnx.List([Layer(config, placement, i) for i in range(config.num_layers)])
        self.norm = RMSNorm(config.hidden_size, config.norm_eps, placement)
        self.lm_head = nnx.data(None) if config.tied_embeddings else placement.param(**table)

    def __call__(self, token_ids: jax.Array) -> jax.Array:
        """`[..., tokens]` to float32 logits `[..., tokens, vocab]`."""
        return self.logits(self.hidden_states(token_ids))

    def hidden_states(self, token_ids: jax.Array) -> jax.Array:
        """`[..., tokens]` to `[..., tokens, hidden]`, after the final norm.

        An id outside the vocabulary gives NaN, since traced code cannot raise.
        """
        return by_compiler(Decoder._hidden_states, self, jnp.asarray(token_ids))

    def _hidden_states(self, token_ids: jax.Array) -> jax.Array:
        is_valid = (token_ids >= 0) & (token_ids < self.config.vocab_size)
        x = jnp.where(is_valid[..., None], self.embed(token_ids), jnp.nan)
        positions = jnp.broadcast_to(jnp.arange(token_ids.shape[-1]), token_ids.shape)
        x, _ = self.run_layers(x, positions, CausalAttention())
        return self.norm(x)

    def embed(self, token_ids: jax.Array) -> jax.Array:
        return self.embedding[...][token_ids]

    def run_layers[A: Attention](
        self, x: jax.Array, positions: jax.Array, attention: A, adapters: Adapters | None = None
    ) -> tuple[jax.Array, A]:
        """Returns the residual stream before the final norm, and the attention as it ends."""
        rotation = Rotation.at(positions, self.config.rope, self.config.head_dim)
        for index, (layer, window) in enumerate(zip(self.layers, self.config.windows, strict=True)):
            x, attention = _run_layer(
                layer, x, rotation, attention, np.int32(index), window, adapters
            )
        return x, attention

    @property
    def projection(self) -> jax.Array:
        """`[padded vocab, hidden]`."""
        return (self.embedding if self.lm_head is None else self.lm_head).get_value()

    def logits(self, hidden: jax.Array) -> jax.Array:
        return by_compiler(Decoder._logits, self, hidden)

    def _logits(self, hidden: jax.Array) -> jax.Array:
        logits = project(hidden.reshape(-1, hidden.shape[-1]), self.projection)
        return logits[:, : self.config.vocab_size].reshape(*hidden.shape[:-1], -1)
