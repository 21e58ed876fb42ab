"""Starts JAX, and makes the choices that follow from the kind of device."""

import importlib.util
import logging
import os
from dataclasses import replace

import jax
from jax.sharding import Mesh

from jaxllm.checks import Checks
from jaxllm.config import EngineOptions
from jaxllm.distributed.cluster import Cluster
from jaxllm.distributed.mesh import join_processes
from jaxllm.errors import ConfigError
from jaxllm.models.config import ModelConfig
from jaxllm.runner.cuda_driver import has_memory_pools
from pallas_kernels.target import Target

_log = logging.getLogger(__name__)
_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_MAX_FRACTION = 0.95  # CUDA itself needs the rest: kernels, graphs and library handles
_JAX_FRACTION = 0.75  # what JAX claims if nobody tells it otherwise
_GROWING_ALLOCATOR = {
    "XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}


def start_jax(options: EngineOptions) -> jax.Device:
    """Returns a device of the kind that the engine will use.

    JAX claims its share of each GPU when it starts. If that is now, we choose the share.
    """
    if options.mesh is not None:
        if not isinstance(options.mesh, Mesh) or options.mesh.empty:
            Checks(ConfigError).refuse("mesh", "a jax.sharding.Mesh with devices", options.mesh)
        if not options.mesh.local_devices:
            raise ConfigError("mesh has no device of this process")
        return options.mesh.local_devices[0]
    if (cluster := Cluster.of(options)) and not jax.distributed.is_initialized():
        join_processes(cluster, options)
    variables = _allocator_variables(options.gpu_memory_utilization)
    os.environ.update(variables)
    try:
        return jax.local_devices()[0]
    finally:
        for name in variables:
            del os.environ[name]


def _allocator_variables(share: float) -> dict[str, str]:
    """Sets up JAX's allocator for an engine with this share, where the user has not done so.

    What XLA's own allocator claims is also its limit, so a small share would leave no memory to a
    trainer that comes later. CUDA's allocator claims only what is asked for, and can then grow.
    """
    if any(name in os.environ for name in _FRACTION_VARIABLES):
        return {}
    is_unset = not any(name in os.environ for name in _GROWING_ALLOCATOR)
    if share < _JAX_FRACTION and is_unset and has_memory_pools():
        return _GROWING_ALLOCATOR | {_FRACTION_VARIABLES[0]: str(_MAX_FRACTION)}
    return {_FRACTION_VARIABLES[0]: str(min(share, _MAX_FRACTION))}


def choose_target(device: jax.Device, options: EngineOptions) -> Target:
    target = replace(Target.of(device), is_batch_invariant=options.batch_invariant)
    if options.batch_invariant and not (target.is_hopper or device.platform == "cpu"):
        raise ConfigError(f"batch_invariant needs a Hopper GPU or a CPU, not {device.device_kind}")
    if target.uses_triton and not importlib.util.find_spec("jax_triton"):
        raise ConfigError(
            f"{device.device_kind} needs the package jax-triton: "
            "install jaxllm with its cuda12 or cuda13 extra"
        )
    return target


def log_target(target: Target, device: jax.Device) -> None:
    if target.compute_capability and not target.uses_triton:
        _log.warning(
            "Running on %s with the slow jax.numpy reference, since there are no kernels for sm_%d",
            device.device_kind,
            target.compute_capability,
        )
    else:
        path = "the GPU kernels" if target.uses_triton else "the jax.numpy reference"
        _log.info("Running on %s; attention uses %s", device.device_kind, path)


def choose_dtype(options: EngineOptions, config: ModelConfig, device: jax.Device) -> str:
    if options.dtype != "auto":
        return options.dtype
    if device.platform == "cpu":
        return "float32"
    lacks_bfloat16 = Target.of(device).lacks_bfloat16
    if config.family.overflows_float16:
        return "float32" if lacks_bfloat16 else "bfloat16"
    return "float16" if config.stored_dtype == "float16" or lacks_bfloat16 else "bfloat16"
