"""Routing in Triton. One warp finishes a token's logits, chooses and weighs."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from pallas_kernels.launch import launch
from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.matmul.triton_split_k import load_total
from pallas_kernels.routing.reference import LOWEST, NO_EXPERT, TINY, Choice, Router
from pallas_kernels.target import Target
from pallas_kernels.triton_sums import whole_sum

_LOWEST, _NO_EXPERT, _TINY = map(tl.constexpr, (LOWEST, NO_EXPERT, TINY))


def route(
    logits: SplitKOutput,
    router: Router,
    is_real: jax.Array,
    given: jax.Array | None,
    target: Target,
) -> Choice:
    (num_splits, num_tokens, num_experts), rule = logits.parts.shape, router.rule
    num_groups = rule.num_groups if rule.top_groups < rule.num_groups else 1
    choice = launch(
        route_kernel,
        *(*logits.arrays, num_tokens, router.choice_bias, router.expert_scale, is_real, given),
        target=target,
        name="route",
        out_type=tuple(
            jax.ShapeDtypeStruct((num_tokens, rule.top_k), dtype)
            for dtype in (jnp.int32, jnp.float32)
        ),
        grid=(num_tokens,),
        num_warps=1,
        SPLITS=num_splits,
        EXPERTS=num_experts,
        TOP_K=rule.top_k,
        IS_SIGMOID=rule.is_sigmoid,
        RENORMALIZES=rule.renormalizes,
        SCALE=rule.scale,
        GROUPS=num_groups,
        TOP_GROUPS=rule.top_groups,
        IS_INVARIANT=target.is_batch_invariant,
        BLOCK_G=triton.next_power_of_2(num_groups),
        BLOCK_E=triton.next_power_of_2(num_experts // num_groups),
        BLOCK_K=triton.next_power_of_2(rule.top_k),
    )
    return Choice(*choice)


@triton.jit
def route_kernel(
    parts_ptr: tl.tensor,
    token_scale_ptr: tl.tensor | None,
    output_scale_ptr: tl.tensor | None,
    lora_ptr: tl.tensor | None,
    bias_ptr: tl.tensor | None,
    num_tokens: tl.tensor,
    choice_bias_ptr: tl.tensor | None,
    expert_scale_ptr: tl.tensor | None,
    is_real_ptr: tl.tensor,
    given_ptr: tl.tensor | None,
    experts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    SPLITS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    IS_INVARIANT: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_E: tl.constexpr,  # of one group
    BLOCK_K: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    sums = parts_ptr, token_scale_ptr, output_scale_ptr, lora_ptr, bias_ptr, num_tokens
    group, member = tl.arange(0, BLOCK_G)[:, None], tl.arange(0, BLOCK_E)[None, :]
    exists = (group < GROUPS) & (member < EXPERTS // GROUPS)
    expert = tl.where(exists, group * (EXPERTS // GROUPS) + member, EXPERTS)
    logits = load_total(sums, token, expert, exists, SPLITS, EXPERTS)
    is_real = tl.load(is_real_ptr + token) != 0

    if IS_SIGMOID:
        scores = tl.sigmoid(logits)
        ranking = scores
    else:
        ranking = logits
        logits = tl.where(exists, logits, float("-inf"))
        scores = tl.exp(logits - tl.max(logits))
        if not RENORMALIZES:
            scores /= whole_sum(scores, IS_INVARIANT)
    if choice_bias_ptr is not None:
        ranking += tl.load(choice_bias_ptr + expert, exists, 0.0)
    ranking = tl.where(exists, tl.where(ranking > _LOWEST, ranking, _LOWEST), float("-inf"))
    if GROUPS > 1:
        is_allowed = _best_groups(ranking, group, member, TOP_GROUPS, IS_SIGMOID)
        ranking = tl.where(is_allowed, ranking, float("-inf"))

    place = tl.arange(0, BLOCK_K)
    chosen, weights = tl.zeros([BLOCK_K], tl.int32), tl.zeros([BLOCK_K], tl.float32)
    # A warp finds the largest of its integers in one instruction, but of its floats in ten.
    order = _ordered(tl.ravel(ranking))
    expert, score_bits = tl.ravel(expert), tl.ravel(scores).to(tl.int32, bitcast=True)
    if given_ptr is not None:
        is_given = tl.min(tl.load(given_ptr + token * TOP_K + place, place < TOP_K, 0)) >= 0
    for k in tl.static_range(TOP_K):
        best = tl.min(tl.where(order == tl.max(order), expert, EXPERTS))
        if given_ptr is not None:
            best = tl.where(is_given, tl.load(given_ptr + token * TOP_K + k), best)
        order = tl.where(expert == best, -(2**31), order)
        chosen = tl.where(place == k, best, chosen)
        score = tl.sum(tl.where(expert == best, score_bits, 0)).to(tl.float32, bitcast=True)
        weights = tl.where(place == k, score, weights)
    if RENORMALIZES:
        weights /= whole_sum(weights, IS_INVARIANT) + _TINY
    if expert_scale_ptr is not None:
        weights *= tl.load(expert_scale_ptr + chosen).to(tl.float32)
    at = token * TOP_K + place
    tl.store(experts_ptr + at, tl.where(is_real, chosen, _NO_EXPERT), place < TOP_K)
    tl.store(weights_ptr + at, weights * SCALE, place < TOP_K)


@triton.jit
def _best_groups(
    ranking: tl.tensor,
    group: tl.tensor,
    member: tl.tensor,
    COUNT: tl.constexpr,
    BY_BEST_TWO: tl.constexpr,
) -> tl.tensor:
    """Says for each row of `ranking` whether it is among the best."""
    merit = tl.max(ranking, 1, keep_dims=True)
    if BY_BEST_TWO:
        first = tl.min(tl.where(ranking == merit, member, ranking.shape[1]), 1, keep_dims=True)
        merit += tl.max(tl.where(member == first, float("-inf"), ranking), 1, keep_dims=True)
    is_allowed = group < 0
    for _ in tl.static_range(COUNT):
        best = tl.min(tl.where(merit == tl.max(merit), group, ranking.shape[0]))
        is_allowed |= group == best
        merit = tl.where(group == best, float("-inf"), merit)
    return is_allowed


@triton.jit
def _ordered(x: tl.tensor) -> tl.tensor:
    """Maps floats to integers in the same order."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
