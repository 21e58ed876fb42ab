"""What the Pallas Mosaic GPU kernels share. They run on Hopper only."""

from collections.abc import Callable
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

# Layouts of shared memory. Tensor cores read the second, which is copied eight rows at a time.
SWIZZLED = (plgpu.SwizzleTransform(128),)  # type: ignore[abstract]
TILED = (plgpu.TilingTransform((8, 64)), *SWIZZLED)  # type: ignore[abstract]


def kernel(program: Callable[..., None], **options: Any) -> Callable[..., Any]:
    settings = plgpu.CompilerParams(
        approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
    )
    # This leaves out the wrapper for `vmap`, in which JAX 0.11.0 loses a write to a `Ref`.
    return plgpu.kernel(program, compiler_params=settings, **options).fun
