"""QK norm, RoPE and the write to the KV cache in Triton: a program for each token and KV head."""

import jax
import triton
import triton.language as tl

from pallas_kernels.kv_pool import CacheLayer
from pallas_kernels.kv_pool.triton_kernel import first_key_at
from pallas_kernels.launch import launch
from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.matmul.triton_split_k import load_total
from pallas_kernels.rope_and_cache.reference import QKNorm, Rotation
from pallas_kernels.target import Target
from pallas_kernels.triton_sums import row_sums

_QUERY_VALUES_PER_WARP = 1024


def rope_and_cache(
    qkv: SplitKOutput,
    rotation: Rotation,
    pool: jax.Array,
    layer: CacheLayer,
    slot_mapping: jax.Array,
    qk_norm: QKNorm | None,
    kv_scale: jax.Array | None,
    query_factor: float,
    kv_projections: int,
    target: Target,
) -> tuple[jax.Array, jax.Array]:
    num_splits, num_tokens, kv_heads, num_pieces, head_dim = qkv.parts.shape
    pool_ref, group = jax.new_ref(pool), num_pieces - kv_projections
    block_g, block_d = triton.next_power_of_2(group), triton.next_power_of_2(head_dim // 2)
    q = launch(
        rope_and_cache_kernel,
        *(*qkv.arrays, num_tokens, *rotation),
        *((qk_norm.q.gain, qk_norm.k.gain, qk_norm.q.eps) if qk_norm else (None, None, 0.0)),
        *(kv_scale, pool_ref, *layer.arrays, slot_mapping, pool.shape[1]),
        target=target,
        name="rope_and_cache",
        out_type=jax.ShapeDtypeStruct((num_tokens, kv_heads, group, head_dim), qkv.dtype),
        grid=(num_tokens * kv_heads,),
        num_warps=min(8, triton.cdiv(2 * block_g * block_d, _QUERY_VALUES_PER_WARP)),
        SPLITS=num_splits,
        KV_HEADS=kv_heads,
        GROUP=group,
        KV_PROJECTIONS=kv_projections,
        TABLES=len(slot_mapping),
        STRIDE=pool.shape[2] * 2 * pool.shape[4],
        RUN=pool.shape[4],
        HALF=head_dim // 2,
        PAIRS=rotation.cos.shape[-1],
        QUERY_FACTOR=query_factor,
        NORM_ADDS_ONE=bool(qk_norm and qk_norm.q.adds_one),
        NORMS_VALUES=bool(qk_norm and qk_norm.norms_values),
        IS_INVARIANT=target.is_batch_invariant,
        BLOCK_G=block_g,
        BLOCK_D=block_d,
    )
    return q, jax.freeze(pool_ref)


@triton.jit
def rope_and_cache_kernel(
    parts_ptr: tl.tensor,
    token_scale_ptr: tl.tensor | None,
    output_scale_ptr: tl.tensor | None,
    lora_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,
    num_tokens: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    query_factor_ptr: tl.tensor | None,
    q_gain_ptr: tl.tensor | None,
    k_gain_ptr: tl.tensor | None,
    eps: tl.tensor,
    kv_scale_ptr: tl.tensor | None,
    pool_ptr: tl.tensor,
    table_ptr: tl.tensor,
    layer_ptr: tl.tensor,
    slot_mapping_ptr: tl.tensor,
    pool_tokens: tl.tensor,
    q_ptr: tl.tensor,
    SPLITS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KV_PROJECTIONS: tl.constexpr,
    TABLES: tl.constexpr,
    STRIDE: tl.constexpr,
    RUN: tl.constexpr,
    HALF: tl.constexpr,  # of a head
    PAIRS: tl.constexpr,  # that rotate
    QUERY_FACTOR: tl.constexpr,
    NORM_ADDS_ONE: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    IS_INVARIANT: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = KV_HEADS * (GROUP + KV_PROJECTIONS) * 2 * HALF
    sums = parts_ptr, token_scale_ptr, output_scale_ptr, lora_ptr, bias_ptr, num_tokens
    dtype = q_ptr.dtype.element_ty
    token, head = (tl.program_id(0) // KV_HEADS).to(tl.int64), tl.program_id(0) % KV_HEADS
    query, dim = tl.arange(0, BLOCK_G)[:, None], tl.arange(0, BLOCK_D)[None, :]
    in_half = dim < HALF
    is_query = (query < GROUP) & in_half
    layer, table = tl.load(layer_ptr).to(tl.int64), tl.load(table_ptr) if TABLES > 1 else 0
    entry = tl.load(slot_mapping_ptr + table * num_tokens + token)
    head_ptr = first_key_at(pool_ptr, pool_tokens, layer, head, KV_HEADS, 2 * HALF, STRIDE, RUN)
    head_ptr += entry.to(tl.int64) * STRIDE
    is_kv = in_half & (KV_PROJECTIONS > 0)
    cos = tl.load(cos_ptr + token * PAIRS + dim, dim < PAIRS, 1.0)
    sin = tl.load(sin_ptr + token * PAIRS + dim, dim < PAIRS, 0.0)
    dims = dim, HALF + dim  # of a head, as two halves whose lanes RoPE pairs
    if PAIRS < HALF:  # the dimensions that do not rotate are paired too, with an angle of zero
        dims = tl.where(dim < PAIRS, dim, PAIRS + dim), tl.where(dim < PAIRS, PAIRS, HALF) + dim

    q: tl.tuple = ()  # the two halves of each
    k: tl.tuple = ()
    v: tl.tuple = ()
    for half in tl.static_range(2):
        first = head * (GROUP + KV_PROJECTIONS) * 2 * HALF + dims[half]
        k_at = first + GROUP * 2 * HALF
        q += (load_total(sums, token, first + query * 2 * HALF, is_query, SPLITS, OUTPUTS),)
        k += (load_total(sums, token, k_at, is_kv, SPLITS, OUTPUTS),)
        v_at = k_at + (KV_PROJECTIONS - 1) * 2 * HALF
        v += (load_total(sums, token, v_at, is_kv, SPLITS, OUTPUTS),)

    if q_gain_ptr is not None:
        q = _normed(q, q_gain_ptr, dims, in_half, eps, HALF, NORM_ADDS_ONE, IS_INVARIANT)
        k = _normed(k, k_gain_ptr, dims, in_half, eps, HALF, NORM_ADDS_ONE, IS_INVARIANT)
    if NORMS_VALUES:
        inverse_rms = _inverse_rms(v, eps, HALF, IS_INVARIANT)
        v = v[0] * inverse_rms, v[1] * inverse_rms
    if QUERY_FACTOR != 1:
        q = q[0] * QUERY_FACTOR, q[1] * QUERY_FACTOR
    if query_factor_ptr is not None:
        factor = tl.load(query_factor_ptr + token)
        q = q[0] * factor, q[1] * factor
    if kv_scale_ptr is not None:
        key_scale = tl.load(kv_scale_ptr).to(tl.float32)
        value_scale = tl.load(kv_scale_ptr + 1).to(tl.float32)
        q = q[0] * key_scale, q[1] * key_scale
        k, v = (k[0] / key_scale, k[1] / key_scale), (v[0] / value_scale, v[1] / value_scale)

    for half in tl.static_range(2):
        turn = sin if half else -sin
        q_at = q_ptr + ((token * KV_HEADS + head) * GROUP + query) * 2 * HALF + dims[half]
        tl.store(q_at, q[half] * cos + q[1 - half] * turn, is_query)
        key, value = (k[half] * cos + k[1 - half] * turn).to(dtype), v[half].to(dtype)
        is_finite = tl.abs(value.to(tl.float32)) < float("inf")
        key_at = head_ptr + dims[half]
        _put(key_at, tl.where(is_finite, key.to(tl.float32), float("nan")), is_kv)
        _put(key_at + RUN, tl.where(is_finite, value.to(tl.float32), 0.0), is_kv)


@triton.jit
def _normed(
    halves: tl.tuple,
    gain_ptr: tl.tensor,
    dims: tl.tuple,
    mask: tl.tensor,
    eps: tl.tensor,
    HALF: tl.constexpr,
    ADDS_ONE: tl.constexpr,
    IS_INVARIANT: tl.constexpr,
) -> tl.tuple:
    """Applies an RMS norm to each head, given as its two halves."""
    factor = _inverse_rms(halves, eps, HALF, IS_INVARIANT)
    normed: tl.tuple = ()
    for half in tl.static_range(2):
        gain = tl.load(gain_ptr + dims[half], mask, 0.0).to(tl.float32)
        normed += (halves[half] * factor * (1 + gain if ADDS_ONE else gain),)
    return normed


@triton.jit
def _inverse_rms(
    halves: tl.tuple, eps: tl.tensor, HALF: tl.constexpr, IS_INVARIANT: tl.constexpr
) -> tl.tensor:
    squares = row_sums(halves[0] * halves[0] + halves[1] * halves[1], IS_INVARIANT)
    return tl.rsqrt(squares / (2 * HALF) + eps)


@triton.jit
def _put(at: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    if at.dtype.element_ty == tl.uint8:  # the conversion saturates
        x = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    tl.store(at, x, mask)
