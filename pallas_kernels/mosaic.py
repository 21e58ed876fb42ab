"""What the Pallas Mosaic GPU kernels share. They run on Hopper only."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

ROW_BYTES = 128  # the widest row of shared memory that can be swizzled
SWIZZLED = (plgpu.SwizzleTransform(ROW_BYTES),)  # type: ignore[abstract]


def tiling(dtype: DTypeLike) -> tuple[Any, ...]:
    """The layout of shared memory that tensor cores read. It is copied eight rows at a time."""
    tile = 8, ROW_BYTES // jnp.dtype(dtype).itemsize
    return plgpu.TilingTransform(tile), *SWIZZLED  # type: ignore[abstract]


class Ring(NamedTuple):
    """A ring of shared-memory buffers that one producer fills, and two consumers read."""

    buffers: Any
    is_full: Any
    is_free: Any

    @classmethod
    def of(cls, buffers: Any, num_copies: int) -> "Ring":
        barriers = partial(plgpu.Barrier, num_barriers=buffers.shape[0])
        return cls(buffers, barriers(num_arrivals=num_copies), barriers(num_arrivals=2))

    def free_all(self) -> None:
        """Each consumer starts with this."""
        for stage in range(self.buffers.shape[0]):
            plgpu.barrier_arrive(self.is_free.at[stage])

    def drain(self) -> None:
        """The producer ends with this, since every arrival at a barrier must be waited for."""
        for stage in range(self.buffers.shape[0]):
            plgpu.barrier_wait(self.is_free.at[stage])


def kernel(program: Callable[..., None], **options: Any) -> Callable[..., Any]:
    settings = plgpu.CompilerParams(
        approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
    )
    # This leaves out the wrapper for `vmap`, in which JAX 0.11.0 loses a write to a `Ref`.
    return plgpu.kernel(program, compiler_params=settings, **options).fun
