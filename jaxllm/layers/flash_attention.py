"""Causal attention for the trainable model, in plain JAX and in memory linear in the length.

Long rows take FlashAttention's algorithm: an online softmax over blocks of keys, and a derivative
that computes each block's weights again from the log-sum-exp. That derivative is written in forward
mode, and JAX transposes it into the usual backward pass. So `jvp` and higher orders work too.

In subscripts, `q` and `k` count tokens, `h` KV heads, and `g` the query heads of one KV head.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.matmul.reference import einsum
from pallas_kernels.paged_attention.reference import soft_capped

# The most tokens in a block. On a GPU each pair of blocks costs several launches and a wait for the
# host, so blocks are large.
BLOCK_SIZE = 1024
_ALIGNMENT = 64  # of a block's size, for tensor cores

_SCORES, _VALUES = "...hgqd,...hkd->...hgqk", "...hgqk,...hkd->...hgqd"


@dataclass(frozen=True)
class Scoring:
    """Turns the product of a query and a key into their score."""

    scale: float
    softcap: float | None = None

    def __call__(self, products: jax.Array) -> jax.Array:
        return soft_capped(products * self.scale, self.softcap)


class _Mask(NamedTuple):
    """The keys that queries see: those from `first_key` to their own place."""

    tokens: jax.Array  # [blocks, size] each query's index in its row
    first_key: jax.Array  # [blocks, ..., size]
    earliest_key: jax.Array  # [blocks] the least `first_key` in all rows


def causal_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scoring: Scoring,
    *,
    window: int | None = None,
    text_starts: jax.Array | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Attends with `[..., tokens, kv_heads, group, size]` to `[..., tokens, kv_heads, size]`.

    No token sees a key before its `text_starts`, `[..., tokens]`. `sinks` has a logit for each
    query head. Matmuls take the type of `q`, and the softmax is in float32.
    """
    length = q.shape[-4]
    first_key = jnp.maximum(jnp.arange(length) + 1 - (window or length), 0)
    if text_starts is not None:
        first_key = jnp.maximum(first_key, text_starts)
    if sinks is not None:
        sinks = sinks.reshape(*q.shape[-3:-1], 1, 1).astype(jnp.float32)
    if length <= BLOCK_SIZE:
        return _dense(q, k, v, first_key, sinks, scoring)
    size = -(-length // -(-length // BLOCK_SIZE))  # equal blocks need the least padding
    return _blockwise(
        q, k, v, first_key, sinks, scoring, min(size + -size % _ALIGNMENT, BLOCK_SIZE)
    )


def _dense(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    first_key: jax.Array,
    sinks: jax.Array | None,
    scoring: Scoring,
) -> jax.Array:
    index = jnp.arange(q.shape[-4])
    visible = _visible(index, first_key, index)
    scores = scoring(einsum("...qhgd,...khd->...hgqk", q, k, jnp.float32))
    weights = jax.nn.softmax(scores, where=visible)
    if sinks is not None:
        total = jax.nn.logsumexp(scores, axis=-1, keepdims=True, where=visible)
        weights *= _left_by_sinks(total, sinks)
    return einsum("...hgqk,...khd->...qhgd", weights.astype(q.dtype), v)


@partial(jax.jit, static_argnames=("scoring", "size"))
def _blockwise(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    first_key: jax.Array,
    sinks: jax.Array | None,
    scoring: Scoring,
    size: int,
) -> jax.Array:
    length = q.shape[-4]

    def in_blocks(x: jax.Array, axis: int, to: int, mode: str = "constant") -> jax.Array:
        """Cuts the tokens' `axis` into a leading axis of blocks, and an axis `to` within them."""
        axis %= x.ndim
        x = jnp.pad(x, [(0, -length % size * (i == axis)) for i in range(x.ndim)], mode)
        x = x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])
        return jnp.moveaxis(x, (axis, axis + 1), (0, to))

    first_key = in_blocks(first_key, -1, -1, "edge")
    count = len(first_key)
    index = jnp.arange(count * size).reshape(count, size)
    mask = _Mask(index, first_key, _least_by_block(first_key))
    out, total = _flash(
        scoring, in_blocks(q, -4, -2), *(in_blocks(x, -3, -2) for x in (k, v)), mask
    )
    if sinks is not None:
        out *= _left_by_sinks(total, sinks)
    out = jnp.moveaxis(out.astype(jnp.result_type(q, v)), (0, -2), (-5, -4))
    return lax.collapse(out, out.ndim - 5, out.ndim - 3)[..., :length, :, :, :]


@jax.custom_batching.custom_vmap
def _least_by_block(x: jax.Array) -> jax.Array:
    """Reduces `[blocks, ...]` over all rows, those of a `vmap` too. With a mapped predicate, JAX
    would run both branches of a `cond`, and could not transpose it."""
    return x.reshape(len(x), -1).min(1)


@_least_by_block.def_vmap
def _least_by_block_mapped(size: int, is_mapped: Any, x: jax.Array) -> tuple[jax.Array, bool]:
    return _least_by_block(x.min(0)), False


def _visible(index: jax.Array, first_key: jax.Array, key_index: jax.Array) -> jax.Array:
    """Returns `[..., 1, 1, queries, keys]`."""
    visible = (key_index >= first_key[..., None]) & (key_index <= index[:, None])
    return visible[..., None, None, :, :]


def _left_by_sinks(total: jax.Array, sinks: jax.Array) -> jax.Array:
    """Returns the keys' share of the softmax, given the log-sum-exp of their scores."""
    return jax.nn.sigmoid(total - jnp.broadcast_to(sinks, total.shape))


def _fold_keys[C](
    visit: Callable[..., C], carry: C, mask: _Mask, index: jax.Array, *keys: Any
) -> C:
    """Calls `visit(carry, visible, *block)` for each block of `keys` that a block of queries sees.

    `mask` is that of those queries, and `index` numbers all keys.
    """

    @partial(jax.checkpoint, prevent_cse=False)  # or a backward pass would keep all blocks' weights
    def step(carry: C, block: Any) -> tuple[C, None]:
        key_index, *own = block

        def run(carry: C) -> C:
            return visit(carry, _visible(mask.tokens, mask.first_key, key_index), *own)

        is_seen = (key_index[0] <= mask.tokens[-1]) & (key_index[-1] >= mask.earliest_key)
        return lax.cond(is_seen, run, lambda carry: carry, carry), None

    return lax.scan(step, carry, (index, *keys))[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _flash(
    scoring: Scoring, q: jax.Array, k: jax.Array, v: jax.Array, mask: _Mask
) -> tuple[jax.Array, jax.Array]:
    """Takes `[blocks, ..., h, g, q, size]` and `[blocks, ..., h, k, size]`. Returns the output and
    the scores' log-sum-exp, which are in float32 and laid out like `q`."""

    def attend(block: tuple[jax.Array, _Mask]) -> tuple[jax.Array, jax.Array]:
        q, own_mask = block

        def visit(carry: Any, visible: jax.Array, k: jax.Array, v: jax.Array) -> Any:
            out, mass, old_peak = carry
            scores = jnp.where(visible, scoring(einsum(_SCORES, q, k, jnp.float32)), -jnp.inf)
            peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
            weights, kept = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
            out = kept * out + einsum(_VALUES, weights.astype(q.dtype), v, jnp.float32)
            return out, kept * mass + weights.sum(-1, keepdims=True), peak

        out, mass = (jnp.zeros_like(q, jnp.float32, (*q.shape[:-1], n)) for n in (v.shape[-1], 1))
        # The peak starts finite, since a query may see no key of the first block that is visited.
        start = out, mass, mass + jnp.finfo(jnp.float32).min
        out, mass, peak = _fold_keys(visit, start, own_mask, mask.tokens, k, v)
        return out / mass, peak + jnp.log(mass)

    return lax.map(attend, (q, mask))


@_flash.defjvp
def _flash_jvp(scoring: Scoring, primals: Any, tangents: Any) -> Any:
    """With weights P and scores S: d_total = sum(P dS), and d_out = (P dS) V + P dV - d_total out.

    Tangents are in float32 between blocks, so gradients add up in float32. They are rounded on both
    sides of each matmul, so that its transpose has 16-bit operands too.
    """
    q, k, v, mask = primals
    out, total = _flash(scoring, q, k, v, mask)
    d_q, d_k, d_v = (tangent.astype(jnp.float32) for tangent in tangents[:3])

    def matmul(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return einsum(subscripts, a.astype(q.dtype), b.astype(q.dtype)).astype(jnp.float32)

    def attend(block: Any) -> tuple[jax.Array, jax.Array]:
        q, d_q, out, total, own_mask = block

        def visit(carry: Any, visible: jax.Array, *keys: jax.Array) -> Any:
            (d_out, d_total), (k, v, d_k, d_v) = carry, keys
            d_products = matmul(_SCORES, d_q, k) + matmul(_SCORES, q, d_k)
            products = einsum(_SCORES, q, k, jnp.float32)
            scores, d_scores = jax.jvp(scoring, (products,), (d_products,))
            weights = jnp.exp(jnp.where(visible, scores, -jnp.inf) - total)
            weighted = weights * d_scores
            d_out += matmul(_VALUES, weighted, v) + matmul(_VALUES, weights, d_v)
            return d_out, d_total + weighted.sum(-1, keepdims=True)

        start = jnp.zeros_like(out), jnp.zeros_like(total)
        d_out, d_total = _fold_keys(visit, start, own_mask, mask.tokens, k, v, d_k, d_v)
        return d_out - d_total * out, d_total

    return (out, total), lax.map(attend, (q, d_q, out, total, mask))
