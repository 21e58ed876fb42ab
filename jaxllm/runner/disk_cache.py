"""A folder of cached values that stays within a size limit and survives damaged files."""

import hashlib
import logging
import os
import threading
import uuid
from contextlib import suppress
from pathlib import Path

_log = logging.getLogger(__name__)
MAX_BYTES = 4 * 2**30
_CHECKSUM_BYTES = 32


class DiskCache:
    """Several processes may share the folder. A file that cannot be read or written is a miss."""

    def __init__(self, folder: Path) -> None:
        self._path = folder
        self._lock = threading.Lock()
        self._room = 0  # bytes that may be written before the folder is measured again

    def __contains__(self, key: str) -> bool:
        return os.access(self._path / key, os.R_OK)

    def get(self, key: str) -> bytes | None:
        try:
            stored = (self._path / key).read_bytes()
        except OSError:
            return None
        checksum, value = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(value).digest() != checksum:
            _log.info("Replacing %s, whose checksum is wrong", self._path / key)
            return None
        with suppress(OSError):
            os.utime(self._path / key)  # marks it as recently used
        return value

    def put(self, key: str, value: bytes) -> None:
        """Replaces an entry that is there. A reader never sees half of the new one."""
        if (size := _CHECKSUM_BYTES + len(value)) > MAX_BYTES:
            return
        scratch = self._path / f"{uuid.uuid4().hex}.tmp"
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            with self._lock:
                if size > self._room:
                    self._room = max(size, MAX_BYTES // 16)
                    evict(self._path, MAX_BYTES - self._room)
                self._room -= size
                scratch.write_bytes(hashlib.sha256(value).digest() + value)
                scratch.replace(self._path / key)
        except OSError as error:
            _log.info("A compiled program was not cached: %s", error)
            with suppress(OSError):
                scratch.unlink()


def evict(folder: Path, max_bytes: int) -> None:
    """Deletes the least recently used files, in subfolders too, until the rest fit."""
    files = []
    for parent, _, names in folder.walk():
        for name in names:
            with suppress(FileNotFoundError):  # another process may be evicting too
                status = (parent / name).lstat()
                files.append((max(status.st_mtime, status.st_atime), status.st_size, parent / name))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > max_bytes:
            path.unlink(missing_ok=True)
