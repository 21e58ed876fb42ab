"""Turns a prompt's images into ids, and into the rows that replace those ids' embeddings."""

import hashlib
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from cachetools import LRUCache
from PIL import Image

from jaxllm.errors import CLOSED, EngineError, PromptTooLongError, RequestError
from jaxllm.inputs.images.files import read_image

_CACHE_TOKENS = 2**15


class Cut(NamedTuple):
    """An image as a family's tower takes it."""

    ids: list[int]  # that stand for it in a prompt
    tiles: list[np.ndarray]  # uint8 `[3, height, width]`, which the tower reads one by one
    grid: tuple[int, int] = (0, 0)  # the rows and columns of its embeddings, for M-RoPE


class Tiler(Protocol):
    """Prepares images as one family wants them."""

    token_id: int  # holds an embedding's place in a prompt
    token: str  # its spelling
    blank: np.ndarray  # a tile of a usual size

    def cut(self, name: str, image: Image.Image) -> Cut: ...

    def normalize(self, tile: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class _Picture:
    """An image's ids, with either its tiles or the embeddings that the tower made of them."""

    ids: list[int]
    tiles: list[np.ndarray]
    grid: tuple[int, int]
    rows: np.ndarray | None = None


class ImageReader:
    """Encodes and caches images. It is thread-safe, and the tower runs on the caller's thread."""

    def __init__(
        self, tiler: Tiler, run_tower: Callable[[np.ndarray], np.ndarray], row_size: int
    ) -> None:
        self.token_id = tiler.token_id
        self._tiler, self._run_tower, self._row_size = tiler, run_tower, row_size
        self._cache = LRUCache[bytes, _Picture](_CACHE_TOKENS, lambda picture: len(picture.ids))
        self._cache_lock, self._tower_lock = threading.Lock(), threading.Lock()

    def expand(
        self,
        token_ids: list[int],
        images: object,
        max_tokens: int,
        num_soft_tokens: int = 0,
        cache_salt: str | None = None,
    ) -> tuple[list[int], np.ndarray, list[tuple[int, int]]]:
        """Expands images to their ids. Each has one `token_id` in `token_ids`, or all its ids.

        Returns the ids in full, a float32 row for each `token_id` in them, and each image's grid.
        Whatever is refused is refused before the tower runs. `max_tokens` is what the context has
        left after a soft prompt and one token of output. Only prompts with one `cache_salt` share
        cached rows.
        """
        listed = list(images) if isinstance(images, list | tuple) else [images]
        pictures: dict[bytes, _Picture] = {}
        salt = hashlib.sha256(repr(cache_salt).encode()).digest()
        keys, expanded, done = [], [], 0  # `token_ids[:done]` has gone into `expanded`
        for index, value in enumerate(listed):
            name = f"images[{index}]"
            try:
                at = token_ids.index(self.token_id, done)
            except ValueError:
                raise RequestError.about(
                    name,
                    f"has no place: the prompt needs one {self._tiler.token} for each of its "
                    f"{len(listed)} image(s), and has {index}",
                ) from None
            keys.append(self._open(name, value, salt, pictures))
            ids = pictures[keys[-1]].ids
            start = at - ids.index(self.token_id)
            is_expanded = start >= done and token_ids[start : start + len(ids)] == ids
            expanded += token_ids[done : start if is_expanded else at] + ids
            done = start + len(ids) if is_expanded else at + 1
            # Image by image, so that the context bounds the tiles that are held.
            if (length := len(expanded) + len(token_ids) - done) > max_tokens:
                raise PromptTooLongError.because(
                    name,
                    f"takes {len(ids)} tokens and brings the prompt to {length}, but "
                    f"max_model_len has room for {max_tokens}",
                    num_soft_tokens + max_tokens + 1,
                )
        if spare := token_ids[done:].count(self.token_id):
            raise RequestError.about(
                f"images[{len(listed)}]",
                f"is missing: {spare} {self._tiler.token} of the prompt are left over. "
                "It needs one for each image, or just the ids that the model's processor gives",
            )
        rows = {key: self._rows(key, picture) for key, picture in pictures.items()}
        none = np.empty((0, self._row_size), np.float32)
        joined = np.concatenate([none, *(rows[key] for key in keys)], dtype=np.float32)
        return expanded + token_ids[done:], joined, [pictures[key].grid for key in keys]

    def warm_up(self) -> None:
        with self._tower_lock:
            self._run_tower(self._tiler.normalize(self._tiler.blank))

    def close(self) -> None:
        """Lets go of the tower."""
        self._run_tower = _refuse

    def _open(
        self, name: str, value: object, salt: bytes, pictures: dict[bytes, _Picture]
    ) -> bytes:
        """Adds the image to `pictures`, and returns its key there."""
        image = read_image(name, value)
        key = salt + f"{image.size}".encode() + hashlib.sha256(image.tobytes()).digest()
        if key not in pictures:
            pictures[key] = self._recall(key) or _Picture(*self._tiler.cut(name, image))
        return key

    def _rows(self, key: bytes, picture: _Picture) -> np.ndarray:
        if picture.rows is not None:
            return picture.rows
        with self._tower_lock:
            picture = self._recall(key) or picture  # another thread may have read it meanwhile
            if picture.rows is not None:
                return picture.rows
            tiles = map(self._tiler.normalize, picture.tiles)
            rows = np.concatenate([self._run_tower(tile) for tile in tiles])
            self._remember(key, _Picture(picture.ids, [], picture.grid, rows))
            return rows

    def _recall(self, key: bytes) -> _Picture | None:
        with self._cache_lock:
            return self._cache.get(key)

    def _remember(self, key: bytes, picture: _Picture) -> None:
        with self._cache_lock, suppress(ValueError):  # it is larger than the whole cache
            self._cache[key] = picture


def _refuse(tile: np.ndarray) -> np.ndarray:
    raise EngineError(CLOSED)
