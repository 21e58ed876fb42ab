"""The experts' Triton kernels."""

import triton
import triton.language as tl

from pallas_kernels.epilogue.triton_kernel import activated
from pallas_kernels.matmul.triton_kernel import below, multiply
from pallas_kernels.matmul.triton_mxfp4 import multiply_mxfp4


@triton.jit
def sort_kernel(
    experts_ptr: tl.tensor,
    num_tokens: tl.tensor,
    top_k: tl.tensor,
    lists_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Program `e` lists the pairs of expert `e` from `lists[e * num_tokens]` on, and counts them.

    One more program takes the pairs whose expert is not on this device.
    """
    expert, count = tl.program_id(0), 0
    for start in range(0, num_tokens * top_k, BLOCK):
        index = start + tl.arange(0, BLOCK)
        exists = index < num_tokens * top_k
        is_own = exists & (_held(tl.load(experts_ptr + index, exists, 0), EXPERTS) == expert)
        place = count + tl.cumsum(is_own.to(tl.int32), 0) - 1
        pair = index % top_k * num_tokens + index // top_k
        tl.store(lists_ptr + expert * num_tokens + place, pair, is_own)
        count += tl.sum(is_own.to(tl.int32), 0)
    tl.store(counts_ptr + expert, count)


@triton.jit
def grouped_matmul_kernel(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor | None,
    values_ptr: tl.tensor,
    scale_ptr: tl.tensor | None,
    zero_ptr: tl.tensor | None,
    layer_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,
    addend_ptr: tl.tensor | None,
    routing_weights_ptr: tl.tensor | None,
    lists_ptr: tl.tensor,
    counts_ptr: tl.tensor | None,  # without, there is one token, and `lists` has its experts
    num_tokens: tl.tensor,
    num_x_rows: tl.tensor,
    out_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr,  # of one expert
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    PER_BYTE: tl.constexpr,
    GATE: tl.constexpr,  # empty: none
    INTERLEAVED: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    HAS_FP8: tl.constexpr,
    USE_PTX: tl.constexpr,
    FAST_ACCUMULATION: tl.constexpr,
    TOGETHER: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_O: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program gathers a tile's inputs, and multiplies them by a block of its expert's outputs.

    A pair with no expert gets zeros, except after a gate, where nothing reads it.
    """
    tile = tl.program_id(1) * TOGETHER + tl.program_id(0) % TOGETHER
    block, lane = tl.program_id(0) // TOGETHER, tl.arange(0, BLOCK_T)
    if counts_ptr is None:
        expert = _held(tl.load(lists_ptr + tile), EXPERTS)
        pair, is_pair = tile + 0 * lane, lane == 0
    else:
        expert, first, count = _find_tile(counts_ptr, tile, EXPERTS, BLOCK_E, BLOCK_T)
        is_pair = first + lane < count
        pair = tl.load(lists_ptr + expert * num_tokens + first + lane, is_pair, 0)

    WIDTH: tl.constexpr = OUTPUTS // 2 if GATE != "" else OUTPUTS
    COLUMNS: tl.constexpr = BLOCK_O // 2 if GATE != "" else BLOCK_O
    column = block * COLUMNS + tl.arange(0, COLUMNS)
    if expert < EXPERTS:
        index = tl.arange(0, BLOCK_O)
        if GATE != "":
            # Rows 8 apart end up in one thread, so those are a gate and the value that it gates.
            half, unit = index // 8 % 2, block * COLUMNS + index // 16 * 8 + index % 8
            unit = below(unit, WIDTH, WIDTH % COLUMNS != 0)
            output = unit * 2 + half if INTERLEAVED else half * WIDTH + unit
        else:
            output = below(column, WIDTH, WIDTH % COLUMNS != 0)
        matrix = expert if layer_ptr is None else tl.load(layer_ptr) * EXPERTS + expert
        row = (matrix * OUTPUTS + output)[:, None]
        x_row = (pair % num_x_rows)[None, :]
        operands = (x_ptr, x_row, is_pair[None, :]), (values_ptr, scale_ptr, zero_ptr, row)
        ROWS: tl.constexpr = EXPERTS * OUTPUTS
        if PER_BYTE == 2 and zero_ptr is None:
            y = multiply_mxfp4(*operands, ROWS, INPUTS, USE_PTX, BLOCK_K)
        else:
            y = multiply(
                *operands,
                0,
                (INPUTS + BLOCK_K - 1) // BLOCK_K,
                ROWS,
                INPUTS,
                GROUP,
                SPAN,
                PER_BYTE,
                HAS_FP8,
                USE_PTX,
                FAST_ACCUMULATION,
                BLOCK_K,
                SCALES_BLOCKS=x_scale_ptr is not None and SPAN == BLOCK_K,
            )
        if x_scale_ptr is not None:
            y *= _load_once(x_scale_ptr + pair % num_x_rows)
        if bias_ptr is not None:
            y += tl.load(bias_ptr + row).to(tl.float32)
        if addend_ptr is not None:
            addend_at = addend_ptr + pair.to(tl.int64)[None, :] * OUTPUTS + output[:, None]
            y += tl.load(addend_at, is_pair[None, :], 0.0).to(tl.float32)
        if GATE != "":
            y = _gated(y, GATE, LIMIT, ALPHA)
        if routing_weights_ptr is not None:
            at = pair % num_tokens * TOP_K + pair // num_tokens
            y *= _load_once(routing_weights_ptr + tl.where(is_pair, at, 0))
        _store(out_ptr, y, pair, is_pair, column, WIDTH, COLUMNS)
    elif GATE == "":
        _store(
            out_ptr, tl.zeros([COLUMNS, BLOCK_T], tl.float32), pair, is_pair, column, WIDTH, COLUMNS
        )


@triton.jit
def _store(
    out_ptr: tl.tensor,
    y: tl.tensor,
    pair: tl.tensor,
    is_pair: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Works out its addresses only now, so that they take no registers during the matmul."""
    is_column = (column < WIDTH) | (WIDTH % COLUMNS == 0)
    out_at = out_ptr + pair.to(tl.int64)[None, :] * WIDTH + column[:, None]
    tl.store(out_at, y, is_pair[None, :] & is_column[:, None])


@triton.jit
def _load_once(at: tl.tensor) -> tl.tensor:
    """Loads a value for each of a tile's pairs, as a row.

    Triton repeats a load with fewer elements than threads, and all that its addresses take, in
    every thread that needs a value. A large tile therefore loads four copies, and averages them.
    """
    if at.shape[0] >= 64:
        loaded = tl.sum(tl.load(at[:, None] + tl.zeros([1, 4], tl.int32)), 1) * 0.25
    else:
        loaded = tl.load(at)
    return loaded[None, :]


@triton.jit
def _held(expert: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    return tl.where((expert >= 0) & (expert < EXPERTS), expert, EXPERTS)


@triton.jit
def _find_tile(
    counts_ptr: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile's expert, its start in that expert's list, and the length of the list.

    A tile that is not in use lies past the end of the last list.
    """
    each = tl.arange(0, BLOCK_E)
    num_tiles = tl.cdiv(tl.load(counts_ptr + each, each <= EXPERTS, 0), BLOCK_T)
    is_before = (tl.cumsum(num_tiles, 0) <= tile) & (each < EXPERTS)
    expert = tl.sum(is_before.to(tl.int32), 0)
    first = (tile - tl.sum(tl.where(is_before, num_tiles, 0), 0)) * BLOCK_T
    return expert, first, tl.load(counts_ptr + expert)


@triton.jit
def _gated(y: tl.tensor, GATE: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = y.shape[0]
    PAIRS: tl.constexpr = y.shape[1]
    gate, up = tl.split(tl.permute(tl.reshape(y, ROWS // 16, 2, 8, PAIRS), 0, 2, 3, 1))
    if LIMIT > 0:  # `minimum` would turn NaN into the limit
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        result = (up + 1) * gate * tl.sigmoid(ALPHA * gate)
    else:
        result = activated(gate, GATE) * up
    return tl.reshape(result, ROWS // 2, PAIRS)
