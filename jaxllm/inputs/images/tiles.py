"""Cuts an image into Idefics3's tiles, and spells out the ids that stand for them in a prompt."""

import numpy as np
from PIL import Image

from jaxllm.errors import CheckpointError
from jaxllm.inputs.images.preprocessing import Preprocessing
from jaxllm.models.idefics3 import VisionConfig
from jaxllm.tokenizer.files import import_from_transformers
from jaxllm.tokenizer.tokenizer import Tokenizer

_ROW, _BORDER = "<image>", "<fake_token_around_image>"
# In `transformers` 5.17, every shorter way to the processor demands torchvision.
_MODULE = "transformers.models.idefics3.image_processing_pil_idefics3"


class Tiler:
    def __init__(self, config: VisionConfig, settings: Preprocessing, tokenizer: Tokenizer) -> None:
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
        self.config = config
        self._tokenizer = tokenizer
        self._scale = settings.scale
        self._mean, self._std = np.array([settings.mean, settings.std], np.float32)[..., None, None]
        # Tiles wait for the tower as bytes, in a quarter of the memory.
        as_bytes = {"do_rescale": False, "do_normalize": False, "do_pad": False}
        processor = import_from_transformers("Idefics3ImageProcessorPil", _MODULE)
        self._processor = processor(**settings.tiling, **as_bytes)

    def cut(self, image: Image.Image) -> tuple[list[int], list[np.ndarray]]:
        """Returns the ids, and uint8 tiles `[3, size, size]`: row by row, then the whole image."""
        result = self._processor([image], return_row_col_info=True)
        return self._spell(result["rows"][0][0], result["cols"][0][0]), result["pixel_values"][0]

    def normalize(self, tile: np.ndarray) -> np.ndarray:
        return ((tile * float(self._scale)).astype(np.float32) - self._mean) / self._std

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
