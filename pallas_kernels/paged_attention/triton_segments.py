"""Cuts a sequence's keys into *segments*, which are attention's splits under batch invariance.

Their edges lie at fixed positions. The first eight have 256 keys, and from there their size doubles
after every four. So a short context has some to fill the GPU with, and a long one not too many.
"""

import triton
import triton.language as tl

from pallas_kernels.paged_attention.triton_softmax import LOWEST, empty_softmax, joined

SEGMENTS = tl.constexpr(32)
_SMALLEST = tl.constexpr(256)
_LAST_START = tl.constexpr(448)  # in units of the smallest. That segment has no end


@triton.jit
def segment_of(position: tl.tensor) -> tl.tuple:
    """Returns the number of the segment that holds a position, and where it starts."""
    unit = tl.minimum(position // _SMALLEST, _LAST_START)
    log2 = (unit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    doublings = tl.maximum(log2 - 2, 0)
    return (unit >> doublings) + 4 * doublings, (unit >> doublings << doublings) * _SMALLEST


@triton.jit
def whole_segments(
    block: tl.tensor, first_block: tl.tensor, last_block: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Moves the edge between two splits back to the start of its segment."""
    start = tl.maximum(segment_of(block * BLOCK_K)[1] // BLOCK_K, first_block)
    return tl.where(block < last_block, start, last_block)


@triton.jit
def store_segment(
    parts: tl.tuple,  # the first two arguments of `merge_segments_kernel`, rows, and which exist
    segment: tl.tensor,
    softmax: tl.tuple,
    HEAD_DIM: tl.constexpr,
) -> None:
    at, live, dim = parts[2] * SEGMENTS + segment, parts[3], tl.arange(0, softmax[2].shape[1])
    tl.store(parts[1] + 2 * at, softmax[0], live)
    tl.store(parts[1] + 2 * at + 1, softmax[1], live)
    exists = live[:, None] & (dim < HEAD_DIM)[None, :]
    tl.store(parts[0] + at[:, None] * HEAD_DIM + dim[None, :], softmax[2], exists)


@triton.jit
def mark_lacking(
    softmaxes_ptr: tl.tensor, row: tl.tensor, live: tl.tensor, start: tl.tensor, end: tl.tensor
) -> None:
    """Gives a total of zero to the segments that hold no key from `start` to `end`."""
    each = tl.arange(0, SEGMENTS)[None, :]
    last = tl.where(end > start, segment_of(tl.maximum(end - 1, 0))[0], -1)
    is_lacking = (each < segment_of(start)[0]) | (each > last)
    totals_at = softmaxes_ptr + 2 * (row[:, None] * SEGMENTS + each) + 1
    tl.store(totals_at, 0.0, live[:, None] & is_lacking)


@triton.jit
def merge_segments_kernel(
    parts_ptr: tl.tensor,
    softmaxes_ptr: tl.tensor,  # [rows, segments, 2] maxima and totals
    sinks_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    USE_PTX: tl.constexpr,
) -> None:
    """Merges the segments of one (token, query head), as `attention_kernel` does without splits."""
    row, dim = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.arange(0, BLOCK_D)[None, :]
    segments: tl.tuple = ()
    for segment in tl.static_range(SEGMENTS):
        at = row * SEGMENTS + segment
        total = tl.load(softmaxes_ptr + 2 * at + 1)
        best = tl.load(softmaxes_ptr + 2 * at, total != 0, LOWEST)
        exists = (total != 0)[:, None] & (dim < HEAD_DIM)
        segments += ((best, total, tl.load(parts_ptr + at[:, None] * HEAD_DIM + dim, exists, 0.0)),)
    merged = empty_softmax((sinks_ptr, row % HEADS), True, BLOCK_D)
    for segment in tl.static_range(SEGMENTS):
        merged = joined(merged, segments[segment], USE_PTX)
    result = merged[2] / tl.maximum(merged[1], 1e-30)[:, None]
    tl.store(out_ptr + row[:, None] * HEAD_DIM + dim, result, dim < HEAD_DIM)
