"""How a linear layer's weight is quantised, free of any file format's spelling."""

from dataclasses import dataclass
from typing import Literal

KINDS = ("fp8", "int8", "int4")
# vLLM's names for checkpoints that are quantised already. Such a checkpoint names its own format.
STORED_FORMATS = (
    "awq",
    "awq_marlin",
    "gptq",
    "gptq_marlin",
    "compressed-tensors",
    "modelopt",
    "mxfp4",
)


@dataclass(frozen=True)
class Scheme:
    kind: str  # one of `KINDS`, or "mxfp4" for experts that were published so
    group_size: int = 0  # consecutive inputs that share a scale; 0: all of them
    # Whether FP8 quantises its inputs too, by a scale for each token, or by a stored one.
    activations: Literal["dynamic", "static"] | None = None
    is_reordered: bool = False  # its groups are consecutive only after sorting the inputs

    @property
    def in_words(self) -> str:
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        order = " with desc_act" if self.is_reordered else ""
        scales = " with static input scales" if self.activations == "static" else ""
        return self.kind + groups + order + scales
