"""XLA's options for a GPU. A CPU takes the first set, and ignores it."""

# Autotuning needs device memory that the pool has taken by then.
UNTUNED = {"xla_gpu_autotune_level": 0}
# Untuned, XLA's own products are far slower than those of cuBLAS.
WITH_CUBLAS = UNTUNED | {"xla_gpu_enable_triton_gemm": False}
# Rematerialization counts each in-place write as a new pool, warns, and then repeats work.
FOR_STEPS = WITH_CUBLAS | {"xla_disable_hlo_passes": "rematerialization"}
# The INT4 kernel computes with subnormal numbers, whatever a host program has asked for.
FOR_STEPS |= {"xla_gpu_ftz": False}
