"""The causal convolution in Triton.

A program takes a block of tokens, and one *part* of a key head: its query, its key, or one value.
One more takes the head's gates.
"""

import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels.causal_conv.operands import EPS, Conv, ConvCache
from pallas_kernels.delta_rule import NO_STATE, DeltaInputs, StatePlan
from pallas_kernels.launch import launch
from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.matmul.triton_split_k import load_total
from pallas_kernels.target import Target
from pallas_kernels.triton_sums import row_sums
from pallas_kernels.tuning import block_sizes

_EPS, _NO_STATE = tl.constexpr(EPS), tl.constexpr(NO_STATE)


def causal_conv(
    qkv: SplitKOutput,
    gates: SplitKOutput,
    conv: Conv,
    cache: ConvCache,
    layer: jax.Array,
    plan: StatePlan,
    earlier: jax.Array,
    target: Target,
) -> tuple[DeltaInputs, ConvCache]:
    """A row's first tokens read the tail that its last one replaces. If those can be in different
    programs, a second launch stores the new tails."""
    num_tokens, heads, (tails, logged) = len(earlier), conv.num_heads, map(jax.new_ref, cache)
    blocks = block_sizes("causal_conv", target, tokens=num_tokens)
    num_blocks = triton.cdiv(num_tokens, blocks["tokens"])
    stores_own = num_blocks == 1 or plan.only_decodes
    places = layer.reshape(1), plan.source, plan.destinations, earlier
    shared = *qkv.arrays, num_tokens, *places, tails.shape[1], tails
    options = {
        "num_warps": blocks["warps"],
        "SPLITS": len(qkv.parts),
        "OUTPUTS": math.prod(qkv.parts.shape[2:]),
        "HEADS": heads,
        "GROUP": conv.group,
        "KEY": conv.key_size,
        "VALUE": conv.value_size,
        "TAIL": earlier.shape[1],
        "BLOCK_T": blocks["tokens"],
        "BLOCK_C": triton.next_power_of_2(max(conv.key_size, conv.value_size)),
    }
    key = jax.ShapeDtypeStruct((num_tokens, heads, conv.key_size), qkv.dtype)
    gate = jax.ShapeDtypeStruct((num_tokens, heads, conv.group), jnp.float32)
    value = jax.ShapeDtypeStruct((*gate.shape, conv.value_size), qkv.dtype)
    inputs = launch(
        conv_kernel,
        *(*shared, logged.shape[1], logged, *gates.arrays),
        *(conv.weight, conv.first_head, conv.log_rate, conv.step_bias),
        target=target,
        name="causal_conv",
        out_type=(key, key, value, gate, gate),
        grid=(num_blocks, heads, 3 + conv.group),
        BLOCK_G=triton.next_power_of_2(conv.group),
        GATE_SPLITS=len(gates.parts),
        ALL_HEADS=len(conv.weight) // conv.num_channels,
        STORES_OWN=stores_own,
        IS_INVARIANT=target.is_batch_invariant,
        **options,
    )
    if not stores_own:
        num_rows = plan.rows.shape[1]
        launch(
            tails_kernel,
            *(*shared, plan.rows, num_rows),
            target=target,
            name="conv_tails",
            out_type=(),
            grid=(triton.cdiv(num_rows, blocks["tokens"]), heads, 2 + conv.group),
            **options,
        )
    return DeltaInputs(*inputs), ConvCache(jax.freeze(tails), jax.freeze(logged))


@triton.jit
def conv_kernel(
    parts_ptr: tl.tensor,
    token_scale_ptr: tl.tensor | None,
    output_scale_ptr: tl.tensor | None,
    lora_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,
    num_tokens: tl.tensor,
    layer_ptr: tl.tensor,
    source_ptr: tl.tensor,
    destinations_ptr: tl.tensor,
    earlier_ptr: tl.tensor,
    num_states: tl.tensor,
    tails_ptr: tl.tensor,
    num_logged: tl.tensor,
    logged_ptr: tl.tensor,
    gate_parts_ptr: tl.tensor,
    gate_token_scale_ptr: tl.tensor | None,
    gate_output_scale_ptr: tl.tensor | None,
    gate_lora_ptr: tl.tensor | None,
    gate_bias_ptr: tl.tensor | None,
    weight_ptr: tl.tensor,
    first_head_ptr: tl.tensor,
    log_rate_ptr: tl.tensor,
    step_bias_ptr: tl.tensor,
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    log_decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    BLOCK_G: tl.constexpr,
    GATE_SPLITS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    STORES_OWN: tl.constexpr,
    IS_INVARIANT: tl.constexpr,
    SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HEADS: tl.constexpr,  # of keys
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY + GROUP * VALUE
    token, is_token = _indices(num_tokens, BLOCK_T)
    head, part = tl.program_id(1), tl.program_id(2)
    key_head = token * HEADS + head
    if part == 2 + GROUP:
        sums = (
            gate_parts_ptr,
            gate_token_scale_ptr,
            gate_output_scale_ptr,
            gate_lora_ptr,
            gate_bias_ptr,
            num_tokens,
        )
        members = tl.arange(0, BLOCK_G)[None, :]
        gate, is_member = head * 2 * GROUP + members, members < GROUP
        beta = load_total(sums, token, gate, is_member, GATE_SPLITS, 2 * HEADS * GROUP)
        step = load_total(sums, token, gate + GROUP, is_member, GATE_SPLITS, 2 * HEADS * GROUP)
        step += tl.load(step_bias_ptr + head * GROUP + members, is_member, 0.0)
        rate = tl.exp(tl.load(log_rate_ptr + head * GROUP + members, is_member, 0.0))
        tl.store(
            log_decay_ptr + key_head * GROUP + members,
            -rate * _softplus(step),
            is_token & is_member,
        )
        tl.store(beta_ptr + key_head * GROUP + members, tl.sigmoid(beta), is_token & is_member)
    else:
        lane, channel, exists = _channels(KEY, VALUE, BLOCK_C)
        layer, member = tl.load(layer_ptr).to(tl.int64), tl.maximum(part - 2, 0)
        tail_ptr = tails_ptr + (layer * num_states * HEADS + head) * (TAIL * CHANNELS) + channel
        own = tl.load(destinations_ptr + token, is_token, _NO_STATE)
        snapshot = tl.load(destinations_ptr + num_tokens + token, is_token, _NO_STATE)
        qkv = parts_ptr, token_scale_ptr, output_scale_ptr, lora_ptr, bias_ptr, num_tokens
        at = token, head * (OUTPUTS // HEADS) + channel, exists
        window = _window(
            qkv, at, source_ptr, earlier_ptr, tail_ptr, SPLITS, OUTPUTS, HEADS, CHANNELS, TAIL
        )
        whole_head = tl.load(first_head_ptr) + head
        row = tl.where(part < 2, whole_head * KEY, (whole_head * GROUP + member) * VALUE)
        row += tl.minimum(part, 2) * (ALL_HEADS * KEY)
        # Weights are loaded as 1-D. Otherwise Triton spreads the inputs over threads like them.
        mixed, each = tl.zeros([BLOCK_T, BLOCK_C], tl.float32), tl.arange(0, BLOCK_C)
        for tap in tl.static_range(TAIL + 1):
            weight = tl.load(weight_ptr + (row + each) * (TAIL + 1) + tap, tl.ravel(exists), 0.0)
            mixed = tl.fma(window[tap].to(tl.float32), weight.to(tl.float32)[None, :], mixed)
        mixed *= tl.sigmoid(mixed)

        is_stored = is_token & exists
        if part < 2:
            factor = tl.rsqrt(row_sums(mixed * mixed, IS_INVARIANT) + _EPS)
            if part == 0:
                tl.store(q_ptr + key_head * KEY + lane, mixed * (factor * KEY**-0.5), is_stored)
            else:
                tl.store(k_ptr + key_head * KEY + lane, mixed * factor, is_stored)
        else:
            tl.store(v_ptr + (key_head * GROUP + member) * VALUE + lane, mixed, is_stored)
        logged = (layer * num_logged * HEADS + key_head) * CHANNELS + channel
        tl.store(logged_ptr + logged, window[TAIL], is_stored & (token < num_logged))
        _store_tails(tail_ptr, snapshot, window, exists, HEADS, CHANNELS)
        if STORES_OWN:
            tl.debug_barrier()  # every thread has read the old tails
            _store_tails(tail_ptr, own, window, exists, HEADS, CHANNELS)


@triton.jit
def tails_kernel(
    parts_ptr: tl.tensor,
    token_scale_ptr: tl.tensor | None,
    output_scale_ptr: tl.tensor | None,
    lora_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,
    num_tokens: tl.tensor,
    layer_ptr: tl.tensor,
    source_ptr: tl.tensor,
    destinations_ptr: tl.tensor,
    earlier_ptr: tl.tensor,
    num_states: tl.tensor,
    tails_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    num_rows: tl.tensor,
    SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Stores the sequences' own tails. A program takes the last tokens of some rows."""
    CHANNELS: tl.constexpr = 2 * KEY + GROUP * VALUE
    row, is_row = _indices(num_rows, BLOCK_T)
    count = tl.load(rows_ptr + num_rows + row)
    token, is_token = (
        tl.maximum(tl.load(rows_ptr + row) + count - 1, 0).to(tl.int64),
        is_row & (count > 0),
    )
    head = tl.program_id(1)
    _, channel, exists = _channels(KEY, VALUE, BLOCK_C)
    layer = tl.load(layer_ptr).to(tl.int64)
    tail_ptr = tails_ptr + (layer * num_states * HEADS + head) * (TAIL * CHANNELS) + channel
    own = tl.load(destinations_ptr + token, is_token, _NO_STATE)
    if tl.max(own) != _NO_STATE:
        sums = parts_ptr, token_scale_ptr, output_scale_ptr, lora_ptr, bias_ptr, num_tokens
        at = token, head * (OUTPUTS // HEADS) + channel, exists
        window = _window(
            sums, at, source_ptr, earlier_ptr, tail_ptr, SPLITS, OUTPUTS, HEADS, CHANNELS, TAIL
        )
        tl.debug_barrier()  # every thread has read the old tails
        _store_tails(tail_ptr, own, window, exists, HEADS, CHANNELS)


@triton.jit
def _indices(count: tl.tensor, BLOCK_T: tl.constexpr) -> tl.tuple:
    """Returns the program's share of this many as a column, and which of those exist."""
    index = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    return tl.minimum(index, count - 1).to(tl.int64), index < count


@triton.jit
def _channels(KEY: tl.constexpr, VALUE: tl.constexpr, BLOCK_C: tl.constexpr) -> tl.tuple:
    """Returns as rows: the part's channels, their places within the head, and which exist."""
    part, lane = tl.program_id(2), tl.arange(0, BLOCK_C)[None, :]
    channel = tl.minimum(part, 2) * KEY + tl.maximum(part - 2, 0) * VALUE + lane
    return lane, channel, lane < tl.where(part < 2, KEY, VALUE)


@triton.jit
def _window(
    sums: tl.tuple,
    at: tl.tuple,  # tokens, the matmul's outputs, and which of those exist
    source_ptr: tl.tensor,
    earlier_ptr: tl.tensor,
    tail_ptr: tl.tensor,
    SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAIL: tl.constexpr,
) -> tl.tuple:
    """Returns the inputs of each tap, the oldest first."""
    token, output, exists = at
    source = tl.load(source_ptr + token).to(tl.int64)
    dtype = tail_ptr.dtype.element_ty
    window: tl.tuple = ()
    for tap in tl.static_range(TAIL):
        earlier = tl.load(earlier_ptr + token * TAIL + tap).to(tl.int64)
        fresh = load_total(sums, tl.maximum(earlier, 0), output, exists, SPLITS, OUTPUTS)
        stored_at = tail_ptr + ((source * HEADS + 1) * TAIL + earlier) * CHANNELS
        stored = tl.load(stored_at, exists & (earlier < 0) & (source != _NO_STATE), 0.0)
        window += (tl.where(earlier < 0, stored, fresh.to(dtype)),)
    window += (load_total(sums, token, output, exists, SPLITS, OUTPUTS).to(dtype),)
    return window


@triton.jit
def _store_tails(
    tail_ptr: tl.tensor,
    place: tl.tensor,
    window: tl.tuple,
    exists: tl.tensor,
    HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    TAIL: tl.constexpr = len(window) - 1
    for tap in tl.static_range(TAIL):
        at = tail_ptr + (place.to(tl.int64) * HEADS * TAIL + tap) * CHANNELS
        tl.store(at, window[tap + 1], exists & (place != _NO_STATE))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """`log(1 + small)` would lose the digits of the slowest decays, so those take its series."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.where(x > 0, x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))
