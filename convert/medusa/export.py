"""Names trained heads' tensors as other engines expect them."""

from typing import Any

import numpy as np

from jaxllm.models.model import Model
from jaxllm.speculative.medusa.heads import Heads
from jaxllm.speculative.medusa.layout import MEDUSA, VLLM, StoredHeads
from jaxllm.weights.source import HEADS_FILES, WEIGHT_FILES


def in_known_layout(
    heads: Heads, model: Model
) -> tuple[str, dict[str, np.ndarray], dict[str, Any]]:
    """Returns the heads' file name, tensors and config.

    TGI's layout shares the model's projection only for heads of one block. Deeper ones get vLLM's,
    which stores a copy of it.
    """
    shape, vocab_size = heads.shape, model.config.vocab_size
    is_vllm = shape.num_blocks > 1 and not shape.num_projections
    names = StoredHeads(shape, VLLM if is_vllm else MEDUSA, None)
    tensors: dict[str, np.ndarray] = {}
    for index, block in enumerate(heads.blocks):
        for kind, values in ("weight", block.weight), ("bias", block.bias):
            tensors.update(
                zip(names.block_names(index, kind), np.asarray(values[...]), strict=True)
            )
    if heads.projection is not None:
        projections = np.asarray(heads.projection[...])[:, :vocab_size]
        tensors.update(zip(names.projection_names(), projections, strict=True))

    config: dict[str, Any]
    if not is_vllm:
        config = {"medusa_num_heads": shape.num_heads, "medusa_num_layers": shape.num_blocks}
        return HEADS_FILES[0], tensors, config | ({} if shape.num_projections else {"version": "2"})
    tensors[VLLM.projection.format(i=0)] = np.asarray(model.projection)[:vocab_size]
    config = {
        "architectures": ["MedusaModel"],
        "model_type": "medusa",
        "num_heads": shape.num_heads,
        "num_hidden_layers": shape.num_blocks,
        "hidden_size": model.config.hidden_size,
        "vocab_size": vocab_size,
        "medusa_fc_bias": True,
        "original_lm_head": True,
    }
    return WEIGHT_FILES[0], tensors, config
