"""Keeps compiled programs on disk, under a name that can be known without tracing them.

JAX's own cache goes by the lowered program. Tracing, lowering and Triton would then run on every
start, and they are most of a warm one.
"""

import hashlib
import logging
import os
import pickle
import tempfile
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled

_log = logging.getLogger(__name__)
_PACKAGES = ("flax", "jax", "jaxlib", "jax-triton", "numpy", "triton")
_VARIABLE_PREFIXES = ("XLA_FLAGS", "TRITON_", "NVIDIA_TF32")


class ProgramCache:
    """A file that cannot be read or written costs only the time to compile."""

    def __init__(self, folder: Path, devices: list[jax.Device], description: object) -> None:
        """`description` must print differently whenever the programs' arguments differ."""
        self._folder, self._devices = folder, devices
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
        local folder that has no size limit."""
        settings = jax.config.values
        folder = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
        if devices[0].platform != "gpu" or not folder or "://" in folder:
            return None
        if settings["jax_compilation_cache_max_size"] != -1 or jax.process_count() > 1:
            return None
        return cls(Path(folder, "jaxllm-programs"), devices, description)

    def path(self, key: object) -> Path:
        """Call this on the thread that would trace the program: JAX's settings are by thread."""
        text = repr((self._context, sorted(jax.config.values.items()), key))
        return self._folder / hashlib.sha256(text.encode()).hexdigest()

    def load(self, path: Path) -> Compiled | None:
        try:
            stored = path.read_bytes()
            if hashlib.sha256(stored[32:]).digest() != stored[:32]:
                raise ValueError("its checksum is wrong")
            payload, in_tree, out_tree = pickle.loads(stored[32:])
            return serialize_executable.deserialize_and_load(
                payload, in_tree, out_tree, self._devices[0].client, self._devices
            )
        except Exception as error:
            _log.warning("Compiling again, since %s cannot be loaded: %s", path, error)
            return None

    def store(self, path: Path, program: Compiled) -> None:
        try:
            data = pickle.dumps(serialize_executable.serialize(program))
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                Path(scratch, "new").write_bytes(hashlib.sha256(data).digest() + data)
                Path(scratch, "new").replace(path)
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
