"""Downloads from the Hugging Face hub into its cache."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from jaxllm.types.errors import CheckpointError

_log = logging.getLogger(__name__)


def fetch_folder(
    repo_id: str, revision: str | None, files: list[str], *, are_large: bool = False
) -> Path:
    """A snapshot with those of `files` that exist. If the hub is out of reach, the cached one."""
    from huggingface_hub import snapshot_download

    bar = None if are_large else _NoBar
    if not are_large and not _cached_folder(repo_id, revision, files[0]):
        _log.info("Looking for %.200s on the Hugging Face hub", repo_id)
    try:
        return Path(
            snapshot_download(repo_id, revision=revision, allow_patterns=files, tqdm_class=bar)
        )
    except Exception as error:  # the hub's client raises those of its HTTP library too
        if folder := _cached_folder(repo_id, revision, "config.json"):
            return folder
        which = f" its revision {revision!r}" if revision else ""
        raise _unavailable(f"{repo_id} is not a folder, and{which}", error) from error


def fetch_file(repo_id: str, commit: str, file: str) -> None:
    """Does nothing if the repository has no such file."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        with suppress(RemoteEntryNotFoundError):
            hf_hub_download(repo_id, file, revision=commit)
    except Exception as error:
        raise _unavailable(f"{file} of {repo_id}", error) from error


def _cached_folder(repo_id: str, revision: str | None, file: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError, OSError):  # a malformed id
        if isinstance(path := try_to_load_from_cache(repo_id, file, revision=revision), str):
            return Path(path).parent
    return None


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


def _unavailable(what: str, error: Exception) -> CheckpointError:
    reason = " ".join(str(error).split())
    return CheckpointError(f"{what} cannot be had from the Hugging Face hub: {reason}")
