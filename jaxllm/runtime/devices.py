"""JAX's settings, and what follows from the kind of device."""

import importlib.util
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from jaxllm.types.errors import ConfigError
from jaxllm.types.model_config import ModelConfig
from jaxllm.types.options import EngineOptions
from pallas_kernels.target import Target

_log = logging.getLogger(__name__)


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


def check_kernels_are_installed(device: jax.Device) -> None:
    if Target.of(device).uses_triton and not importlib.util.find_spec("jax_triton"):
        raise ConfigError(
            f"{device.device_kind} needs the package jax-triton: "
            "install jaxllm with its cuda12 or cuda13 extra"
        )


def choose_target(device: jax.Device) -> Target:
    check_kernels_are_installed(device)
    target = Target.of(device)
    if target.compute_capability and not target.uses_triton:
        _log.warning(
            "Running on %s with the slow jax.numpy reference, since there are no kernels for sm_%d",
            device.device_kind,
            target.compute_capability,
        )
    else:
        path = "the GPU kernels" if target.uses_triton else "the jax.numpy reference"
        _log.info("Running on %s; attention uses %s", device.device_kind, path)
    return target


def choose_dtype(options: EngineOptions, config: ModelConfig, device: jax.Device) -> str:
    if options.dtype != "auto":
        return options.dtype
    if device.platform == "cpu":
        return "float32"
    is_float16 = config.stored_dtype == "float16" or Target.of(device).lacks_bfloat16
    return "float16" if is_float16 else "bfloat16"
