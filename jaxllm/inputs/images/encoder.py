"""Loads and compiles the vision tower, which encodes images."""

import logging
from typing import Any

import jax
import numpy as np

from jaxllm.inputs.images.preprocessing import read_preprocessing
from jaxllm.inputs.images.reader import ImageReader
from jaxllm.inputs.images.tiles import Tiler
from jaxllm.jax_settings import WITH_CUBLAS, own_settings
from jaxllm.layers.sharding import Placement, make_mesh
from jaxllm.models.idefics3 import VisionTower
from jaxllm.tokenizer.tokenizer import Tokenizer
from jaxllm.weights.dummy import randomize
from jaxllm.weights.load import Checkpoint, fill

_log = logging.getLogger(__name__)


@own_settings()
def open_images(
    checkpoint: Checkpoint,
    placement: Placement,
    tokenizer: Tokenizer | None,
    dummy: bool,
) -> tuple[ImageReader, VisionTower] | tuple[None, None]:
    """Loads the vision tower, but compiles nothing. Returns `None`s for a text-only model."""
    source, config = checkpoint.source, checkpoint.config
    if (vision := config.vision) is None:
        return None, None
    if tokenizer is None:
        _log.warning("Images will be refused: their layout needs a tokenizer, and there is none")
        return None, None
    tiler = Tiler(vision, read_preprocessing(source.folder, vision), tokenizer)
    # It runs beside the engine's thread. Two programs with collectives could reach the devices in
    # different orders, and wait for each other for ever.
    device = placement.mesh.local_devices[0]
    tower = VisionTower(vision, config.hidden_size, Placement(placement.dtype, make_mesh([device])))
    if dummy:
        randomize(tower)
    else:
        fill(tower.weight_map(), checkpoint.tower_tensors(tower))
    return ImageReader(tiler, _TowerProgram(tower), config.hidden_size), tower


def tower_working_bytes(tower: VisionTower) -> int:
    """Returns the GPU memory that encoding a tile takes, which may happen while a step runs."""
    if not _is_on_gpu(tower):
        return 0
    report: Any = _compile(tower).memory_analysis()
    return report.temp_size_in_bytes + report.output_size_in_bytes


def _compile(tower: VisionTower) -> jax.stages.Compiled:
    size = tower.config.tile_size
    lowered = jax.jit(VisionTower.__call__).lower(tower, np.zeros((3, size, size), np.float32))
    return lowered.compile(WITH_CUBLAS if _is_on_gpu(tower) else None)


def _is_on_gpu(tower: VisionTower) -> bool:
    return Placement.of(tower.positions).mesh.devices.flat[0].platform == "gpu"


class _TowerProgram:
    """Encodes one tile a call, so images of all sizes share one program and its working memory."""

    def __init__(self, tower: VisionTower) -> None:
        self._tower = tower
        self._compiled: jax.stages.Compiled | None = None

    @own_settings()
    def __call__(self, tile: np.ndarray) -> np.ndarray:
        # Kept compiled, since `jit` would trace again for a thread whose JAX settings differ.
        if self._compiled is None:
            _log.info("Compiling the vision tower and reading the first image")
            self._compiled = _compile(self._tower)
        return np.asarray(self._compiled(self._tower, tile)).astype(np.float32)
