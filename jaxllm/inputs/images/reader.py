"""Turns a prompt's images into ids, and into the rows that replace those ids' embeddings."""

import hashlib
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from cachetools import LRUCache

from jaxllm.errors import CLOSED, EngineError, PromptTooLongError, RequestError
from jaxllm.inputs.images.files import read_image
from jaxllm.inputs.images.tiles import Tiler

_CACHE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class _Picture:
    """An image's ids, with either its tiles or the embeddings that the tower made of them."""

    ids: list[int]
    tiles: list[np.ndarray]
    rows: np.ndarray | None = None


class ImageReader:
    """Encodes and caches images. It is thread-safe, and the tower runs on the caller's thread."""

    def __init__(
        self, tiler: Tiler, run_tower: Callable[[np.ndarray], np.ndarray], row_size: int
    ) -> None:
        self.token_id = tiler.config.token_id
        self._tiler, self._run_tower, self._row_size = tiler, run_tower, row_size
        # A picture has more ids than float32 rows.
        self._cache = LRUCache[bytes, _Picture](_CACHE_BYTES, lambda p: 4 * row_size * len(p.ids))
        self._cache_lock, self._tower_lock = threading.Lock(), threading.Lock()

    def expand(
        self,
        token_ids: list[int],
        images: object,
        max_tokens: int,
        num_soft_tokens: int = 0,
        cache_salt: str | None = None,
    ) -> tuple[list[int], np.ndarray]:
        """Expands images to their ids. Each has one `token_id` in `token_ids`, or all its ids.

        Returns the ids in full, and float32 rows `[count of token_id in them, hidden]`. Whatever
        is refused is refused before the tower runs. `max_tokens` is what the context has left after
        a soft prompt and one token of output. Only prompts with one `cache_salt` share cached rows.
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
                    f"has no place: the prompt needs one <image> for each of its "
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
                f"is missing: {spare} <image> of the prompt are left over. "
                "It needs one for each image, or just the ids that the model's processor gives",
            )
        rows = {key: self._rows(key, picture) for key, picture in pictures.items()}
        none = np.empty((0, self._row_size), np.float32)
        return expanded + token_ids[done:], np.concatenate([none, *(rows[key] for key in keys)])

    def warm_up(self) -> None:
        size = self._tiler.config.tile_size
        with self._tower_lock:
            self._run_tower(np.zeros((3, size, size), np.float32))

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
            pictures[key] = self._recall(key) or _Picture(*self._tiler.cut(image))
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
            self._remember(key, _Picture(picture.ids, [], rows))
            return rows

    def _recall(self, key: bytes) -> _Picture | None:
        with self._cache_lock:
            return self._cache.get(key)

    def _remember(self, key: bytes, picture: _Picture) -> None:
        with self._cache_lock, suppress(ValueError):  # it is larger than the whole cache
            self._cache[key] = picture


def _refuse(tile: np.ndarray) -> np.ndarray:
    raise EngineError(CLOSED)
