"""Prepares images for the tower of Qwen3-VL and Qwen3.5, and gives their tokens positions."""

from pathlib import Path

import jax
import numpy as np
from PIL import Image

from jaxllm.errors import CheckpointError, RequestError
from jaxllm.inputs.images.preprocessing import Preprocessing
from jaxllm.inputs.images.programs import TowerPrograms
from jaxllm.inputs.images.reader import Cut
from jaxllm.models.qwen_vision import Patches, QwenVisionConfig, QwenVisionTower
from jaxllm.tokenizer.files import import_from_transformers
from jaxllm.tokenizer.tokenizer import Tokenizer

_MODULE = "transformers.models.qwen2_vl.image_processing_pil_qwen2_vl"
_DEFAULTS = {
    "size": {"shortest_edge": 56**2, "longest_edge": 28**2 * 1280},  # both count all pixels
    "resample": 3,  # bicubic
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_MOST_PIXELS, _MOST_ELONGATION = 2**26, 200
_FEWEST_ROWS = 64  # that an image is padded to


class QwenTiler:
    """An image is one tile. It is padded to a bucket, so all sizes share a few programs."""

    def __init__(self, config: QwenVisionConfig, folder: Path, tokenizer: Tokenizer) -> None:
        settings = Preprocessing.read(
            folder, ["Qwen2VLImageProcessor", "Qwen3VLImageProcessor"], _DEFAULTS
        )
        raw, check = settings.raw, settings.check
        if not settings.flag("do_resize"):
            check.refuse("do_resize", "true", False)
        sizes = {"patch_size": config.patch_size, "merge_size": config.merge_size}
        for name, size in (sizes | {"temporal_patch_size": config.num_frames}).items():
            if raw.get(name, size) != size:
                check.refuse(name, f"the vision model's, {size}", raw[name])
        if not isinstance(size := raw["size"], dict):
            check.refuse("size", "an object", size)
        least, most = (
            raw.get(name, size.get(name) or size.get(edge))
            for name, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
        )
        self._most = check.integer("size.longest_edge", most, 1, _MOST_PIXELS)
        self._least = check.integer("size.shortest_edge", least, 1, self._most)
        if config.token_id not in tokenizer.special_spellings:
            raise CheckpointError(
                f"the tokenizer has no special token of image_token_id={config.token_id}"
            )
        self.config, self.token_id = config, config.token_id
        self.token = tokenizer.pretrained.convert_ids_to_tokens(config.token_id)
        self.normalize, self._resample = settings.normalizer(), settings.resample
        self._side = config.patch_size * config.merge_size  # of one embedding, in pixels
        self._fit = import_from_transformers("smart_resize", _MODULE)
        self.blank = np.zeros((3, self._side, self._side), np.uint8)

    def cut(self, name: str, image: Image.Image) -> Cut:
        if max(image.size) > _MOST_ELONGATION * min(image.size):
            raise RequestError.about(
                name,
                f"is {image.width} by {image.height} pixels, but one side may be at most "
                f"{_MOST_ELONGATION} times the other",
            )
        height, width = self._fit(image.height, image.width, self._side, self._least, self._most)
        tile = np.asarray(image.resize((width, height), self._resample)).transpose(2, 0, 1)
        rows, columns = height // self._side, width // self._side
        return Cut([self.token_id] * (rows * columns), [tile], (rows, columns))

    def encode(self, run: TowerPrograms, tower: QwenVisionTower, tile: np.ndarray) -> np.ndarray:
        """A row has the embedding, and then the features for DeepStack."""
        size, merge = self.config.patch_size, self.config.merge_size
        rows, columns = (side // self._side for side in tile.shape[1:])
        pixels = tile.reshape(3, rows, merge, size, columns, merge, size).transpose(
            1, 4, 2, 5, 0, 3, 6
        )
        places = np.indices((rows * merge, columns * merge), np.int32)
        places = places.reshape(2, rows, merge, columns, merge).transpose(1, 3, 2, 4, 0)
        padding = 0, (_bucket(rows * columns) - rows * columns) * merge**2
        grid = np.array([rows, columns], np.int32) * merge
        patches = Patches(np.pad(places.reshape(-1, 2), (padding, (0, 0))), grid)

        x = run(
            tower.embedding,
            np.pad(pixels.reshape(-1, 3, size**2), (padding, (0, 0), (0, 0))),
            patches,
        )
        mergers, features = (
            dict(zip(self.config.deepstack_layers, tower.deepstack, strict=True)),
            [],
        )
        for index, layer in enumerate(tower.layers):
            x = run(layer, x, patches).block_until_ready()  # or all layers' results would pile up
            if index in mergers:
                features.append(np.asarray(run(mergers[index], x)))
        parts = np.asarray(run(tower.merger, x)), *features
        return np.hstack([part[: rows * columns] for part in parts])

    def working_bytes(self, run: TowerPrograms, tower: QwenVisionTower, max_tokens: int) -> int:
        config, shape = self.config, jax.ShapeDtypeStruct
        count = _bucket(min(max_tokens, self._most // self._side**2)) * config.merge_size**2
        patches = Patches(np.zeros((count, 2), np.int32), np.zeros(2, np.int32))
        x = shape((count, config.hidden_size), tower.embedding.positions.dtype)
        pixels = shape((count, 3, config.patch_size**2), np.float32)
        calls = (tower.embedding, pixels, patches), (tower.layers[0], x, patches), (tower.merger, x)
        return max(run.working_bytes(*call) for call in calls)


def rope_offsets(length: int, at: np.ndarray, grids: list[tuple[int, int]]) -> np.ndarray:
    """Returns `Prompt.rope_offsets` for a prompt whose images' tokens are `at` these indices.

    From where an image starts, its tokens count time, their row and their column. The text after
    it goes on from the largest of those.
    """
    offsets, done = np.zeros((length + 1, 3), np.int32), 0
    for rows, columns in grids:
        start, index = at[done], np.arange(rows * columns)
        offsets[start:][: len(index)] += (
            np.stack([0 * index, *divmod(index, columns)], 1) - index[:, None]
        )
        offsets[start + len(index) :] += max(rows, columns) - len(index)
        done += len(index)
    return offsets


def _bucket(num_rows: int) -> int:
    """Rounds up to a power of two, or to one and a half times that."""
    step = 1 << max(0, (num_rows - 1).bit_length() - 2)
    return max(_FEWEST_ROWS, num_rows + -num_rows % step)
