"""The Triton kernels of LoRA. `triton_launch` chooses their shapes.

In decoding they are bound by latency, so a program waits for memory twice: for its tokens' slots,
and then for everything else.
"""

import triton
import triton.language as tl

from pallas_kernels.triton_sums import row_sums

_NO_SLOT = tl.constexpr(1 << 20)  # sorts after every slot


@triton.jit
def shrink_kernel(
    x_ptr: tl.tensor,
    a_ptr: tl.tensor,
    layer_ptr: tl.tensor,
    slot_ptr: tl.tensor,
    num_tokens: tl.tensor,
    num_slots: tl.tensor,
    num_columns: tl.tensor,
    num_inputs: tl.tensor,
    low_ptr: tl.tensor,
    ALIGNMENT: tl.constexpr,  # divides `num_inputs`
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Computes x·A for a block of tokens and columns, a split-K share, and a group of slots.

    It takes in turn those of its group's slots that the tokens use, and writes only their rows.
    """
    num_inputs, num_columns = _multiple(num_inputs, ALIGNMENT), _multiple(num_columns, 16)
    split, group = tl.program_id(1), tl.program_id(2)
    column_blocks = tl.cdiv(num_columns, BLOCK_C)
    token = tl.program_id(0) // column_blocks * BLOCK_T + tl.arange(0, BLOCK_T)
    column = tl.program_id(0) % column_blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    slot = tl.load(slot_ptr + token, token < num_tokens, _NO_SLOT)
    layer = tl.load(layer_ptr).to(tl.int64)

    share = tl.cdiv(tl.cdiv(num_inputs, BLOCK_K), tl.num_programs(1)) * BLOCK_K
    begin, end = split * share, tl.minimum(split * share + share, num_inputs)
    step, is_column = tl.arange(0, BLOCK_K), column < num_columns
    x_at = x_ptr + token.to(tl.int64)[:, None] * num_inputs + step[None, :]
    low_at = low_ptr + (split * num_tokens + token)[:, None] * num_columns + column[None, :]

    own = tl.where((slot >= 0) & (slot % tl.num_programs(2) == group), slot, _NO_SLOT)
    current = tl.min(own, 0)
    while current < num_slots:
        uses_it = (slot == current)[:, None]
        adapter_ptr = a_ptr + (layer * num_slots + current) * num_columns * num_inputs
        a_at = adapter_ptr + column[:, None] * num_inputs + step[None, :]
        low = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
        for start in range(begin, end, BLOCK_K):
            is_input = (start + step < num_inputs)[None, :]
            a = tl.load(a_at + start, is_column[:, None] & is_input, 0.0)
            x = tl.load(x_at + start, uses_it & is_input, 0.0)
            low = tl.dot(x, tl.trans(a), low, input_precision="ieee")
        tl.store(low_at, low, uses_it & is_column[None, :])
        current = tl.min(tl.where(own > current, own, _NO_SLOT), 0)
    if group == 0:
        tl.store(low_at, 0.0, (slot < 0)[:, None] & is_column[None, :])


@triton.jit
def expand_kernel(
    low_ptr: tl.tensor,
    b_ptr: tl.tensor,
    layer_ptr: tl.tensor,
    slot_ptr: tl.tensor,
    num_tokens: tl.tensor,
    num_slots: tl.tensor,
    low_rows: tl.tensor,  # splits * tokens
    low_columns: tl.tensor,  # parts * rank
    outer_stride: tl.tensor,  # pieces * width
    width: tl.tensor,
    out_ptr: tl.tensor,
    ALIGNMENT: tl.constexpr,  # divides `width`
    RANK: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    IS_INVARIANT: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_S: tl.constexpr,  # 1 unless `BLOCK_R` is the whole rank
) -> None:
    """Computes low·B. A program takes a block of tokens, and some columns of one piece.

    One matmul serves `BLOCK_S` neighbouring slots: their Bs are stacked, and a token's `low` is
    placed opposite its own, among zeros.
    """
    token = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)
    slot = tl.load(slot_ptr + token, token < num_tokens, -1)
    layer = tl.load(layer_ptr).to(tl.int64)

    low_columns = _multiple(low_columns, RANK)
    output, is_output, num_outputs, part = _outputs(
        outer_stride, width, low_columns // RANK, ALIGNMENT, BLOCK_W
    )

    # Tokens and ranks share an axis here, so that one thread gets all the splits of a sum.
    flat = tl.arange(0, BLOCK_T * BLOCK_R)[None, :]
    low_token = tl.program_id(1) * BLOCK_T + flat // BLOCK_R
    low_row = tl.arange(0, MAX_SPLITS)[:, None] * num_tokens + low_token
    low_at = low_ptr + low_row * low_columns + part * RANK + flat % BLOCK_R
    is_low = (low_token < num_tokens) & (low_row < low_rows)

    stacked = tl.arange(0, BLOCK_S * BLOCK_R)
    own = tl.where(slot >= 0, slot, _NO_SLOT)
    first, last = tl.min(own, 0), tl.max(slot, 0)
    update = tl.zeros([BLOCK_T, BLOCK_W], tl.float32)
    while first < num_slots:
        b_slot = first + stacked // BLOCK_R
        is_b = (b_slot <= last)[:, None] & is_output
        for start in range(0, RANK, BLOCK_R):
            splits = tl.load(low_at + start, is_low, 0.0)
            rows_ptr = b_ptr + ((layer * num_slots + first) * RANK + start) * num_outputs
            b = tl.load(rows_ptr + (stacked[:, None] * num_outputs + output), is_b, 0.0)
            low = row_sums(tl.trans(splits), True) if IS_INVARIANT else tl.sum(splits, 0)
            low = tl.reshape(low.to(b.dtype), [BLOCK_T, 1, BLOCK_R])
            low = tl.broadcast_to(low, [BLOCK_T, BLOCK_S, BLOCK_R])
            low = tl.reshape(low, [BLOCK_T, BLOCK_S * BLOCK_R])
            low = tl.where(slot[:, None] == b_slot[None, :], low, 0)
            update = tl.dot(low, b, update, input_precision="ieee")
        first = tl.min(tl.where(own >= first + BLOCK_S, own, _NO_SLOT), 0)
    out_at = out_ptr + token.to(tl.int64)[:, None] * num_outputs + output
    tl.store(out_at, update, (token < num_tokens)[:, None] & is_output)


@triton.jit
def expand_gemv_kernel(
    low_ptr: tl.tensor,
    b_ptr: tl.tensor,
    layer_ptr: tl.tensor,
    slot_ptr: tl.tensor,
    num_tokens: tl.tensor,  # 1
    num_slots: tl.tensor,
    num_splits: tl.tensor,
    low_columns: tl.tensor,
    outer_stride: tl.tensor,
    width: tl.tensor,
    out_ptr: tl.tensor,
    ALIGNMENT: tl.constexpr,
    RANK: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """`expand_kernel` for one token, with no tensor cores and no search for slots."""
    slot = tl.maximum(tl.load(slot_ptr), 0)  # with no adapter, `low` is zero
    layer = tl.load(layer_ptr).to(tl.int64)
    output, is_output, num_outputs, part = _outputs(
        outer_stride, width, low_columns // RANK, ALIGNMENT, BLOCK_W
    )
    rank, split = tl.arange(0, 16)[:, None], tl.arange(0, MAX_SPLITS)[None, :]
    low_at = low_ptr + split * low_columns + part * RANK + rank
    b_at = b_ptr + ((layer * num_slots + slot) * RANK + rank) * num_outputs + output
    update = tl.zeros([16, BLOCK_W], tl.float32)
    for start in range(0, RANK, 16):
        splits = tl.load(low_at + start, split < num_splits, 0.0)
        b = tl.load(b_at + start * num_outputs, is_output, 0.0)
        low = tl.sum(splits, 1, keep_dims=True).to(b.dtype)
        update += low.to(tl.float32) * b.to(tl.float32)
    tl.store(out_ptr + output, tl.sum(update, 0, keep_dims=True), is_output)


@triton.jit
def shrink_one_token(
    x_ptr: tl.tensor,
    a_ptr: tl.tensor,
    layer_ptr: tl.tensor,
    slot_ptr: tl.tensor,
    low_ptr: tl.tensor,
    INPUTS: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    """One program of the GEMV kernel: a share of the inputs, times one row of the token's A."""
    slot, layer = tl.load(slot_ptr), tl.load(layer_ptr).to(tl.int64)
    row, at = tl.program_id(0) % ROWS, tl.program_id(0) // ROWS * SHARE + tl.arange(0, SHARE)
    row_ptr = a_ptr + ((layer * SLOTS + tl.maximum(slot, 0)) * ROWS + row) * INPUTS
    a, x = tl.load(row_ptr + at, at < INPUTS, 0.0), tl.load(x_ptr + at, at < INPUTS, 0.0)
    low = tl.sum(a.to(tl.float32) * x.to(tl.float32), 0)
    tl.store(low_ptr + tl.program_id(0), tl.where(slot >= 0, low, 0.0))


@triton.jit
def _outputs(
    outer_stride: tl.tensor,
    width: tl.tensor,
    num_parts: tl.tensor,
    ALIGNMENT: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> tl.tuple:
    """Returns a program's outputs `[1, BLOCK_W]`, their mask, the layer's count, and their part."""
    width, outer_stride = _multiple(width, ALIGNMENT), _multiple(outer_stride, ALIGNMENT)
    width_blocks = tl.cdiv(width, BLOCK_W)
    piece = tl.program_id(0) // width_blocks
    part = tl.maximum(piece - outer_stride // width + num_parts, 0)
    in_piece = (tl.program_id(0) % width_blocks * BLOCK_W + tl.arange(0, BLOCK_W))[None, :]
    output = tl.program_id(2) * outer_stride + piece * width + in_piece
    return output, in_piece < width, tl.num_programs(2) * outer_stride, part


@triton.jit
def _multiple(size: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """Returns `size` in a form that shows the compiler its factor, and so allows wide loads."""
    return size // FACTOR * FACTOR
