"""All that lies between two products of a layer, in one pass over the first one's sums."""

import jax

from pallas_kernels.feed import reference
from pallas_kernels.feed.steps import Norm, Rounding, Steps
from pallas_kernels.product import Rows, Sums
from pallas_kernels.target import Target

__all__ = ["Norm", "Rounding", "Steps", "feed"]


def feed(sums: Sums, steps: Steps, target: Target) -> tuple[Rows, jax.Array | None]:
    """The next product's rows, and the new residual stream if `steps` has the old one.

    No token's result depends on another's.
    """
    if not target.is_hopper or steps.are_none:
        return reference.feed(sums, steps)
    from pallas_kernels.feed import triton_kernel

    return triton_kernel.feed(sums, steps, target)
