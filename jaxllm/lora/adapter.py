"""What a request's adapter adds to the model, as arrays on the host."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Lora:
    """Adds B·A to the weights of some projections."""

    digest: bytes  # SHA-256 over all that shapes its effect: equal contents have equal digests
    # By layer and projection, such as (0, "mlp.up_proj"): A [rank, inputs] and B [outputs, rank],
    # in the engine's dtype and with the scale folded into B. Ranks may differ between entries.
    # The layer is None for a projection outside the decoder layers. Experts have A
    # [experts, rank, inputs] and B [experts, *outputs, rank].
    factors: Mapping[tuple[int | None, str], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True, eq=False)
class SoftPrompt:
    """A prompt-tuning adapter: embeddings that take the positions before the whole prompt."""

    embeddings: np.ndarray  # [virtual tokens, hidden]
