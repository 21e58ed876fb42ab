"""Makes the output folder appear whole or not at all.

The work is done in a hidden folder beside it, under a lock that dies with its process. So a run
that gets the lock may clear away whatever it finds there.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxllm.checkpoint.manifest import MANIFEST, WEIGHTS
from jaxllm.checkpoint.source import SMALL_FILES
from jaxllm.types.errors import ConfigError

_OWN_NAMES = {MANIFEST, WEIGHTS, *(Path(pattern).parts[0] for pattern in SMALL_FILES)}


def check_output(output: Path, force: bool, sources: Iterable[Path] = ()) -> None:
    """`output` has its links resolved. `sources` are the files and folders that will be read."""
    if any(source.resolve().is_relative_to(output) for source in sources):
        raise ConfigError(f"{output} holds the model that is being converted; give another folder")
    if not output.exists():
        return
    if not output.is_dir():
        raise ConfigError(f"{output} is a file; give a new folder")
    if output.is_mount() or Path.cwd().is_relative_to(output):
        raise ConfigError(
            f"{output} is a mount point or the working directory; give a new folder inside it"
        )
    names = {entry.name for entry in output.iterdir()}
    if names and MANIFEST not in names:
        raise ConfigError(
            f"{output} is not empty, and --force replaces only a converted model; give a new folder"
        )
    if names and not force:
        raise ConfigError(f"{output} holds a converted model; --force replaces it")
    if others := sorted(names - _OWN_NAMES):
        raise ConfigError(f"{output} also holds {', '.join(others)}; move that to replace it")


@contextmanager
def staged(output: Path, force: bool) -> Iterator[Path]:
    """Gives an empty folder, which becomes `output` if the block ends well."""
    work = output.with_name(f".{output.name}.converting")
    with _locked(work, output):
        try:
            _tidy(work, output)
            check_output(output, force)
            (new := work / "new").mkdir()
            yield new
            for path in *new.rglob("*"), new:
                _flush(path)
            check_output(output, force)  # minutes may have passed
            if output.exists():
                output.rename(work / "old")
            new.rename(output)
            _flush(output.parent)
        finally:
            _tidy(work, output)


def _tidy(work: Path, output: Path) -> None:
    """The old model goes back if nothing took its place. Under that name it is always whole."""
    shutil.rmtree(work / "trash", ignore_errors=True)
    if (old := work / "old").exists():
        old.rename(work / "trash" if output.exists() else output)
    shutil.rmtree(work / "trash", ignore_errors=True)
    for _ in range(40):  # when a chunk cannot be written, TensorStore goes on with the others
        if not (work / "new").exists():
            break
        shutil.rmtree(work / "new", ignore_errors=True)
        time.sleep(0.25)


@contextmanager
def _locked(work: Path, output: Path) -> Iterator[None]:
    work.mkdir(parents=True, exist_ok=True)
    with (path := work / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(lock.fileno()), path.stat())
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise ConfigError(f"another conversion is writing {output}")
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            with suppress(OSError):  # the next run may have begun
                work.rmdir()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
