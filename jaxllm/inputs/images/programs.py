"""Compiles a vision tower, or its parts, once for each shape."""

import logging
from typing import Any

import jax

from jaxllm.jax_settings import WITH_CUBLAS

_log = logging.getLogger(__name__)


class TowerPrograms:
    """Keeps them compiled, since `jit` would trace again for a thread whose JAX settings differ."""

    def __init__(self, device: jax.Device) -> None:
        self._options = WITH_CUBLAS if device.platform == "gpu" else None
        self._compiled: dict[object, jax.stages.Compiled] = {}

    def __call__(self, module: Any, *arguments: Any) -> jax.Array:
        return self._program(module, arguments)(module, *arguments)

    def working_bytes(self, module: Any, *arguments: Any) -> int:
        """Returns the memory that a call takes beside the module, given its arguments' shapes."""
        report: Any = self._program(module, arguments).memory_analysis()
        given = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arguments))
        return given + report.temp_size_in_bytes + report.output_size_in_bytes

    def _program(self, module: Any, arguments: tuple[Any, ...]) -> jax.stages.Compiled:
        leaves, structure = jax.tree.flatten((module, arguments))
        if (key := (structure, *((x.shape, x.dtype) for x in leaves))) not in self._compiled:
            _log.info("Compiling %s for the vision tower", type(module).__name__)
            lowered = jax.jit(type(module).__call__).lower(module, *arguments)
            self._compiled[key] = lowered.compile(self._options)
        return self._compiled[key]
