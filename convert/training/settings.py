"""What a user chooses about the data."""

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

    @property
    def seed(self) -> int:
        """Seeds the split and the training."""
        return (self.sampling.seed or 0) % 2**64
