"""What a user chooses about the heads and their training."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingSettings:
    num_heads: int
    num_blocks: int
    own_projections: bool
    epochs: int
    batch_size: int
    learning_rate: float | None
    seed: int
