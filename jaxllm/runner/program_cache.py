"""Caches compiled programs under a key that can be computed without tracing them.

JAX's own cache goes by the lowered program. Tracing, lowering and Triton would then run on every
start, and they are most of a warm one.
"""

import hashlib
import logging
import os
import pickle
import threading
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import jax
from cachetools import LRUCache
from jax.experimental import serialize_executable
from jax.stages import Compiled

from jaxllm.runner.disk_cache import DiskCache

_log = logging.getLogger(__name__)
_PACKAGES = ("flax", "jax", "jaxlib", "jax-triton", "numpy", "triton")
_VARIABLE_PREFIXES = ("XLA_FLAGS", "TRITON_", "NVIDIA_TF32")


class ProgramCache:
    """Keeps the programs of CPU engines in this process, for later engines of the same shape.

    They are not written to disk, since they suit only the model of CPU that compiled them.
    """

    # Each holds up to some hundred memory mappings, and Linux aborts a process at 65,530.
    _programs: LRUCache[str, Compiled] = LRUCache(maxsize=128)
    _lock = threading.Lock()

    def __init__(self, devices: list[jax.Device], description: object) -> None:
        """`description` must print differently whenever the programs' arguments differ."""
        self._devices = devices
        self._context = (
            description,
            code_digest(),
            [(d.id, d.device_kind, d.client.platform_version) for d in devices],
            sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLE_PREFIXES)),
        )

    def name(self, key: object) -> str:
        """Returns a cache key. Call it on the tracing thread, as JAX's settings are by thread."""
        text = repr((self._context, sorted(jax.config.values.items()), key))
        return hashlib.sha256(text.encode()).hexdigest()

    def __contains__(self, name: str) -> bool:
        return name in self._programs

    def load(self, name: str) -> Compiled | None:
        with self._lock:
            return self._programs.get(name)

    def store(self, name: str, program: Compiled) -> None:
        with self._lock:
            self._programs[name] = program


class DiskProgramCache(ProgramCache):
    """Keeps the programs of GPU engines in files. In the process, they would hold device memory
    after their engine has closed. A file that cannot be read or written costs only a compilation.
    """

    def __init__(self, folder: Path, devices: list[jax.Device], description: object) -> None:
        super().__init__(devices, description)
        self._files = DiskCache(folder)

    def __contains__(self, name: str) -> bool:
        return name in self._files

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


def open_program_cache(devices: list[jax.Device], description: object) -> ProgramCache | None:
    """Returns the cache that suits these devices. GPUs get one only within a single process, and
    in a local folder of JAX's cache for which the host program has set no size limit."""
    if devices[0].platform != "gpu":
        return ProgramCache(devices, description)
    settings = jax.config.values
    folder = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    if not folder or "://" in folder:
        return None
    if settings["jax_compilation_cache_max_size"] != -1 or jax.process_count() > 1:
        return None
    return DiskProgramCache(Path(folder, "jaxllm-programs"), devices, description)


@cache
def code_digest() -> str:
    """Hashes our source and tuning tables, and the versions of the packages that compile them."""
    digest, root = hashlib.sha256(), Path(__file__).parents[2]
    for package in "jaxllm", "pallas_kernels":
        for file in sorted([*(root / package).rglob("*.py"), *(root / package).rglob("*.toml")]):
            digest.update(file.read_bytes())
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            digest.update(f"{name} {metadata.version(name)}".encode())
    return digest.hexdigest()


code_digest()  # now, since the files can change while the code that was imported from them runs
