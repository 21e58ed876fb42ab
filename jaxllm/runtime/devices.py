"""JAX's settings, and what follows from the kind of device."""

import importlib.util
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import jax
from jax._src import compilation_cache

from jaxllm.runtime.disk_cache import DEFAULT_MAX_BYTES, DiskCache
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


def enable_compile_cache() -> None:
    """Keep compiled programs on disk, unless the host program has made its own choice."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxllm", "xla")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        _log.warning("Compiled programs will not be cached: %s", error)
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    compilation_cache.reset_cache()  # JAX may have concluded already that there is none
    # JAX's own class never replaces a damaged entry, and has no public way to be replaced itself.
    limit = settings["jax_compilation_cache_max_size"]
    cache = DiskCache(folder, DEFAULT_MAX_BYTES if limit == -1 else limit)
    compilation_cache._cache = cast(Any, cache)
