"""Asks NVIDIA's driver what JAX does not tell."""

import ctypes

import jax

from jaxllm.errors import ConfigError
from pallas_kernels.target import is_nvidia

_LIBRARY = "libcuda.so.1"
_MEMORY_POOLS_SUPPORTED = 115  # an attribute of a device
_RESERVED_MEM_CURRENT = 5  # an attribute of a memory pool


def card_memory(device: jax.Device) -> tuple[int, int]:
    """Free and total bytes of a GPU. JAX knows only of its own share."""
    if not is_nvidia(device):
        raise ConfigError(
            f"{device.device_kind} is not an NVIDIA GPU, and jaxllm runs on no other; "
            "JAX_PLATFORMS=cpu runs it on the CPU"
        )
    cuda = ctypes.CDLL(_LIBRARY)
    card, context = ctypes.c_int(), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    status = (
        cuda.cuDeviceGet(ctypes.byref(card), device.local_hardware_id)
        or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), card)
        or cuda.cuCtxPushCurrent_v2(context)
        or cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
        or cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
        or cuda.cuDevicePrimaryCtxRelease_v2(card)
    )
    if status:
        raise ConfigError(f"cannot read the memory size of {device}: CUDA error {status}")
    return free.value, total.value


def memory_pool_bytes(device: jax.Device) -> int:
    """What JAX's `cuda_async` allocator has claimed of a GPU. With any other allocator it is 0."""
    cuda = ctypes.CDLL(_LIBRARY)
    card, pool, size = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint64()
    status = (
        cuda.cuDeviceGet(ctypes.byref(card), device.local_hardware_id)
        or cuda.cuDeviceGetDefaultMemPool(ctypes.byref(pool), card)
        or cuda.cuMemPoolGetAttribute(pool, _RESERVED_MEM_CURRENT, ctypes.byref(size))
    )
    return 0 if status else size.value


def has_memory_pools() -> bool:
    """Whether the `cuda_async` allocator can work here. On some virtual GPUs it cannot."""
    try:
        cuda = ctypes.CDLL(_LIBRARY)
    except OSError:
        return False
    card, answer = ctypes.c_int(), ctypes.c_int()
    status = (
        cuda.cuInit(0)
        or cuda.cuDeviceGet(ctypes.byref(card), 0)
        or cuda.cuDeviceGetAttribute(ctypes.byref(answer), _MEMORY_POOLS_SUPPORTED, card)
    )
    return not status and bool(answer.value)
