"""What the kernels need to know about the device they are built for."""

from dataclasses import dataclass
from typing import Any

import jax

_AMPERE, _ADA, _HOPPER = 80, 89, 90
# The GPUs that run the kernels, each with a PTX version that knows it. Triton's compiler aborts the
# process for a GPU or a pair that it does not know. The versions are low because XLA assembles
# the PTX, and its CUDA can be older than Triton's.
_PTX_VERSIONS = {
    80: 84,
    86: 84,
    87: 84,
    89: 84,
    90: 84,
    100: 88,
    103: 88,
    110: 90,
    120: 88,
    121: 88,
}


def is_nvidia(device: jax.Device) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


@dataclass(frozen=True)
class Target:
    """A device's abilities. The default is any device that runs the `jax.numpy` references."""

    compute_capability: int = 0  # 90 is sm90; 0 is not an NVIDIA GPU
    num_multiprocessors: int = 1
    # Whether each token's sums must run in one order, whatever else is in the batch.
    is_batch_invariant: bool = False

    @classmethod
    def of(cls, device: jax.Device) -> "Target":
        if not is_nvidia(device):
            return cls()
        major, minor = device.compute_capability.split(".")
        return cls(10 * int(major) + int(minor), device.core_count)

    @property
    def uses_triton(self) -> bool:
        return self.compute_capability in _PTX_VERSIONS

    @property
    def lacks_bfloat16(self) -> bool:
        return 0 < self.compute_capability < _AMPERE

    @property
    def is_hopper(self) -> bool:
        """The one kind of GPU that the kernels are measured and tuned on."""
        return self.compute_capability == _HOPPER

    @property
    def uses_mosaic_attention(self) -> bool:
        """Later GPUs have other matrix instructions, and no decode has this kernel's order."""
        return self.is_hopper and not self.is_batch_invariant

    @property
    def has_fp8(self) -> bool:
        return self.compute_capability >= _ADA

    @property
    def shared_memory_bytes(self) -> int:
        """The most that one program may use."""
        kib = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
        return 1024 * kib.get(self.compute_capability, 99)

    @property
    def triton_options(self) -> dict[str, Any]:
        """For every `triton_call`."""
        backend = {
            "enable_fp_fusion": True,  # Triton's default for this is changing
            "ptx_version": _PTX_VERSIONS[self.compute_capability],
        }
        return {"compute_capability": self.compute_capability, "backend_options": backend}
