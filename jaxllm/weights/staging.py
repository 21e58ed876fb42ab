"""Makes an output folder appear whole or not at all.

The work is done in a hidden folder beside it, under a lock that dies with its process. So a run
that gets the lock may clear away whatever it finds there.
"""

import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from jaxllm.errors import ConfigError
from jaxllm.weights.formats.converted import MANIFEST
from jaxllm.weights.tensors import some


def resolved(folder: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(folder)))  # noqa: PTH111  (never raises)


@dataclass(frozen=True, kw_only=True)
class OutputFolder:
    """A folder to write. It replaces only what the same writer has left there."""

    path: Path  # with its links resolved
    work: Path  # the hidden folder beside it
    writer: str  # names a run in messages, such as "conversion"
    # Lists the files and subfolders that this writer made in a folder, or gives None if it did not.
    own_files: Callable[[Path], Collection[Path] | None]
    if_foreign: str  # why a folder that this writer did not make is refused
    if_own: str | None = None  # why one that it did make is refused, if it is

    def check(self) -> None:
        """Refuses a folder that must not be replaced."""
        output = self.path
        if not output.exists():
            return
        if not output.is_dir():
            raise ConfigError(f"{output} is a file; give a new folder")
        if output.is_mount() or Path.cwd().is_relative_to(output):
            raise ConfigError(
                f"{output} is a mount point or the working directory; give a new folder inside it"
            )
        if not any(output.iterdir()):
            return
        if (own := self.own_files(output)) is None:
            raise ConfigError(f"{output} is not empty, and {self.if_foreign}; give a new folder")
        if self.if_own:
            raise ConfigError(f"{output} {self.if_own}")
        paths = (path for path in output.rglob("*") if path.is_symlink() or not path.is_dir())
        files = (path.relative_to(output) for path in paths)
        if others := [str(file) for file in files if {file, *file.parents}.isdisjoint(own)]:
            raise ConfigError(f"{output} also holds {some(others)}; move that to replace it")

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Gives an empty folder, which becomes the output if the block ends well."""
        with self._locked():
            try:
                self._tidy()
                self.check()
                (new := self.work / "new").mkdir()
                yield new
                for path in *new.rglob("*"), new:
                    _flush(path)
                self.check()  # minutes may have passed
                if self.path.exists():
                    shutil.copymode(self.path, new)
                    with _readers_waited_for(self.path):
                        self.path.rename(self.work / "old")
                new.rename(self.path)
                _flush(self.path.parent)
            finally:
                self._tidy()

    def _tidy(self) -> None:
        """Clears the work folder. The old model, which is always whole under that name, goes back
        if no new one took its place."""
        trash, new = self.work / "trash", self.work / "new"
        shutil.rmtree(trash, ignore_errors=True)
        if (old := self.work / "old").exists():
            with suppress(OSError):  # it stays if something else has taken the name
                old.rename(trash if self.own_files(self.path) else self.path)
        shutil.rmtree(trash, ignore_errors=True)
        for _ in range(40):  # when a chunk cannot be written, TensorStore goes on with the others
            if not new.exists():
                break
            shutil.rmtree(new, ignore_errors=True)
            time.sleep(0.25)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.work.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path := self.work / "lock", fallback_to_soft=False)
        try:
            held = lock.acquire(blocking=False)
        except (filelock.Timeout, FileNotFoundError):
            raise ConfigError(f"another {self.writer} is writing {self.path}") from None
        with held:
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
                with suppress(OSError):  # the next run may have begun
                    self.work.rmdir()


@contextmanager
def _readers_waited_for(output: Path) -> Iterator[None]:
    """Waits for engines that have locked a converted folder's manifest to copy its weights."""
    with ExitStack() as stack:
        with suppress(OSError):  # there is no manifest, or the file system has no locks
            filelock.lock_descriptor(stack.enter_context((output / MANIFEST).open("rb")).fileno())
        yield


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
