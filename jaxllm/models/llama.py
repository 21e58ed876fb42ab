"""One decoder, shaped by its config, for Llama, Mistral, Qwen2 and Qwen3."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxllm.layers.context import Attention, CausalAttention
from jaxllm.layers.linear import Linear, Placement, RMSNorm, project
from jaxllm.layers.rope import rotation_at
from jaxllm.layers.sharding import by_compiler, num_shards, padded_vocab_size, stored_kv_heads
from jaxllm.lora.bank import Adapters
from jaxllm.models.config import ModelConfig
from jaxllm.quantization.linear import make_linear
from pallas_kernels import float8
from pallas_kernels.epilogue import Epilogue, fused_epilogue
from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.rope_and_cache import Rotation
from pallas_kernels.target import Target


class Layer(nnx.Module):
    """QKV is fused by KV head, and gate with up on an axis of their own, so that splitting them
    never crosses devices: the layer's only collectives are the sums after `out` and `down`."""

    def __init__(self, config: ModelConfig, placement: Placement, index: int) -> None:
        kv_heads, shards = (
            stored_kv_heads(config, placement.mesh),
            num_shards("heads", placement.mesh),
        )
        hidden, ffn = {"hidden": config.hidden_size}, {"ffn": config.ffn_size}
        head_axis, qkv_inputs = "heads", hidden
        if kv_heads > config.num_kv_heads and not placement.repeats_kv_heads:
            # The heads are too few to shard, so the weight is sharded by its inputs if they divide.
            kv_heads, head_axis = config.num_kv_heads, "unsharded_heads"
            if config.hidden_size % shards == 0:
                qkv_inputs = {"sharded_hidden": config.hidden_size}
        group, head_dim = config.num_heads // kv_heads, config.head_dim
        norm = partial(RMSNorm, eps=config.norm_eps, placement=placement)

        def linear(
            name: str, outputs: dict[str, int], inputs: dict[str, int], bias: bool
        ) -> Linear:
            return make_linear(outputs, inputs, bias, placement, config.scheme(index, name))

        self.attention_norm = norm(config.hidden_size)
        qkv = {head_axis: kv_heads, "queries_key_value": group + 2, "head_dim": head_dim}
        self.qkv = linear("qkv", qkv, qkv_inputs, config.qkv_bias)
        self.q_norm = norm(head_dim) if config.qk_norm else nnx.data(None)
        self.k_norm = norm(head_dim) if config.qk_norm else nnx.data(None)
        self.out = linear("out", hidden, {"heads": config.num_heads * head_dim}, config.out_bias)
        self.mlp_norm = norm(config.hidden_size)
        self.gate_up = linear("gate_up", {"gate_up": 2, **ffn}, hidden, config.mlp_bias)
        self.down = linear("down", hidden, ffn, config.mlp_bias)
        self.kv_scale = placement.param(key_value=2) if config.has_kv_scales else nnx.data(None)
        # No element of a normed and rotated key exceeds this times the norm's largest weight.
        is_unscaled = config.has_fp8_kv and config.qk_norm and not config.has_kv_scales
        self.key_bound = head_dim**0.5 * config.rope.amplitude if is_unscaled else None

    def __call__(
        self,
        x: jax.Array,
        update: SplitKOutput,
        rotation: Rotation,
        attention: Attention,
        index: jax.Array,
        window: int | None,
        adapters: Adapters | None,
        target: Target,
    ) -> tuple[jax.Array, SplitKOutput, Attention]:
        """The residual stream comes and goes as `x + update`, which the next norm adds up."""

        def linear(name: str, sums: SplitKOutput, epilogue: Epilogue) -> tuple[SplitKOutput, Any]:
            module = getattr(self, name)
            if target.is_hopper and adapters is None:
                rows, stream = fused_epilogue(
                    sums, epilogue._replace(quant=module.quant(len(x))), target
                )
                return module.sums(rows, x.dtype, target), stream
            (plain, _), stream = fused_epilogue(sums, epilogue, target)
            y = module(plain) if adapters is None else adapters.apply(name, module, plain, index)
            return SplitKOutput.of(y), stream

        qkv, x = linear("qkv", update, Epilogue(residual=x, norm=self.attention_norm.step))
        attended, attention = _attend(self, qkv, rotation, attention, index, window)
        update, _ = linear("out", SplitKOutput.of(attended.reshape(*x.shape[:-1], -1)), Epilogue())
        gate_up, x = linear("gate_up", update, Epilogue(residual=x, norm=self.mlp_norm.step))
        update, _ = linear("down", gate_up, Epilogue(is_gated=True))
        return x, update, attention

    def attend(
        self,
        qkv: SplitKOutput,
        rotation: Rotation,
        attention: Attention,
        index: jax.Array,
        window: int | None,
    ) -> tuple[jax.Array, Attention]:
        if self.q_norm is None and self.kv_scale is None:
            return attention(qkv, rotation, index, window)
        q, k, v = jnp.split(qkv.total(), [-2, -1], axis=-2)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
            if self.key_bound:
                scale = _scale_into_fp8(self.key_bound, self.k_norm.weight[...])
                q, k = q * scale, k / scale
        if self.kv_scale is not None:  # the scales cancel, and only bring KV into the cache's range
            key_scale, value_scale = self.kv_scale[...]
            q, k, v = q * key_scale, k / key_scale, v / value_scale
        qkv = SplitKOutput.of(jnp.concatenate([q, k, v], axis=-2))
        attended, attention = attention(qkv, rotation, index, window)
        return attended if self.kv_scale is None else attended * value_scale, attention


def _scale_into_fp8(bound: float, norm_weight: jax.Array) -> jax.Array:
    """What keys are divided by, and queries multiplied by, so that no key saturates in FP8.

    It is a power of two, which changes no digit. It follows the weight through every update.
    """
    largest = bound * jnp.abs(jax.lax.stop_gradient(norm_weight)).max().astype(jnp.float32)
    exponent = jnp.maximum(jnp.frexp(largest / float8.LARGEST)[1], 0)
    return (1 << exponent).astype(norm_weight.dtype)


# Layers that are quantised alike have the same shape, so this is traced and lowered once for them.
_run_layer = jax.jit(Layer.__call__, static_argnames=("window", "target"))
# The first layer's `update` can have another form, and then shares only this part with the others.
_attend = jax.jit(Layer.attend, static_argnames="window")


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
        self,
        x: jax.Array,
        positions: jax.Array,
        attention: A,
        adapters: Adapters | None = None,
        target: Target | None = None,
    ) -> tuple[jax.Array, A]:
        """Returns the residual stream before the final norm, and the attention as it ends.

        With the `target` of a single GPU, kernels replace XLA's operations where they are faster.
        They have no derivatives, and take `x` as `[tokens, hidden]`.
        """
        rotation = rotation_at(positions, self.config.rope, self.config.head_dim)
        x, update, target = jnp.zeros_like(x), SplitKOutput.of(x), target or Target()
        for index, (layer, window) in enumerate(zip(self.layers, self.config.windows, strict=True)):
            x, update, attention = _run_layer(
                layer, x, update, rotation, attention, np.int32(index), window, adapters, target
            )
        return x + update.total(), attention

    @property
    def projection(self) -> jax.Array:
        """`[padded vocab, hidden]`."""
        return (self.embedding if self.lm_head is None else self.lm_head).get_value()

    def logits(self, hidden: jax.Array) -> jax.Array:
        return by_compiler(Decoder._logits, self, hidden)

    def _logits(self, hidden: jax.Array) -> jax.Array:
        logits = project(hidden.reshape(-1, hidden.shape[-1]), self.projection)
        return logits[:, : self.config.vocab_size].reshape(*hidden.shape[:-1], -1)
