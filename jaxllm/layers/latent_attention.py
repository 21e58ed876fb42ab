"""Multi-head latent attention (MLA), which caches one latent a token for all heads.

`kv_up` would expand a latent to each head's key and value. Here its key half is applied to the
queries instead, and its value half to the result, so attention reads only the latents.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.layers.context import Context
from jaxllm.layers.lazy import Activation
from jaxllm.layers.linear import Linear, ReplicatedLinear
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.rope import Rotation
from jaxllm.layers.sharding import Placement
from pallas_kernels.lora import Lora
from pallas_kernels.matmul.reference import einsum

_NORM_EPS = 1e-6  # whatever the config says


@dataclass(frozen=True, kw_only=True)
class LatentConfig:
    query_rank: int | None  # None: queries come straight from the hidden state
    latent_size: int
    plain_dim: int  # the part of a query or key without RoPE
    rope_dim: int  # the part with it. All heads share that part of the key
    value_dim: int
    has_adjacent_pairs: bool  # RoPE pairs dimension 2i with 2i + 1
    scale: float  # of the scores


class _AbsorbedLinear(Linear):
    """`[heads, head_dim, latent]`, of which some rows are applied to each head's own vector.

    `einsum` sorts its sums by letter. A slot is `a` there, so an adapter's terms stay together,
    and their order does not depend on the number of slots.
    """

    is_quantizable = False

    def transposed_times(self, x: jax.Array, rows: slice, ctx: Context) -> jax.Array:
        y = einsum("...hd,hdl->...hl", x, self.weight[...][:, rows])
        if lora := ctx.lora(self, x):
            low = einsum("thd,srhd->tshr", x, lora.b[lora.layer][:, :, :, rows])
            y += einsum("tahr,arl->thl", _of_own_slot(low, lora), lora.a[lora.layer])
        if factors := self.own_lora(x.dtype):
            a, b = factors
            y += einsum("...hr,rl->...hl", einsum("...hd,rhd->...hr", x, b[:, :, rows]), a)
        return y

    def times(self, x: jax.Array, rows: slice, ctx: Context) -> jax.Array:
        y = einsum("...hl,hdl->...hd", x, self.weight[...][:, rows])
        if lora := ctx.lora(self, x):
            low = _of_own_slot(einsum("thl,srl->tshr", x, lora.a[lora.layer]), lora)
            y += einsum("tahr,arhd->thd", low, lora.b[lora.layer][:, :, :, rows])
        if factors := self.own_lora(x.dtype):
            a, b = factors
            y += einsum("...hr,rhd->...hd", einsum("...hl,rl->...hr", x, a), b[:, :, rows])
        return y


def _of_own_slot(low: jax.Array, lora: Lora) -> jax.Array:
    is_own = lora.slot[:, None] == jnp.arange(low.shape[1])[None]
    return jnp.where(is_own[..., None, None], low, 0)


class LatentAttention(nnx.Module):
    """Maps `[..., hidden]` to `[..., heads * value_dim]`."""

    def __init__(
        self, hidden: int, heads: int, config: LatentConfig, bias: bool, placement: Placement
    ) -> None:
        self.config, latent = config, config.latent_size
        queries = {"heads": heads, "head_dim": config.plain_dim + config.rope_dim}
        if rank := config.query_rank:
            self.q_down = ReplicatedLinear(hidden, rank, placement, bias)
            self.q_norm = RMSNorm(rank, _NORM_EPS, placement)
            self.q_up = Linear(queries, {"rank": rank}, False, placement)
        else:
            self.q = Linear(queries, {"hidden": hidden}, False, placement)
        self.kv_down = ReplicatedLinear(hidden, latent + config.rope_dim, placement, bias)
        self.kv_norm = RMSNorm(latent, _NORM_EPS, placement)
        expanded = {"heads": heads, "head_dim": config.plain_dim + config.value_dim}
        self.kv_up = _AbsorbedLinear(expanded, {"rank": latent}, False, placement)

    def __call__(self, x: Activation, rotation: Rotation, ctx: Context) -> jax.Array:
        config = self.config
        q = (
            self.q_up(self.q_norm(self.q_down(x, ctx)), ctx)
            if config.query_rank
            else self.q(x, ctx)
        )
        q_plain, q_rope = jnp.split(jnp.asarray(q), [config.plain_dim], axis=-1)
        latent, k_rope = jnp.split(jnp.asarray(self.kv_down(x, ctx)), [config.latent_size], axis=-1)
        absorbed = self.kv_up.transposed_times(q_plain, slice(config.plain_dim), ctx)
        q = jnp.concatenate([absorbed, self._rotated(q_rope, rotation)], axis=-1)
        k_rope = self._rotated(k_rope[..., None, :], rotation)[..., 0, :]
        key = jnp.concatenate([jnp.asarray(self.kv_norm(latent)), k_rope], axis=-1)
        attended = ctx.latent_attention(q, key, config.scale)
        values = self.kv_up.times(attended, slice(config.plain_dim, None), ctx)
        return values.reshape(*values.shape[:-2], -1)

    def _rotated(self, x: jax.Array, rotation: Rotation) -> jax.Array:
        """Queries and keys are reordered alike, which changes no score."""
        if self.config.has_adjacent_pairs:
            x = jnp.concatenate([x[..., ::2], x[..., 1::2]], axis=-1)
        return rotation.apply(x[..., None, :])[..., 0, :].astype(x.dtype)
