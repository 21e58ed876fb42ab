"""Downloads from the Hugging Face hub into its cache.

A file that is not in the cache may be one that the repository lacks, or one that was never
downloaded. It counts as absent only if the cached listing of the commit leaves it out or, with no
listing, the hub has answered 404 for it. `snapshot_download` does not make this distinction.
"""

import logging
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from jaxllm.errors import CheckpointError

_log = logging.getLogger(__name__)
_NUM_THREADS = 8
_MANY = 40  # files; only the chunks of a converted folder and the shards of a large model are more


def fetch_folder(repo_id: str, revision: str | None, files: list[str]) -> Path:
    """Returns a snapshot that holds every one of `files` that the repository has.

    The snapshot is the revision's newest commit or, if the hub is out of reach, the cached one.
    A pattern among `files` matches nothing on a mirror that lists no files.
    """
    from huggingface_hub import snapshot_download

    if (folder := _cached_folder(repo_id, revision)) is None:
        _log.info("Looking for %.200s on the Hugging Face hub", repo_id)
    names, failure = [file for file in files if "*" not in file], None
    try:
        # The answer for any one file tells the commit. A cached file needs no answer.
        names.sort(key=lambda name: not (folder and (folder / name).is_file()))
        path = next(filter(None, (_download(repo_id, revision, name) for name in names)), None)
        with suppress(Exception):  # this caches the listing, if the hub has one
            commit = _snapshot_of(path).name if path else revision
            snapshot_download(repo_id, revision=commit, allow_patterns=files, tqdm_class=_NoBar)
        folder = _snapshot_of(path) if path else _cached_folder(repo_id, revision)
    except Exception as error:  # the hub's client raises those of its HTTP library too
        failure = error
    if folder is None:
        which = f" its revision {revision!r}" if revision else ""
        raise _unavailable(f"{repo_id} is not a folder, and{which}", failure or "not found")
    listed = _listing(repo_id, folder) or ()
    matches = {name for name in listed for file in files if fnmatchcase(name, file)}
    fetch_files(repo_id, folder, {*names, *matches}, failure=failure)
    return folder


def fetch_files(
    repo_id: str,
    folder: Path,
    files: Iterable[str],
    *,
    are_large: bool = False,
    failure: Exception | None = None,
) -> None:
    """Adds those of `files` that the repository has to the snapshot `folder`, or refuses and names
    all that are in doubt. After a `failure` of the hub, it is asked nothing more."""
    listing, marks = _listing(repo_id, folder), folder.parents[1] / ".no_exist" / folder.name
    failures = [failure] if failure else []

    def is_settled(file: str) -> bool:
        is_absent = (marks / file).is_file() if listing is None else file not in listing
        return is_absent or (folder / file).is_file()

    def fetch(file: str) -> bool:
        if failures:
            return False
        try:
            if _download(repo_id, folder.name, file, are_large):
                return True
        except Exception as error:
            failures.append(error)
            return False
        if listing is None:
            with suppress(OSError):  # the hub's client leaves no mark for a mirror's plain 404
                (marks / file).parent.mkdir(parents=True, exist_ok=True)
                (marks / file).touch()
        return listing is None

    wanted = sorted(file for file in files if not is_settled(file))
    threads = ThreadPoolExecutor(_NUM_THREADS)
    try:
        pending = map(fetch, wanted) if are_large else threads.map(fetch, wanted)
        is_many = len(wanted) > _MANY and not are_large  # each large file has a bar of its own
        outcomes = list(tqdm(pending, total=len(wanted), disable=None if is_many else True))
    finally:
        threads.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the whole queue
    if doubtful := [file for file, is_done in zip(wanted, outcomes, strict=True) if not is_done]:
        more = f" and {len(doubtful) - _MANY} more" if len(doubtful) > _MANY else ""
        raise _unavailable(
            f"the cache lacks {', '.join(doubtful[:_MANY])}{more}, which {repo_id} "
            f"{'may have' if listing is None else 'has'} and which",
            failures[0] if failures else "not found",
        )


def _download(repo_id: str, revision: str | None, file: str, is_large: bool = False) -> Path | None:
    """Returns `None` if the hub says that there is no such file."""
    from huggingface_hub import errors, hf_hub_download

    bar = None if is_large else _NoBar
    try:
        return Path(hf_hub_download(repo_id, file, revision=revision, tqdm_class=bar))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:
        cause = error.__cause__  # a mirror's 404 may lack the header that says what is missing
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
            return None
        raise (cause if isinstance(cause, Exception) else error) from None


def _snapshot_of(path: Path) -> Path:
    return next(folder for folder in path.parents if folder.parent.name == "snapshots")


def _cached_folder(repo_id: str, revision: str | None) -> Path | None:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    with suppress(ValueError, OSError):  # a malformed id, or a revision that was never seen
        repo = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model"))
        if not re.fullmatch("[0-9a-f]{40}", commit := revision or "main"):
            commit = (repo / "refs" / commit).read_text()
        folder = repo / "snapshots" / commit
        if folder.is_dir() or _listing(repo_id, folder) is not None:
            return folder
    return None


def _listing(repo_id: str, folder: Path) -> set[str] | None:
    """Returns all the files of the snapshot's commit, if the cache knows them."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return {file.path for file in get_cached_repo_tree(repo_id, revision=folder.name)}
    except errors.CachedRepoTreeNotFoundError:
        return None


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


def _unavailable(what: str, cause: object) -> CheckpointError:
    reason = " ".join(str(cause).split())
    return CheckpointError(f"{what} cannot be had from the Hugging Face hub: {reason}")
