"""What the operator chose."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    engine: Mapping[str, Any]  # fields of `EngineOptions`
    sampling: Mapping[str, Any]  # fields of `SamplingParams`: the OpenAI routes' defaults
    warmup: bool | None
    names: tuple[str, ...]  # of the model itself
    adapters: Mapping[str, str]  # from name to folder or hub id

    host: str
    port: int
    grpc_port: int | None
    api_keys: tuple[str, ...]
    trainer_key: str | None  # without one, the trainer's routes do not exist
    allowed_origins: tuple[str, ...]
    enable_prompt_tokens_details: bool

    max_body_bytes: int
    max_queue: int
    client_timeout: float
    stall_timeout: float
    drain_timeout: float

    tool_format: str | None
    reasoning: bool | None
    exclude_input_in_output: bool
    normalize_log_probs: bool
