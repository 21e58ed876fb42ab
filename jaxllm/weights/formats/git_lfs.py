"""Detects the pointer files that a clone made without Git LFS has in place of large files."""

from contextlib import suppress
from pathlib import Path

from jaxllm.errors import CheckpointError

_POINTER = b"version https://git-lfs."


def refuse_pointer(path: Path) -> None:
    start = b""
    with suppress(OSError), path.open("rb") as file:  # the file's reader reports other faults
        start = file.read(len(_POINTER))
    if start == _POINTER:
        raise CheckpointError(f"{path} is only a Git LFS pointer; run `git lfs pull` there")
