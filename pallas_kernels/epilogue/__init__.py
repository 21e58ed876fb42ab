"""The fused epilogue: all that lies between two matmuls of a layer, in one kernel."""

import jax

from pallas_kernels.epilogue import reference
from pallas_kernels.epilogue.operands import Epilogue, Fp8Quant, Gate, Norm
from pallas_kernels.matmul import MatmulInput, SplitKOutput
from pallas_kernels.target import Target

__all__ = ["Epilogue", "Fp8Quant", "Gate", "Norm", "fused_epilogue"]


def fused_epilogue(
    sums: SplitKOutput, epilogue: Epilogue, target: Target
) -> tuple[MatmulInput, jax.Array | None]:
    """Returns the next matmul's input, and the new residual stream if `epilogue` has the old one.

    No token's result depends on another's.
    """
    if not target.is_hopper or (epilogue.is_empty and sums.is_finished):
        return reference.fused_epilogue(sums, epilogue)
    from pallas_kernels.epilogue import triton_kernel

    return triton_kernel.fused_epilogue(sums, epilogue, target)
