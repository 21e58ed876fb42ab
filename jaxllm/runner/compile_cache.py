"""Sets up JAX's persistent compilation cache, and tends it whenever an engine starts."""

import logging
import os
import sys
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxllm.runner.disk_cache import MAX_BYTES, evict

_log = logging.getLogger(__name__)
_MOST_CHECKED_BYTES = 2**30  # a program's own cache may be far larger than ours
_CLOCK_TICK_SECONDS = 2  # of the coarsest file systems
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "zstandard"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def enable_compile_cache() -> None:
    """Keeps compiled programs on disk, unless the host program has made its own choice."""
    settings = jax.config.values
    if not settings["jax_enable_compilation_cache"]:
        return
    ours = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxllm", "xla")
    if not (folder := settings["jax_compilation_cache_dir"]):
        try:
            ours.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            _log.warning("Compiled programs will not be cached: %s", error)
            return
        jax.config.update("jax_compilation_cache_dir", folder := str(ours))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        compilation_cache.reset_cache()  # JAX may have concluded already that there is none
    with suppress(OSError):  # the folder may be read-only, remote or not there yet
        if folder == str(ours) and settings["jax_compilation_cache_max_size"] == -1:
            evict(ours, MAX_BYTES)
        _delete_damaged(Path(folder))


def _delete_damaged(folder: Path) -> None:
    """JAX does not write an entry atomically, and never replaces one that it cannot read. This
    checks those that have changed since the last check, the newest first."""
    marker, started = folder / "jaxllm-checked", time.time()
    checked = marker.stat().st_mtime if marker.exists() else 0
    changed, room = [], _MOST_CHECKED_BYTES
    for path in folder.glob("*-cache"):
        with suppress(FileNotFoundError):  # another process may be at the same work
            if (changed_at := path.stat().st_ctime) > checked - _CLOCK_TICK_SECONDS:
                changed.append((changed_at, path))
    for _, path in sorted(changed, reverse=True):
        with suppress(FileNotFoundError):
            if (room := room - path.stat().st_size) < 0:
                break
            if _is_damaged(path.read_bytes()):
                _log.info("Deleting %s, which is damaged", path)
                path.unlink()
    marker.touch()
    os.utime(marker, (started, started))


def _is_damaged(entry: bytes) -> bool:
    """JAX compresses with Zstandard if Python or a package has it, and otherwise with zlib."""
    try:
        import_module(_ZSTD if entry.startswith(_ZSTD_MAGIC) else "zlib").decompress(entry)
    except ImportError:  # another environment wrote it
        return False
    except Exception:
        return True
    return False
