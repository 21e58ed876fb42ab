"""Keeps compiled programs on disk, under a name that can be known without tracing them.

JAX's own cache goes by the lowered program. Tracing, lowering and Triton would then run on every
start, and they are most of a warm one.
"""

import hashlib
import logging
import os
import pickle
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled

from jaxllm.runtime.disk_cache import DiskCache

_log = logging.getLogger(__name__)
_PACKAGES = ("flax", "jax", "jaxlib", "jax-triton", "numpy", "triton")
_VARIABLE_PREFIXES = ("XLA_FLAGS", "TRITON_", "NVIDIA_TF32")


class ProgramCache:
    """A file that cannot be read or written costs only the time to compile."""

    def __init__(self, folder: Path, devices: list[jax.Device], description: object) -> None:
        """`description` must print differently whenever the programs' arguments differ."""
        self._files, self._devices = DiskCache(folder), devices
        self._context = (
            description,
            code_digest(),
            [(d.id, d.device_kind, d.client.platform_version) for d in devices],
            sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLE_PREFIXES)),
        )

    @classmethod
    def within_jax_cache(
        cls, devices: list[jax.Device], description: object
    ) -> "ProgramCache | None":
        """Only for one process's GPUs, as a CPU's programs depend on its model, and only in a
        local folder for which the host program has set no size limit of its own."""
        settings = jax.config.values
        folder = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
        if devices[0].platform != "gpu" or not folder or "://" in folder:
            return None
        if settings["jax_compilation_cache_max_size"] != -1 or jax.process_count() > 1:
            return None
        return cls(Path(folder, "jaxllm-programs"), devices, description)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def name(self, key: object) -> str:
        """Call this on the thread that would trace the program: JAX's settings are by thread."""
        text = repr((self._context, sorted(jax.config.values.items()), key))
        return hashlib.sha256(text.encode()).hexdigest()

    def load(self, name: str) -> Compiled | None:
        if (stored := self._files.get(name)) is None:
            return None
        try:
            payload, in_tree, out_tree = pickle.loads(stored)
            return serialize_executable.deserialize_and_load(
                payload, in_tree, out_tree, self._devices[0].client, self._devices
            )
        except Exception as error:
            _log.warning("Compiling again, since program %s cannot be loaded: %s", name, error)
            return None

    def store(self, name: str, program: Compiled) -> None:
        try:
            self._files.put(name, pickle.dumps(serialize_executable.serialize(program)))
        except Exception as error:
            _log.info("A compiled program was not cached: %s", error)


@cache
def code_digest() -> str:
    """Our source, and the versions of the packages that turn it into programs."""
    digest, root = hashlib.sha256(), Path(__file__).parents[2]
    for package in "jaxllm", "pallas_kernels":
        for file in sorted((root / package).rglob("*.py")):
            digest.update(file.read_bytes())
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            digest.update(f"{name} {metadata.version(name)}".encode())
    return digest.hexdigest()


code_digest()  # now, since the files can change while the code that was imported from them runs
