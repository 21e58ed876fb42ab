"""Reads how a checkpoint wants its images resized and scaled."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError
from jaxllm.weights.formats.json_file import read_json

PROCESSOR_FILE = "processor_config.json"


@dataclass(frozen=True)
class Preprocessing:
    """The settings of an image processor in `transformers`."""

    raw: dict[str, Any]
    check: Checks

    @classmethod
    def read(cls, folder: Path, kinds: list[str], defaults: dict[str, Any]) -> Self:
        """`kinds` are the classes that may be named, the usual one first."""
        processor = read_json(path) if (path := folder / PROCESSOR_FILE).is_file() else {}
        # `transformers` 5 nests these settings; before that they had a file of their own.
        if not isinstance(given := processor.get("image_processor"), dict):
            given = read_json(path := folder / "preprocessor_config.json")
        raw = defaults | {name: value for name, value in given.items() if value is not None}
        check = Checks(CheckpointError, f"{path}: ")
        names = [kind + backend for kind in kinds for backend in ("", "Fast", "Pil")]
        check.choice("image_processor_type", raw.get("image_processor_type", kinds[0]), names)
        return cls(raw, check)

    def flag(self, name: str) -> bool:
        return self.check.flag(name, self.raw.get(name, True))

    @property
    def resample(self) -> int:
        return self.check.integer("resample", self.raw["resample"], 0, 5)

    def normalizer(self) -> Callable[[np.ndarray], np.ndarray]:
        """Returns what turns bytes `[3, height, width]` into the tower's input."""
        check, scale = self.check, 1.0
        if self.flag("do_rescale"):
            scale = check.positive("rescale_factor", self.raw.get("rescale_factor", 1 / 255))
        means = [check.number("image_mean", value, 0) for value in self._channels("image_mean", 0)]
        stds = [check.positive("image_std", value) for value in self._channels("image_std", 1)]
        mean, std = np.array([means, stds], np.float32)[..., None, None]
        return lambda tile: ((tile * float(scale)).astype(np.float32) - mean) / std

    def _channels(self, name: str, neutral: float) -> list[Any]:
        values = self.raw[name] if self.flag("do_normalize") else neutral
        if isinstance(values, list) and len(values) != 3:
            self.check.refuse(name, "one number or three", values)
        return values if isinstance(values, list) else [values] * 3
