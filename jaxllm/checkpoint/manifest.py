"""The file that marks a converted folder, and lists what it must hold."""

import json
from pathlib import Path
from typing import Any, NoReturn

from jaxllm.checkpoint.json_file import read_json
from jaxllm.types.checks import Checks
from jaxllm.types.errors import CheckpointError

MANIFEST = "jaxllm.json"
WEIGHTS = "weights"  # the Orbax checkpoint
_FORMAT_VERSION = 1


def write_manifest(folder: Path, files: list[str], tensors: dict[str, Any]) -> None:
    """`files` are the small ones. They have no checksums, since people edit them."""
    content = {"format_version": _FORMAT_VERSION, "files": sorted(files), "tensors": tensors}
    (folder / MANIFEST).write_text(json.dumps(content) + "\n")


def read_manifest(folder: Path) -> dict[str, Any]:
    """The entries of its tensors, by name, once the version and the small files are checked."""
    path = folder / MANIFEST
    raw, check = read_json(path), Checks(CheckpointError, f"{path}: ")
    if (version := check.integer("format_version", raw.get("format_version"), 1)) > _FORMAT_VERSION:
        raise CheckpointError(
            f"{folder} has format {version}, but this jaxllm reads up to {_FORMAT_VERSION}; "
            "upgrade jaxllm, or convert the model again"
        )
    files, tensors = raw.get("files"), raw.get("tensors")
    if not isinstance(files, list) or not isinstance(tensors, dict):
        refuse_damaged(folder, f"{MANIFEST} does not list its files and tensors")
    if missing := [str(file) for file in files if not (folder / str(file)).is_file()]:
        refuse_damaged(folder, f"it lacks {', '.join(missing)}")
    return tensors


def refuse_damaged(folder: Path, fault: str) -> NoReturn:
    raise CheckpointError(
        f"{folder} is damaged or incomplete: {fault}; copy or convert the model again"
    )
