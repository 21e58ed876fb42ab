"""All that lies between two products of a layer, in one pass over the first one's sums."""

import jax

from pallas_kernels.epilogue import reference
from pallas_kernels.epilogue.operands import Epilogue, Fp8Quant, Norm
from pallas_kernels.matmul import MatmulInput, SplitKOutput
from pallas_kernels.target import Target

__all__ = ["Epilogue", "Fp8Quant", "Norm", "fused_epilogue"]


def fused_epilogue(
    sums: SplitKOutput, epilogue: Epilogue, target: Target
) -> tuple[MatmulInput, jax.Array | None]:
    """The next product's rows, and the new residual stream if `epilogue` has the old one.

    No token's result depends on another's.
    """
    if not target.is_hopper or epilogue.are_none:
        return reference.fused_epilogue(sums, epilogue)
    from pallas_kernels.epilogue import triton_kernel

    return triton_kernel.fused_epilogue(sums, epilogue, target)
