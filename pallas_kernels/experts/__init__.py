"""A mixture of experts' MLPs, as two grouped matmuls that read only the experts that were chosen.

*Pair* `k * tokens + t` is token `t` with its `k`-th expert. `sort` cuts each expert's pairs into
*tiles*, and a tile is one small matmul. There is room for the most tiles that any routing can need,
so no token is dropped and no shape depends on the routing. `grouped_matmul` takes a row for each
token or each pair, and gives one for each pair.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.experts import reference
from pallas_kernels.experts.operands import ExpertMatmul, Finish, Glu
from pallas_kernels.lora import Lora
from pallas_kernels.matmul import MatmulWeight, SplitKOutput
from pallas_kernels.routing import NO_EXPERT, Choice
from pallas_kernels.target import Target

__all__ = ["ExpertMatmul", "Glu", "run_experts"]


def run_experts(
    x: jax.Array,
    choice: Choice,
    gate_up: ExpertMatmul,
    glu: Glu,
    down: ExpertMatmul,
    target: Target,
    has_all_experts: bool = True,
) -> SplitKOutput:
    """Maps `[tokens, hidden]` to the weighted sum of each token's experts, which are distinct.

    An expert that the weights do not have adds nothing: padding has those, and so does a device
    that holds only some experts. The result has a part for each of a token's experts, which the
    next kernel adds up. Only a device with all experts takes `wide.py`, which copies every pair.
    """
    if target.is_hopper and has_all_experts and not target.is_batch_invariant:
        from pallas_kernels.experts import wide

        if wide.suits(x, choice, gate_up, glu, down):
            return wide.run_experts(x, choice, gate_up, glu, down, target)
    backend: Any = reference
    if target.uses_triton:
        from pallas_kernels.experts import triton_launch as backend
    num_experts, adapted = down.shape[0], None
    pairs = backend.sort(choice.experts, num_experts, target)
    if lora := gate_up.lora or down.lora:  # each slot's copy of an expert is a group of its own
        slot = lora.slot[:, None]
        is_adapted = (slot >= 0) & (choice.experts >= 0) & (choice.experts < num_experts)
        groups = jnp.where(is_adapted, slot * num_experts + choice.experts, NO_EXPERT)
        adapted = backend.sort(groups, lora.a.shape[1] * num_experts, target)

    def lora_term(x: jax.Array, lora: Lora | None) -> jax.Array | None:
        if lora is None:
            return None
        for factor in lora.a, lora.b:
            weight = MatmulWeight(lax.collapse(factor, 1, 3))
            x = backend.grouped_matmul(
                x, ExpertMatmul(weight, layer=lora.layer), adapted, Finish(), target
            )
        return x

    finish = Finish(lora_term(x, gate_up.lora), glu)
    hidden = backend.grouped_matmul(x, gate_up, pairs, finish, target)
    finish = Finish(lora_term(hidden, down.lora), weights=choice.weights)
    parts = backend.grouped_matmul(hidden, down, pairs, finish, target)
    return SplitKOutput(x.dtype, parts.reshape(-1, *x.shape))
