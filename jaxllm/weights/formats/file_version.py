"""Keeps a reader to one version of files that a trainer may be saving over."""

import fcntl
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from jaxllm.errors import CheckpointError
from jaxllm.weights.formats.converted import MANIFEST

_BLOCK_BYTES = 2**23  # what one thread reads at a time
_NUM_THREADS = 8


class Stamp(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # unlike the time of modification, no copying tool can preserve it


def stamp(path: Path) -> Stamp | None:
    """Returns `None` if there is no such file."""
    try:
        stat = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Stamp(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


class Version:
    """The state that some files had before they were read."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self.stamps: dict[Path, Stamp] = {}
        self.add(paths)

    def add(self, paths: Iterable[Path]) -> None:
        """Notes the state of those of `paths` that exist. Call it before reading them."""
        found = {path: each for path in paths if (each := stamp(path))}
        self.stamps = found | self.stamps
        # Two writes within one tick of the file system's clock leave equal stamps. Once the tick
        # of the last write is over, any further write shows.
        newest_ns = max((each.changed_ns for each in found.values()), default=0)
        tick = 0.02 if newest_ns % 10**9 else 2.0  # some file systems keep only whole seconds
        if abs(age := (time.time_ns() - newest_ns) / 1e9) < tick:
            time.sleep(tick - age)

    def check(self) -> None:
        for path, before in self.stamps.items():
            # The inode is left out, since FUSE mounts may give an unchanged file a new one.
            if (now := stamp(path)) is None or now._replace(inode=before.inode) != before:
                _refuse_changed(path)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Refuses what the block has read if a file has changed. Such a change also takes the
        place of the block's own error, which it has probably caused."""
        try:
            yield
        except Exception:
            self.check()
            raise
        self.check()

    def hold(self) -> ExitStack:
        """Checks the files, and makes whoever would write to them wait until the result is closed.

        Linux grants the lease that does this only to a local file's owner, and by default for 45 s
        after a writer has come. `jaxllm convert` also waits for the lock on a folder's manifest.
        """
        with ExitStack() as stack:
            for path in self.stamps:
                with suppress(OSError):
                    file = stack.enter_context(path.open("rb"))
                    if path.name == MANIFEST:
                        fcntl.flock(file, fcntl.LOCK_SH)  # `filelock` has no shared form
                    if sys.platform == "linux":
                        # A writer's arrival is signalled, by default with SIGIO, which would end
                        # this process. SIGURG is ignored.
                        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
                        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            self.check()
            return stack.pop_all()


class OpenFile:
    """A file that keeps its contents if it is renamed, replaced or deleted, and that refuses to be
    read once it has been written to. It is closed when the last reference to it goes.

    It is never mapped into memory, since reading a mapped file that has shrunk kills the process.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._opened = os.fstat(self._descriptor)
        self.size = self._opened.st_size

    @property
    def has_changed(self) -> bool:
        now = os.fstat(self._descriptor)
        return (now.st_size, now.st_mtime_ns) != (self.size, self._opened.st_mtime_ns)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fills `buffer` with the bytes from `offset` on."""

        def read_block(start: int) -> None:
            rest, at = buffer[start : start + _BLOCK_BYTES], offset + start
            while rest:
                if not (count := os.preadv(self._descriptor, [rest], at)):
                    _refuse_changed(self.path)
                rest, at = rest[count:], at + count

        try:
            if len(buffer) > _BLOCK_BYTES and threading.main_thread().is_alive():
                with ThreadPoolExecutor(_NUM_THREADS) as threads:
                    list(threads.map(read_block, range(0, len(buffer), _BLOCK_BYTES)))
            else:  # after the main thread has ended, no other can start
                list(map(read_block, range(0, len(buffer), _BLOCK_BYTES)))
            has_changed = self.has_changed
        except OSError as error:
            raise CheckpointError(f"{self.path} cannot be read: {error.strerror}") from error
        if has_changed:
            _refuse_changed(self.path)


def _refuse_changed(path: Path) -> NoReturn:
    raise CheckpointError(f"{path} changed while it was read; try again once it has been saved")
