"""Cuts an image into Idefics3's tiles, and spells out the ids that stand for them in a prompt."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError
from jaxllm.inputs.images.preprocessing import PROCESSOR_FILE, Preprocessing
from jaxllm.inputs.images.programs import TowerPrograms
from jaxllm.inputs.images.reader import Cut
from jaxllm.models.idefics3 import VisionConfig, VisionTower
from jaxllm.tokenizer.files import import_from_transformers
from jaxllm.tokenizer.tokenizer import Tokenizer
from jaxllm.weights.formats.json_file import read_json

_ROW, _BORDER = "<image>", "<fake_token_around_image>"
# In `transformers` 5.17, every shorter way to the processor demands torchvision.
_MODULE = "transformers.models.idefics3.image_processing_pil_idefics3"
_DEFAULTS = {
    "size": {"longest_edge": 1456},
    "max_image_size": {"longest_edge": 364},
    "resample": 1,  # Lanczos
    "image_mean": 0.5,
    "image_std": 0.5,
}


class Idefics3Tiler:
    """All tiles have one size, so they share one program and its working memory."""

    token = _ROW

    def __init__(self, config: VisionConfig, folder: Path, tokenizer: Tokenizer) -> None:
        settings = Preprocessing.read(folder, ["Idefics3ImageProcessor"], _DEFAULTS)
        tiling, self.normalize = _read_tiling(settings, config, folder), settings.normalizer()
        ids = tokenizer.encode_rendered(_ROW + _BORDER)[1]
        if (
            len(ids) != 2
            or ids[0] != config.token_id
            or set(ids) - tokenizer.special_spellings.keys()
        ):
            raise CheckpointError(
                f"the tokenizer must have the special tokens {_BORDER} and {_ROW}, the latter "
                f"as image_token_id={config.token_id}"
            )
        self.config, self.token_id, self._tokenizer = config, config.token_id, tokenizer
        self.blank = np.zeros((3, config.tile_size, config.tile_size), np.uint8)
        # Tiles wait for the tower as bytes, in a quarter of the memory.
        as_bytes = {"do_rescale": False, "do_normalize": False, "do_pad": False}
        processor = import_from_transformers("Idefics3ImageProcessorPil", _MODULE)
        self._processor = processor(**tiling, **as_bytes)

    def cut(self, name: str, image: Image.Image) -> Cut:
        """The tiles come row by row, and then the whole image."""
        result = self._processor([image], return_row_col_info=True)
        return Cut(
            self._spell(result["rows"][0][0], result["cols"][0][0]), result["pixel_values"][0]
        )

    def encode(self, run: TowerPrograms, tower: VisionTower, tile: np.ndarray) -> np.ndarray:
        return np.asarray(run(tower, tile)).astype(np.float32)

    def working_bytes(self, run: TowerPrograms, tower: VisionTower, max_tokens: int) -> int:
        return run.working_bytes(tower, jax.ShapeDtypeStruct(self.blank.shape, np.float32))

    def _spell(self, num_rows: int, num_columns: int) -> list[int]:
        """Returns a grid's ids. Special tokens enclose it, so the text around it cannot matter."""

        def tile(label: str) -> str:
            return f"{_BORDER}<{label}>{_ROW * self.config.rows_per_side**2}"

        lines = [
            "".join(tile(f"row_{row + 1}_col_{column + 1}") for column in range(num_columns))
            for row in range(num_rows)
        ]
        grid = "\n".join(lines) + "\n\n" if lines else ""
        return self._tokenizer.encode_rendered(grid + tile("global-img") + _BORDER)[1]


def _read_tiling(settings: Preprocessing, config: VisionConfig, folder: Path) -> dict[str, Any]:
    """Returns the arguments of the image processor in `transformers`."""
    raw, check = settings.raw, settings.check
    processor = read_json(path) if (path := folder / PROCESSOR_FILE).is_file() else {}
    if (length := processor.get("image_seq_len")) not in (None, rows := config.rows_per_side**2):
        wanted = f"{rows}, the rows that config.json gives a tile"
        Checks(CheckpointError, f"{path}: ").refuse("image_seq_len", wanted, length)

    def edge(name: str) -> dict[str, int]:
        size = raw[name] if isinstance(raw[name], dict) else {}
        if [key for key, value in size.items() if value is not None] != ["longest_edge"]:
            check.refuse(name, "an object with only a longest_edge", raw[name])
        return {"longest_edge": check.integer(f"{name}.longest_edge", size["longest_edge"], 1)}

    if (tile := edge("max_image_size"))["longest_edge"] != config.tile_size:
        check.refuse("max_image_size", f"the vision model's image_size, {config.tile_size}", tile)
    return {
        "do_resize": settings.flag("do_resize"),
        "size": edge("size"),
        "resample": settings.resample,
        "do_image_splitting": settings.flag("do_image_splitting"),
        "max_image_size": tile,
    }
