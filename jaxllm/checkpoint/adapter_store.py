"""Finds the adapters that requests name, and keeps those last used in the host's memory."""

import threading
import time
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxllm.checkpoint import hub
from jaxllm.checkpoint.adapter_folder import ADAPTER_FILES, CONFIG_FILE, read_adapter
from jaxllm.checkpoint.source import Source
from jaxllm.types.adapters import Lora, SoftPrompt
from jaxllm.types.checks import Checks
from jaxllm.types.errors import CheckpointError, RequestError
from jaxllm.types.model_config import ModelConfig


class _Stamp(NamedTuple):
    file: str
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # unlike the time of modification, no copying tool can preserve it


class _Entry(NamedTuple):
    stamps: list[_Stamp]
    adapter: Lora | SoftPrompt
    num_bytes: int


class AdapterStore:
    """Any thread may call `get`. Neither a download nor a read delays an adapter that is cached."""

    def __init__(
        self, config: ModelConfig, dtype: DTypeLike, max_rank: int, max_bytes: int = 4 * 2**30
    ) -> None:
        self._config, self._dtype = config, np.dtype(dtype)
        self._max_rank, self._max_bytes = max_rank, max_bytes
        self._snapshots: dict[str, Path] = {}  # by hub id
        self._entries: OrderedDict[Path, _Entry] = OrderedDict()  # least recently used first
        self._entries_lock = threading.Lock()
        self._reading_lock = threading.Lock()

    def get(self, name: object) -> Lora | SoftPrompt:
        """`name` is a PEFT folder or a hub id. The object is the same while its files are."""
        text = Checks(RequestError).path("adapter", name)
        try:
            folder = self._find(text, may_be_id=isinstance(name, str))
            if adapter := self._cached(folder):
                return adapter
            with self._reading_lock:
                return self._cached(folder) or self._read(folder)
        except (CheckpointError, OSError) as error:
            raise RequestError(f"adapter {text!r:.300}: {error!s:.2000}") from error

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

    def _cached(self, folder: Path) -> Lora | SoftPrompt | None:
        stamps = _stamps(folder)
        with self._entries_lock:
            entry = self._entries.get(folder)
            if entry is None or entry.stamps != stamps:
                return None
            self._entries.move_to_end(folder)
            return entry.adapter

    def _read(self, folder: Path) -> Lora | SoftPrompt:
        stamps = _stamps(folder)
        _outwait_clock_tick(stamps)
        adapter = read_adapter(folder, self._config, self._dtype, self._max_rank)
        if _stamps(folder) != stamps:
            raise CheckpointError("its files changed while they were read; try again")
        with self._entries_lock:
            self._entries[folder] = _Entry(stamps, adapter, _num_bytes(adapter))
            self._entries.move_to_end(folder)
            excess = sum(entry.num_bytes for entry in self._entries.values()) - self._max_bytes
            # The newest stays whatever its size: the request that named it holds it anyway.
            while excess > 0 and len(self._entries) > 1:
                excess -= self._entries.popitem(last=False)[1].num_bytes
        return adapter


def _stamps(folder: Path) -> list[_Stamp]:
    stamps = []
    for file in CONFIG_FILE, *ADAPTER_FILES:
        try:
            stat = (folder / file).stat()
        except FileNotFoundError:
            continue
        stamps.append(_Stamp(file, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return stamps


def _outwait_clock_tick(stamps: list[_Stamp]) -> None:
    """Two writes within one tick of the file system's clock leave equal stamps. Once the tick of
    the last write is over, any further one shows."""
    newest_ns = max((stamp.changed_ns for stamp in stamps), default=0)
    tick = 0.02 if newest_ns % 10**9 else 2.0  # some file systems keep only whole seconds
    age = (time.time_ns() - newest_ns) / 1e9
    if abs(age) < tick:
        time.sleep(tick - age)


def _num_bytes(adapter: Lora | SoftPrompt) -> int:
    if isinstance(adapter, SoftPrompt):
        return adapter.embeddings.nbytes
    return sum(a.nbytes + b.nbytes for a, b in adapter.factors.values())
