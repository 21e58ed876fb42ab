"""vLLM's way to name an adapter."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """Stands for its path. Adapters are told apart by their contents, so the rest is unused."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    base_model_name: str | None = None
    load_inplace: bool = False

    def __fspath__(self) -> str:
        return os.fspath(self.lora_path)
