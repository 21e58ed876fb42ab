"""Reads and writes the user's files, with errors that name the file and the cause."""

import codecs
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from jaxllm.errors import ConfigError, RequestError


def read_text(path: Path) -> str:
    """Returns the file's text, with every kind of line break as a line feed."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise RequestError(f"{path} cannot be read: {error.strerror}") from error
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{path}, line {line} is not UTF-8; save the file as that") from error
    if "\0" in text:
        raise RequestError(f"{path} is not UTF-8 text: it holds a zero byte")
    return re.sub("\r\n?", "\n", text)


def parse_json(where: str, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        rest = text[error.pos :].partition("\n")[0][:40]
        raise RequestError(
            f"{where} is not JSON: {error.msg} ({line}column {error.colno}, at {rest!r})"
        ) from error
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{where} is not JSON: {error}") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns the system's errors in the block into one that names `path`."""
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror or error}") from error


def check_writable(path: Path) -> None:
    """Makes the file's folder and refuses it if it is read-only or full, before any long work."""
    with writing(path):
        if path.is_dir():
            raise ConfigError(f"{path} is a folder; give a file's name")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path.parent) as probe:
            probe.write(bytes(4096))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary path to write to. `path` then changes as a whole or not at all."""
    temporary = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            temporary.touch()
            # safetensors would make the file private to its owner.
            mode = (path if path.exists() else temporary).stat().st_mode
            yield temporary
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())  # some file systems report a full disk only now
            temporary.chmod(mode)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, flags: int) -> Iterator[int]:
    """Opens a file or folder for this run alone, and gives its descriptor.

    The lock ends with the process, so a run that was killed leaves none behind.
    """
    with writing(path):
        descriptor = os.open(path, flags, 0o666)
    try:
        with suppress(OSError):  # some network file systems have no locks
            if not filelock.lock_descriptor(descriptor, blocking=False):
                raise ConfigError(f"another run is writing {path}")
        yield descriptor
    finally:
        os.close(descriptor)
