"""Turns a router's logits into each token's experts, and their weights."""

import jax

from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.routing import reference
from pallas_kernels.routing.reference import NO_EXPERT, Choice, Router, RoutingRule
from pallas_kernels.target import Target

__all__ = ["NO_EXPERT", "Choice", "Router", "RoutingRule", "route"]


def route(
    logits: SplitKOutput,
    router: Router,
    is_real: jax.Array,
    target: Target,
    given: jax.Array | None = None,
) -> Choice:
    """Chooses among `[tokens, experts]` float32 logits. A tie goes to the lower index.

    A token's experts are distinct even if its logits are NaN; its weights then are NaN. Where the
    int32 `is_real` is 0 they are `NO_EXPERT`, so that no weight is read for padding.

    `given`, `[tokens, top_k]`, replays the experts of each token for which none is negative.
    """
    if not target.uses_triton:
        return reference.route(logits.total(), router, is_real, given)
    from pallas_kernels.routing import triton_kernel

    return triton_kernel.route(logits, router, is_real, given, target)
