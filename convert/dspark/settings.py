"""What a user chooses about the drafter and its training."""

import math
from dataclasses import dataclass, replace
from typing import Self

# Colder answers loop, and then the drafter learns little but to copy.
ANSWER_TEMPERATURE = 0.75


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """None stands for a default that depends on the model."""

    num_layers: int | None
    markov_rank: int | None
    num_draft_tokens: int
    epochs: int
    batch_size: int
    learning_rate: float | None
    seed: int

    def with_defaults(self, hidden_size: int, vocab_size: int) -> Self:
        layers, rank = (5, 256) if hidden_size >= 2048 else (3 if hidden_size >= 1024 else 2, 128)
        return replace(
            self,
            num_layers=self.num_layers or layers,
            markov_rank=self.markov_rank or min(rank, vocab_size),
            learning_rate=self.learning_rate or 0.048 / math.sqrt(hidden_size),
        )
