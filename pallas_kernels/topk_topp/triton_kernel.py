"""The top-k and top-p threshold in Triton. A program takes a row, in as few passes as it can.

A pass deals the row out to lanes, and each lane keeps its four best in registers. That is nearly
always all of the best few hundred, so a small top-k or a peaked row needs no other pass. Otherwise
further passes sum the *weight* (a count for top-k, probability for top-p) above three pivots each,
until few enough candidates are left to keep in registers.

Bounds are integer keys in the order of the floats, so that every step narrows them, NaN or not.
"""

import jax
import jax.numpy as jnp
import jax_triton
import triton
import triton.language as tl

from pallas_kernels.target import Target

_LANES = 4096
_NUM_WARPS = 16
_LANES_PER_CANDIDATE = 4  # with fewer, some lane would often get more candidates than it holds


def topk_topp_threshold(
    logits: jax.Array, temperature: jax.Array, top_k: jax.Array, top_p: jax.Array, target: Target
) -> jax.Array:
    num_rows, vocab = logits.shape
    lanes = min(_LANES, max(128, triton.next_power_of_2(vocab) // 4))
    return jax_triton.triton_call(
        logits,
        temperature.astype(jnp.float32),
        top_k.astype(jnp.int32),
        top_p.astype(jnp.float32),
        kernel=threshold_kernel,
        name="topk_topp",
        out_type=jax.ShapeDtypeStruct((num_rows,), jnp.float32),
        grid=(num_rows,),
        num_warps=min(_NUM_WARPS, lanes // 128),
        num_stages=1,
        **target.triton_options,
        VOCAB=vocab,
        LANES=lanes,
        FEW=lanes // _LANES_PER_CANDIDATE,
    )


@triton.jit
def threshold_kernel(
    logits_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    top_k_ptr: tl.tensor,
    top_p_ptr: tl.tensor,
    threshold_ptr: tl.tensor,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    FEW: tl.constexpr,  # candidates that are worth trying to hold
) -> None:
    row = tl.program_id(0)
    row_ptr = logits_ptr + row.to(tl.int64) * VOCAB
    top_k, top_p = tl.load(top_k_ptr + row), tl.load(top_p_ptr + row)
    # Finite, or the best logit's weight would be NaN. Weights are in base 2.
    scale = tl.minimum(1.4426950408889634 / tl.load(temperature_ptr + row), 3e38)
    uses_top_k = (top_k > 0) & (top_k < VOCAB)
    floor = _key_of(tl.full([], float("-inf"), tl.float32))
    if uses_top_k | (top_p < 1):
        x0, x1, x2, x3 = _hold_best(row_ptr, float("inf"), VOCAB, LANES)
        best = tl.max(x0, 0)
        if uses_top_k:
            count = top_k.to(tl.float32)
            floor = _search(row_ptr, x0, x1, x2, x3, floor, count, best, None, VOCAB, LANES, FEW)
        if top_p < 1:
            least = _lowest_with(floor)
            if floor > _key_of(tl.max(x3, 0)):  # all of the top k are held
                total = _weigh_held(x0, x1, x2, x3, least, best, scale)
            else:
                total, _, _ = _weigh_row(row_ptr, least, least, least, best, scale, VOCAB, LANES)
            mass = top_p * total
            floor = _search(row_ptr, x0, x1, x2, x3, floor, mass, best, scale, VOCAB, LANES, FEW)
    tl.store(threshold_ptr + row, _lowest_with(floor))


@triton.jit
def _search(
    row_ptr: tl.tensor,
    x0: tl.tensor,
    x1: tl.tensor,
    x2: tl.tensor,
    x3: tl.tensor,
    low: tl.tensor,
    wanted: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor | None,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
    FEW: tl.constexpr,
) -> tl.tensor:
    """Finds the highest key, from `low` to the best, from which the logits up weigh `wanted`."""
    low, high = _settle(x0, x1, x2, x3, low, _key_of(best), wanted, best, scale)
    # The answer is in [low, high]. These are the weights from `low` up, and above `high`.
    from_low, above = tl.full([], float("inf"), tl.float32), tl.full([], 0.0, tl.float32)
    passes = tl.full([], 0, tl.int32)
    while low < high:
        # Logits are spread evenly over a short range of values, while most keys lie near zero.
        # Only a division of the keys is sure to end soon, so that takes over later.
        top = _lowest_with(high)
        step = tl.minimum(top - _lowest_with(low), 16.0) * 0.25
        p1, p2, p3 = _key_of(top - 3 * step), _key_of(top - 2 * step), _key_of(top - step)
        if passes >= 9:
            size = high - low + 1
            p1, p2, p3 = low + size // 4, low + size // 2, high + 1 - size // 4
        p1 = tl.minimum(tl.maximum(p1, low + 1), high)
        p2 = tl.minimum(tl.maximum(p2, p1), high)
        p3 = tl.minimum(tl.maximum(p3, p2), high)
        w1, w2, w3 = _weigh_row(
            row_ptr, _lowest_with(p1), _lowest_with(p2), _lowest_with(p3), best, scale, VOCAB, LANES
        )
        if w3 >= wanted:
            low, from_low = p3, w3
        elif w2 >= wanted:
            low, from_low, high, above = p2, w2, p3 - 1, w3
        elif w1 >= wanted:
            low, from_low, high, above = p1, w1, p2 - 1, w2
        else:
            high, above = p1 - 1, w1
        passes += 1

        # No candidate weighs less than one at `low`, which bounds their number.
        if (low < high) & (from_low - above <= FEW * _weight(_lowest_with(low), best, scale)):
            y0, y1, y2, y3 = _hold_best(row_ptr, _lowest_with(high + 1), VOCAB, LANES)
            low, high = _settle(y0, y1, y2, y3, low, high, wanted - above, best, scale)
    return low


@triton.jit
def _settle(
    x0: tl.tensor,
    x1: tl.tensor,
    x2: tl.tensor,
    x3: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    wanted: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor | None,
) -> tuple[tl.tensor, tl.tensor]:
    """Bisects to the answer if the logits in registers decide it, or else keeps the bounds."""
    dropped = _key_of(tl.max(x3, 0))  # no lane has let go of anything higher
    start = tl.minimum(tl.maximum(dropped, low), high)
    is_enough = _weigh_held(x0, x1, x2, x3, _lowest_with(start), best, scale) >= wanted
    if is_enough | (dropped <= low):
        low = start
        while low < high:
            middle = (low + high + 1) >> 1
            is_reached = _weigh_held(x0, x1, x2, x3, _lowest_with(middle), best, scale) >= wanted
            low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle - 1)
    return low, high


@triton.jit
def _hold_best(
    row_ptr: tl.tensor, limit: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Finds in one pass each lane's four best logits below `limit`, in falling order."""
    x0 = tl.full([LANES], float("-inf"), tl.float32)
    x1, x2, x3 = x0, x0, x0
    for start in range(0, VOCAB, 4 * LANES):
        a, b, c, d = _load_four(row_ptr, start, VOCAB, LANES)
        x0, x1, x2, x3 = _insert(x0, x1, x2, x3, a, limit)
        x0, x1, x2, x3 = _insert(x0, x1, x2, x3, b, limit)
        x0, x1, x2, x3 = _insert(x0, x1, x2, x3, c, limit)
        x0, x1, x2, x3 = _insert(x0, x1, x2, x3, d, limit)
    return x0, x1, x2, x3


@triton.jit
def _insert(
    x0: tl.tensor, x1: tl.tensor, x2: tl.tensor, x3: tl.tensor, new: tl.tensor, limit: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    new = tl.where(new < limit, new, float("-inf"))
    x0, new = tl.maximum(x0, new), tl.minimum(x0, new)
    x1, new = tl.maximum(x1, new), tl.minimum(x1, new)
    x2, new = tl.maximum(x2, new), tl.minimum(x2, new)
    return x0, x1, x2, tl.maximum(x3, new)


@triton.jit
def _weigh_row(
    row_ptr: tl.tensor,
    least1: tl.tensor,
    least2: tl.tensor,
    least3: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor | None,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Sums in one pass the weight of the logits at or above each of three pivots."""
    w1 = tl.zeros([LANES], tl.float32)
    w2, w3 = w1, w1
    for start in range(0, VOCAB, 4 * LANES):
        a, b, c, d = _load_four(row_ptr, start, VOCAB, LANES)
        w1 = _add_weights(w1, a, b, c, d, least1, best, scale)
        w2 = _add_weights(w2, a, b, c, d, least2, best, scale)
        w3 = _add_weights(w3, a, b, c, d, least3, best, scale)
    return tl.sum(w1, 0), tl.sum(w2, 0), tl.sum(w3, 0)


@triton.jit
def _weigh_held(
    x0: tl.tensor,
    x1: tl.tensor,
    x2: tl.tensor,
    x3: tl.tensor,
    least: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor | None,
) -> tl.tensor:
    return tl.sum(_add_weights(tl.zeros_like(x0), x0, x1, x2, x3, least, best, scale), 0)


@triton.jit
def _add_weights(
    total: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    d: tl.tensor,
    least: tl.tensor,
    best: tl.tensor,
    scale: tl.tensor | None,
) -> tl.tensor:
    total = tl.where(a >= least, total + _weight(a, best, scale), total)
    total = tl.where(b >= least, total + _weight(b, best, scale), total)
    total = tl.where(c >= least, total + _weight(c, best, scale), total)
    return tl.where(d >= least, total + _weight(d, best, scale), total)


@triton.jit
def _weight(logit: tl.tensor, best: tl.tensor, scale: tl.tensor | None) -> tl.tensor:
    """Returns a logit's probability over the best one's. With no `scale` it is 1, for counting."""
    return 1.0 if scale is None else tl.exp2((logit - best) * scale)


@triton.jit
def _load_four(
    row_ptr: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Loads four blocks at once: a lone program needs many loads in flight to hide latency."""
    at = start + tl.arange(0, LANES)
    a = tl.load(row_ptr + at, at < VOCAB, float("-inf"))
    b = tl.load(row_ptr + at + LANES, at < VOCAB - LANES, float("-inf"))
    c = tl.load(row_ptr + at + 2 * LANES, at < VOCAB - 2 * LANES, float("-inf"))
    d = tl.load(row_ptr + at + 3 * LANES, at < VOCAB - 3 * LANES, float("-inf"))
    return a, b, c, d


@triton.jit
def _key_of(x: tl.tensor) -> tl.tensor:
    """Maps float32 to int64, keeping the order. The zeros and the subnormals share the key 0."""
    bits = x.to(tl.int32, bitcast=True)
    size = tl.maximum((bits & 0x7FFFFFFF) - 0x007FFFFF, 0)
    return tl.where(bits < 0, -size, size).to(tl.int64)


@triton.jit
def _lowest_with(key: tl.tensor) -> tl.tensor:
    """Returns the lowest float32 that has this key."""
    bits = tl.where(key > 0, key, (1 << 31) - key) + 0x007FFFFF
    return bits.to(tl.int32).to(tl.float32, bitcast=True)
