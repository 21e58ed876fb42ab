"""Makes the output folder appear whole or not at all.

The work is done in a hidden folder beside it, under a lock that dies with its process. So a run
that gets the lock may clear away whatever it finds there.
"""

import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from jaxllm.errors import CheckpointError, ConfigError
from jaxllm.weights.formats.converted import MANIFEST, WEIGHTS
from jaxllm.weights.formats.json_file import read_json
from jaxllm.weights.tensors import some

_ORBAX_FILES = ("_METADATA", "_CHECKPOINT_METADATA", "commit_success.txt")


def check_output(output: Path, force: bool, sources: Collection[Path] = ()) -> None:
    """Refuses an output that must not be replaced. `output` has its links resolved, and `sources`
    are the files and folders that will be read."""
    for folder in output, _work_folder(output):
        if any(source.resolve().is_relative_to(folder) for source in sources):
            raise ConfigError(f"{folder} holds the model that is being converted; give another")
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
    if (own := _written_by_us(output)) is None:
        raise ConfigError(
            f"{output} is not empty, and --force replaces only a converted model; give a new folder"
        )
    if not force:
        raise ConfigError(f"{output} holds a converted model; --force replaces it")
    files = (path.relative_to(output) for path in output.rglob("*") if not path.is_dir())
    if others := [str(file) for file in files if own.isdisjoint([file, *file.parents])]:
        raise ConfigError(f"{output} also holds {some(others)}; move that to replace it")


def _written_by_us(output: Path) -> set[Path] | None:
    """Lists a converted model's files and tensor folders, whole or not. `None` if it is none."""
    with suppress(CheckpointError):
        match read_json(output / MANIFEST):
            case {"format_version": int(), "files": list(files), "tensors": dict(tensors)}:
                inner = (Path(WEIGHTS, name) for name in (*tensors, *_ORBAX_FILES))
                return {Path(MANIFEST), *(Path(str(file)) for file in files), *inner}
    return None


def _work_folder(output: Path) -> Path:
    return output.with_name(f".{output.name}.converting")


@contextmanager
def staged(output: Path, force: bool) -> Iterator[Path]:
    """Gives an empty folder, which becomes `output` if the block ends well."""
    work = _work_folder(output)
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
                shutil.copymode(output, new)
                with _readers_waited_for(output):
                    output.rename(work / "old")
            new.rename(output)
            _flush(output.parent)
        finally:
            _tidy(work, output)


@contextmanager
def _readers_waited_for(output: Path) -> Iterator[None]:
    """Waits for engines that have locked the manifest to copy the folder's weights."""
    with ExitStack() as stack:
        with suppress(OSError):  # the folder is empty, or its file system has no locks
            filelock.lock_descriptor(stack.enter_context((output / MANIFEST).open("rb")).fileno())
        yield


def _tidy(work: Path, output: Path) -> None:
    """Clears the work folder. The old model, which is always whole under that name, goes back if no
    new one took its place."""
    shutil.rmtree(work / "trash", ignore_errors=True)
    if (old := work / "old").exists():
        with suppress(OSError):  # it stays if something else has taken the name
            old.rename(work / "trash" if _written_by_us(output) else output)
    shutil.rmtree(work / "trash", ignore_errors=True)
    for _ in range(40):  # when a chunk cannot be written, TensorStore goes on with the others
        if not (work / "new").exists():
            break
        shutil.rmtree(work / "new", ignore_errors=True)
        time.sleep(0.25)


@contextmanager
def _locked(work: Path, output: Path) -> Iterator[None]:
    work.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path := work / "lock", fallback_to_soft=False)
    try:
        held = lock.acquire(blocking=False)
    except (filelock.Timeout, FileNotFoundError):
        raise ConfigError(f"another conversion is writing {output}") from None
    with held:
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
