"""Attention for a model whose queries, keys and values come from layers of its own."""

import jax
import jax.numpy as jnp

from jaxllm.layers.context import Context
from pallas_kernels.rope_and_cache import Rotation


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    ctx: Context,
    rotation: Rotation | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
) -> jax.Array:
    """Causal attention over `[..., tokens, heads, head_dim]`. Returns an array like `q`.

    The arrays are whole on every device, and each device attends with its share of the heads.
    """
    *tokens, kv_heads, head_dim = k.shape
    if v.shape != k.shape or q.shape[:-2] != k.shape[:-2] or q.shape[-2] % kv_heads:
        raise ValueError(
            "attention takes q, k and v of [..., tokens, heads, head_dim], with the same number of "
            f"query heads for each KV head, not {q.shape}, {k.shape} and {v.shape}"
        )
    stored = max(kv_heads, ctx.num_shards)  # as in `stored_kv_heads`
    k, v = (jnp.repeat(x, stored // kv_heads, axis=-2)[..., None, :] for x in (k, v))
    qkv = jnp.concatenate([q.reshape(*tokens, stored, -1, head_dim), k, v], axis=-2)
    attended = ctx.attention(ctx.shard(qkv, axis=-3), rotation, scale=scale, softcap=softcap)
    return ctx.all_gather(attended).reshape(q.shape)
