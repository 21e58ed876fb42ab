"""What a config says about some of a model's linear layers."""

from dataclasses import dataclass

from jaxllm.types.quantization import Scheme


@dataclass(frozen=True)
class Rule:
    scheme: Scheme
    pattern: str = ""  # a regular expression for the start of their names
    block_rows: int = 1  # consecutive outputs that share a scale
    is_symmetric: bool = True
    lowers_zeros: bool = False  # GPTQ's first version stores each zero point less one
