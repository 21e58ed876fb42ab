"""What a user chooses about the data and the training."""

from dataclasses import dataclass

from jaxllm.cli.records import Record
from jaxllm.sampling_params import SamplingParams


@dataclass(frozen=True)
class DataSettings:
    records: list[Record] | None  # None: the model invents prompts
    is_text: bool  # the records are to be learnt as they are, not answered
    num_prompts: int
    max_length: int  # of one example, in tokens
    sampling: SamplingParams  # for the answers


@dataclass(frozen=True)
class TrainingSettings:
    num_heads: int
    num_blocks: int
    own_projections: bool
    epochs: int
    batch_size: int
    learning_rate: float | None
    seed: int
