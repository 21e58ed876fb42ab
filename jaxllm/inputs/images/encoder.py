"""Loads the vision tower, which encodes images."""

import logging
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from jaxllm.inputs.images.idefics3 import Idefics3Tiler
from jaxllm.inputs.images.programs import TowerPrograms
from jaxllm.inputs.images.qwen import QwenTiler
from jaxllm.inputs.images.reader import ImageReader
from jaxllm.jax_settings import own_settings
from jaxllm.layers.sharding import Placement, make_mesh
from jaxllm.models.config import Tower
from jaxllm.models.idefics3 import VisionConfig
from jaxllm.models.qwen_vision import QwenVisionConfig
from jaxllm.tokenizer.tokenizer import Tokenizer
from jaxllm.weights.dummy import randomize
from jaxllm.weights.load import Checkpoint, fill

_log = logging.getLogger(__name__)


class Images(NamedTuple):
    """A model that reads only text has none of these."""

    reader: ImageReader | None = None
    tower: Tower | None = None
    working_bytes: int = 0  # of a GPU's memory. The tower may run while a step does


@own_settings()
def open_images(
    checkpoint: Checkpoint,
    placement: Placement,
    tokenizer: Tokenizer | None,
    dummy: bool,
    max_tokens: int,
) -> Images:
    """Loads the vision tower. Only on a GPU does it compile anything."""
    source, config = checkpoint.source, checkpoint.config
    if (vision := config.vision) is None:
        return Images()
    if tokenizer is None:
        _log.warning("Images will be refused: their layout needs a tokenizer, and there is none")
        return Images()
    tiler = make_tiler(vision, source.folder, tokenizer)
    # It runs beside the engine's thread. Two programs with collectives could reach the devices in
    # different orders, and wait for each other for ever.
    device = placement.mesh.local_devices[0]
    tower = vision.build(config.hidden_size, Placement(placement.dtype, make_mesh([device])))
    if dummy:
        randomize(tower)
    else:
        fill(tower.weight_map(), checkpoint.tower_tensors(tower))
    run, row_size = TowerPrograms(device), config.hidden_size * (1 + config.num_deepstack_layers)
    reader = ImageReader(tiler, own_settings()(partial(tiler.encode, run, tower)), row_size)
    is_gpu = device.platform == "gpu"
    return Images(reader, tower, tiler.working_bytes(run, tower, max_tokens) if is_gpu else 0)


def make_tiler(config: VisionConfig | QwenVisionConfig, folder: Path, tokenizer: Tokenizer) -> Any:
    if isinstance(config, QwenVisionConfig):
        return QwenTiler(config, folder, tokenizer)
    return Idefics3Tiler(config, folder, tokenizer)
