"""Writes an Orbax checkpoint whose arrays are made one at a time."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp

from jaxllm.weights.formats.converted import describe

_CHUNK_BYTES = 2**24  # chunks are read and written in parallel


@dataclass(frozen=True)
class Pending:
    """An array that is not made until it is written."""

    make: Callable[[], np.ndarray]
    source_bytes: int  # for the progress bar


def write_tensors(
    folder: Path, tensors: Mapping[str, Pending], advance: Callable[[int], object]
) -> dict[str, Any]:
    """Returns the manifest's entries. `advance` is told the source bytes of each that is done."""
    chunked = dict.fromkeys(tensors, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    # After Ctrl-C, leaving the pool waits for the write in flight, so that all can be cleared away.
    with _silence(), ThreadPoolExecutor(1) as waiter:
        arrays = _OneAtATime(advance, waiter)
        registry = ocp.type_handlers.create_type_handler_registry((Pending, arrays))
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=False, use_zarr3=True, use_compression=False, type_handler_registry=registry
        )
        with ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(folder, args=ocp.args.PyTreeSave(dict(tensors), save_args=chunked))
    # Only its presence counts, and it would hold this folder's temporary path.
    (folder / "commit_success.txt").write_text("")
    return arrays.entries


class _Uncopied(np.ndarray):
    """Orbax copies an array in case it changes while it is written. Ours do not."""

    def __deepcopy__(self, memo: object) -> Any:
        return np.asarray(self)


class _OneAtATime(ocp.type_handlers.NumpyHandler):
    """Makes and writes one array at a time. Orbax restores them as ordinary NumPy arrays."""

    def __init__(self, advance: Callable[[int], object], waiter: Executor) -> None:
        super().__init__()
        self.entries: dict[str, Any] = {}
        self._advance, self._waiter = advance, waiter

    async def serialize(
        self, values: Sequence[Pending], infos: Sequence[Any], args: Sequence[Any]
    ) -> list[Any]:
        for pending, info, arg in zip(values, infos, args, strict=True):
            await self._write(np.asarray(pending.make(), order="C"), info, arg)
            self._advance(pending.source_bytes)
        return []

    def memory_size(self, values: Sequence[Pending]) -> list[tuple[int, int]]:
        return [(value.source_bytes, value.source_bytes) for value in values]

    async def _write(self, array: np.ndarray, info: Any, arg: Any) -> None:
        for commit in await super().serialize([array.view(_Uncopied)], [info], [arg]):
            await asyncio.wrap_future(self._waiter.submit(commit.result))
        self.entries[info.name] = describe(Path(info.parent_dir, info.name), array)


@contextmanager
def _silence() -> Iterator[None]:
    """Silences Orbax, which warns of features that we leave off, and logs errors it also raises."""
    logger = logging.getLogger("absl")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
