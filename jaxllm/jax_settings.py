"""The settings of JAX and XLA under which the engine traces and compiles."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

# These options apply to GPUs. A CPU accepts the first set, and ignores it.
# Autotuning needs device memory that the pool has taken by then.
UNTUNED = {"xla_gpu_autotune_level": 0}
# Untuned, XLA's own matmuls are far slower than those of cuBLAS.
WITH_CUBLAS = UNTUNED | {"xla_gpu_enable_triton_gemm": False}
# Rematerialization counts each in-place write as a new pool, warns, and then repeats work.
FOR_STEPS = WITH_CUBLAS | {"xla_disable_hlo_passes": "rematerialization"}
# The INT4 kernel computes with subnormal numbers, whatever a host program has asked for.
FOR_STEPS |= {"xla_gpu_ftz": False}


@contextmanager
def own_settings() -> Iterator[None]:
    """Shields this thread from JAX settings that a host program made for its own code."""
    with (
        jax.set_mesh(None),
        jax.enable_x64(False),
        jax.disable_jit(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
        jax.threefry_partitionable(True),
    ):
        yield
