"""Asks the CUDA driver what JAX does not tell.

The driver numbers devices as JAX does, whatever `CUDA_VISIBLE_DEVICES`, MIG or a container make
visible. NVML does not, and knows nothing of memory pools.
"""

from typing import Any

import jax

from jaxllm.errors import ConfigError
from pallas_kernels.target import is_nvidia


def card_memory(device: jax.Device) -> tuple[int, int]:
    """Returns a GPU's free and total bytes. JAX knows only of its own share."""
    if not is_nvidia(device):
        raise ConfigError(
            f"{device.device_kind} is not an NVIDIA GPU, and jaxllm runs on no other; "
            "JAX_PLATFORMS=cpu runs it on the CPU"
        )
    [card] = _call("cuDeviceGet", device.local_hardware_id)
    _call("cuCtxPushCurrent", *_call("cuDevicePrimaryCtxRetain", card))
    free, total = _call("cuMemGetInfo")
    _call("cuCtxPopCurrent")
    _call("cuDevicePrimaryCtxRelease", card)
    return free, total


def memory_pool_bytes(device: jax.Device) -> int:
    """Returns what JAX's `cuda_async` allocator has claimed of a GPU, or 0 with any other."""
    reserved = _driver().CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
    try:
        [pool] = _call("cuDeviceGetDefaultMemPool", *_call("cuDeviceGet", device.local_hardware_id))
        return int(*_call("cuMemPoolGetAttribute", pool, reserved))
    except ConfigError:  # the GPU has no pools
        return 0


def has_memory_pools() -> bool:
    """Says whether the `cuda_async` allocator can work here. On some virtual GPUs it cannot."""
    try:
        supported = _driver().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        _call("cuInit", 0)
        return bool(*_call("cuDeviceGetAttribute", supported, *_call("cuDeviceGet", 0)))
    except (ConfigError, RuntimeError):  # the bindings raise the second if there is no driver
        return False


def _call(function: str, *arguments: object) -> list[Any]:
    """Calls a function of the driver, and returns its results."""
    status, *results = getattr(_driver(), function)(*arguments)
    if status:
        raise ConfigError(f"the CUDA driver's {function} has failed with {status.name}")
    return results


def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise ConfigError(
            "a GPU needs the package cuda-bindings: install jaxllm with its cuda12 or cuda13 extra"
        ) from None
    return driver
