"""Finds the adapters that requests name, and keeps those last used in the host's memory."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import DTypeLike

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError, RequestError
from jaxllm.lora.adapter import Lora, SoftPrompt
from jaxllm.lora.load import ADAPTER_FILES, CONFIG_FILE, read_adapter
from jaxllm.models.config import ModelConfig
from jaxllm.scheduler.request import PackedLora
from jaxllm.weights import hub
from jaxllm.weights.formats.file_version import Stamp, Version, stamp
from jaxllm.weights.source import Source


class _Entry[Packed](NamedTuple):
    stamps: dict[Path, Stamp]
    adapter: Packed | SoftPrompt


class AdapterStore[Packed: (Lora, PackedLora)]:
    """Caches adapters for any thread. Neither a download nor a read delays one that is cached.

    A LoRA is kept, and counted against `max_bytes`, only in the form that `pack` gives it.
    """

    def __init__(
        self,
        config: ModelConfig,
        dtype: DTypeLike,
        max_rank: int,
        pack: Callable[[Lora], Packed],
        max_bytes: int = 4 * 2**30,
    ) -> None:
        self._config, self._dtype = config, np.dtype(dtype)
        self._max_rank = max_rank
        self._pack: Callable[[Lora], Packed] = pack
        self._snapshots: dict[str, Path] = {}  # by hub id
        # The newest stays whatever its size: the request that named it holds it anyway.
        self._entries: LRUCache[Path, _Entry[Packed]] = LRUCache(
            max_bytes, lambda entry: min(_num_bytes(entry.adapter), max_bytes)
        )
        self._entries_lock = threading.Lock()
        self._reading_lock = threading.Lock()

    def get(self, name: object) -> Packed | SoftPrompt:
        """Returns the adapter of a PEFT folder or hub id: the same object while its files are."""
        text = Checks(RequestError).path("adapter", name)
        try:
            folder = self._find(text, may_be_id=isinstance(name, str))
            if adapter := self._cached(folder):
                return adapter
            with self._reading_lock:
                return self._cached(folder) or self._read(folder)
        except (CheckpointError, OSError) as error:
            raise RequestError.about("adapter", f"{text!r:.300}: {error!s:.2000}") from error

    def _find(self, name: str, *, may_be_id: bool) -> Path:
        # A hub id keeps its first commit, so that it means one thing for the engine's whole life.
        if (snapshot := self._snapshots.get(name)) and snapshot.is_dir():
            return snapshot
        try:
            path = Path(name).expanduser()
        except (RuntimeError, ValueError) as error:
            raise CheckpointError(f"it is not a usable path: {error}") from error
        if path.is_dir():
            return path.absolute()
        if path.exists():
            raise CheckpointError(f"it is a file; give the folder that holds {CONFIG_FILE}")
        if not may_be_id or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise CheckpointError("the folder does not exist")
        source = Source(hub.fetch_folder(name, None, [CONFIG_FILE]), name)
        if not (source.folder / CONFIG_FILE).is_file():
            raise CheckpointError(f"its repository has no {CONFIG_FILE}")
        source.weight_files(ADAPTER_FILES)
        return self._snapshots.setdefault(name, source.folder)

    def _cached(self, folder: Path) -> Packed | SoftPrompt | None:
        stamps = {path: each for path in _files(folder) if (each := stamp(path))}
        with self._entries_lock:
            entry = self._entries.get(folder)
        return entry.adapter if entry and entry.stamps == stamps else None

    def _read(self, folder: Path) -> Packed | SoftPrompt:
        version = Version(_files(folder))
        with version.unchanged():
            stored = read_adapter(folder, self._config, self._dtype, self._max_rank)
        adapter = self._pack(stored) if isinstance(stored, Lora) else stored
        with self._entries_lock:
            self._entries[folder] = _Entry(version.stamps, adapter)
        return adapter


def _files(folder: Path) -> list[Path]:
    return [folder / file for file in (CONFIG_FILE, *ADAPTER_FILES)]


def _num_bytes(adapter: Lora | PackedLora | SoftPrompt) -> int:
    if isinstance(adapter, SoftPrompt):
        return adapter.embeddings.nbytes
    pairs = adapter.factors.values() if isinstance(adapter, Lora) else adapter.factors
    return sum(a.nbytes + b.nbytes for a, b in pairs)
