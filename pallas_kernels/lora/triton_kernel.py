"""The Triton kernels of LoRA. `triton_launch` chooses their shapes.

In decoding they are bound by latency, so a program waits for memory twice: for its tokens' slots,
and then for everything else.
"""

import triton
import triton.language as tl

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
    """One program: a block of tokens and columns, a share of the inputs, and a team of slots.

    It takes in turn those of its team's slots that the tokens use, and writes only their rows.
    """
    num_inputs, num_columns = _multiple(num_inputs, ALIGNMENT), _multiple(num_columns, 16)
    split, team = tl.program_id(1), tl.program_id(2)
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

    own = tl.where((slot >= 0) & (slot % tl.num_programs(2) == team), slot, _NO_SLOT)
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
    if team == 0:
        tl.store(low_at, 0.0, (slot < 0)[:, None] & is_column[None, :])


@triton.jit
def expand_kernel(
    y_ptr: tl.tensor,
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
    ALIGNMENT: tl.constexpr,  # divides `width`
    RANK: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_S: tl.constexpr,  # 1 unless `BLOCK_R` is the whole rank
) -> None:
    """One program: a block of tokens, and some columns of one piece.

    One product serves `BLOCK_S` neighbouring slots: their Bs are stacked, and a token's `low` is
    placed opposite its own, among zeros.
    """
    token = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)
    slot = tl.load(slot_ptr + token, token < num_tokens, -1)
    layer = tl.load(layer_ptr).to(tl.int64)

    width, outer_stride = _multiple(width, ALIGNMENT), _multiple(outer_stride, ALIGNMENT)
    low_columns = _multiple(low_columns, RANK)
    num_outputs, width_blocks = tl.num_programs(2) * outer_stride, tl.cdiv(width, BLOCK_W)
    piece = tl.program_id(0) // width_blocks
    part = tl.maximum(piece - outer_stride // width + low_columns // RANK, 0)
    in_piece = tl.program_id(0) % width_blocks * BLOCK_W + tl.arange(0, BLOCK_W)
    output = (tl.program_id(2) * outer_stride + piece * width + in_piece)[None, :]
    is_output = (in_piece < width)[None, :]
    y_at = y_ptr + token.to(tl.int64)[:, None] * num_outputs + output

    # Tokens and ranks share an axis here, so that one thread gets all the splits of a sum.
    flat = tl.arange(0, BLOCK_T * BLOCK_R)[None, :]
    low_token = tl.program_id(1) * BLOCK_T + flat // BLOCK_R
    low_row = tl.arange(0, MAX_SPLITS)[:, None] * num_tokens + low_token
    low_at = low_ptr + low_row * low_columns + part * RANK + flat % BLOCK_R
    is_low = (low_token < num_tokens) & (low_row < low_rows)

    stacked = tl.arange(0, BLOCK_S * BLOCK_R)
    own = tl.where(slot >= 0, slot, _NO_SLOT)
    first, last = tl.min(own, 0), tl.max(slot, 0)
    while first < num_slots:
        is_changed = ((slot >= first) & (slot < first + BLOCK_S))[:, None] & is_output
        y = tl.load(y_at, is_changed, 0.0)
        b_slot = first + stacked // BLOCK_R
        is_b = (b_slot <= last)[:, None] & is_output
        update = tl.zeros([BLOCK_T, BLOCK_W], tl.float32)
        for start in range(0, RANK, BLOCK_R):
            splits = tl.load(low_at + start, is_low, 0.0)
            rows_ptr = b_ptr + ((layer * num_slots + first) * RANK + start) * num_outputs
            b = tl.load(rows_ptr + (stacked[:, None] * num_outputs + output), is_b, 0.0)
            low = tl.reshape(tl.sum(splits, 0).to(b.dtype), [BLOCK_T, 1, BLOCK_R])
            low = tl.broadcast_to(low, [BLOCK_T, BLOCK_S, BLOCK_R])
            low = tl.reshape(low, [BLOCK_T, BLOCK_S * BLOCK_R])
            low = tl.where(slot[:, None] == b_slot[None, :], low, 0)
            update = tl.dot(low, b, update, input_precision="ieee")
        tl.store(y_at, y + update, is_changed)
        first = tl.min(tl.where(own >= first + BLOCK_S, own, _NO_SLOT), 0)


@triton.jit
def _multiple(size: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """`size`, in a form that shows the compiler its factor, and so allows wide loads."""
    return size // FACTOR * FACTOR
