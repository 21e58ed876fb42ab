"""Reads how a checkpoint wants its images resized, cut and scaled."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError
from jaxllm.models.idefics3 import VisionConfig
from jaxllm.weights.formats.json_file import read_json

_DEFAULTS: dict[str, Any] = {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 1456},
    "max_image_size": {"longest_edge": 364},
    "resample": 1,  # Lanczos
    "rescale_factor": 1 / 255,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_KINDS = [f"Idefics3ImageProcessor{backend}" for backend in ("", "Fast", "Pil")]


@dataclass(frozen=True)
class Preprocessing:
    """A byte of channel c reaches the tower as `(byte * scale - mean[c]) / std[c]`."""

    tiling: dict[str, Any]  # arguments of the image processor in `transformers`
    scale: float
    mean: list[float]
    std: list[float]


def read_preprocessing(folder: Path, config: VisionConfig) -> Preprocessing:
    path = folder / "processor_config.json"
    processor = read_json(path) if path.is_file() else {}
    if (length := processor.get("image_seq_len")) not in (None, rows := config.rows_per_side**2):
        wanted = f"{rows}, the rows that config.json gives a tile"
        Checks(CheckpointError, f"{path}: ").refuse("image_seq_len", wanted, length)
    # `transformers` 5 nests these settings; before that they had a file of their own.
    if not isinstance(given := processor.get("image_processor"), dict):
        given = read_json(path := folder / "preprocessor_config.json")
    raw = _DEFAULTS | {name: value for name, value in given.items() if value is not None}
    check = Checks(CheckpointError, f"{path}: ")
    check.choice("image_processor_type", raw["image_processor_type"], _KINDS)

    def flag(name: str) -> bool:
        return check.flag(name, raw.get(name, True))

    def edge(name: str) -> dict[str, int]:
        size = raw[name] if isinstance(raw[name], dict) else {}
        if [key for key, value in size.items() if value is not None] != ["longest_edge"]:
            check.refuse(name, "an object with only a longest_edge", raw[name])
        return {"longest_edge": check.integer(f"{name}.longest_edge", size["longest_edge"], 1)}

    def channels(name: str, neutral: float) -> list[Any]:
        values = raw[name] if flag("do_normalize") else neutral
        if isinstance(values, list) and len(values) != 3:
            check.refuse(name, "one number or three", values)
        return values if isinstance(values, list) else [values] * 3

    if (tile := edge("max_image_size"))["longest_edge"] != config.tile_size:
        check.refuse("max_image_size", f"the vision model's image_size, {config.tile_size}", tile)
    return Preprocessing(
        tiling={
            "do_resize": flag("do_resize"),
            "size": edge("size"),
            "resample": check.integer("resample", raw["resample"], 0, 5),
            "do_image_splitting": flag("do_image_splitting"),
            "max_image_size": tile,
        },
        scale=check.positive("rescale_factor", raw["rescale_factor"]) if flag("do_rescale") else 1,
        mean=[check.number("image_mean", value, 0) for value in channels("image_mean", 0)],
        std=[check.positive("image_std", value) for value in channels("image_std", 1)],
    )
