"""Reads `adapter_config.json`. A setting that would change the output is honoured or refused."""

import math
import reprlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxllm.checkpoint.adapter_targets import Targets, by_pattern, read_targets
from jaxllm.types.checks import Checks
from jaxllm.types.errors import CheckpointError
from jaxllm.types.model_config import ModelConfig

_check = Checks(CheckpointError)

# The fields that may be set. Any other must be null, false or empty, so that a variant from a later
# release of PEFT is refused too.
_COMMON = {
    *("peft_type", "task_type", "peft_version", "auto_mapping", "inference_mode"),
    *("base_model_name_or_path", "revision"),
}
_KNOWN = {
    "LORA": {
        *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
        *("bias", "init_lora_weights"),
        "fan_in_fan_out",  # PEFT turns it off for linear layers, which all projections are
        # These matter only in training, or together with a setting that is refused.
        *("lora_dropout", "runtime_config", "merge_weights", "ensure_weight_tying"),
        *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
        *("megatron_core", "qalora_group_size"),
    },
    "PROMPT_TUNING": {
        *("num_virtual_tokens", "token_dim", "num_transformer_submodules"),
        # These matter only in training, or to other kinds of prompt learning.
        *("prompt_tuning_init", "prompt_tuning_init_text", "tokenizer_name_or_path"),
        *("tokenizer_kwargs", "num_attention_heads", "num_layers"),
    },
}
# These start training without altering the model's own weights.
_PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class LoraSettings:
    """A `module` is a projection's full name, such as `model.layers.0.mlp.up_proj`."""

    targets: Targets
    rank: int
    alpha: float
    ranks: Mapping[str, int]  # by pattern
    alphas: Mapping[str, float]
    is_rank_stabilised: bool

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = by_pattern("rank_pattern", self.ranks, module, self.rank)
        alpha = by_pattern("alpha_pattern", self.alphas, module, self.alpha)
        return rank, alpha / (math.sqrt(rank) if self.is_rank_stabilised else rank)


def read_kind(raw: dict[str, Any]) -> str:
    """The `peft_type`, once it is clear that no field asks for more than the engine does."""
    kind = _check.choice("peft_type", raw.get("peft_type"), _KNOWN)
    if raw.get("task_type") not in (None, "CAUSAL_LM"):
        _check.refuse("task_type", "CAUSAL_LM or null", raw["task_type"])
    for name, value in raw.items():
        # An empty object turns a variant on, with its defaults.
        if value not in (None, False, []) and name not in _COMMON | _KNOWN[kind]:
            raise CheckpointError(f"{name!a:.80} is not supported, and is {reprlib.repr(value)}")
    return kind


def read_lora_settings(raw: dict[str, Any]) -> LoraSettings:
    if raw.get("bias") not in (None, "none"):
        _check.refuse("bias", "'none'", raw["bias"])
    init = raw.get("init_lora_weights")
    if (init.lower() if isinstance(init, str) else init) not in _PLAIN_INITS:
        raise CheckpointError(
            f"init_lora_weights={reprlib.repr(init)} is not supported, since such an adapter may "
            "need altered base weights; convert it to a plain LoRA with PEFT's "
            "save_pretrained(path_initial_model_for_weight_conversion=...)"
        )

    def rank(name: str, value: object) -> int:
        return _check.integer(name, value, 1, 2**31)

    def alpha(name: str, value: object) -> float:
        return _check.number(name, value, -sys.float_info.max)

    def patterns(name: str) -> dict[str, object]:
        value = {} if raw.get(name) is None else raw[name]
        return value if isinstance(value, dict) else _check.refuse(name, "an object", value)

    rslora = raw.get("use_rslora")
    return LoraSettings(
        targets=read_targets(raw),
        rank=rank("r", raw.get("r", 8)),
        alpha=alpha("lora_alpha", raw.get("lora_alpha", 8)),
        ranks={k: rank("each of rank_pattern", v) for k, v in patterns("rank_pattern").items()},
        alphas={k: alpha("each of alpha_pattern", v) for k, v in patterns("alpha_pattern").items()},
        is_rank_stabilised=rslora is not None and _check.flag("use_rslora", rslora),
    )


def read_soft_prompt_shape(raw: dict[str, Any], config: ModelConfig) -> tuple[int, int]:
    if raw.get("num_transformer_submodules") not in (None, 1):
        _check.refuse("num_transformer_submodules", "1", raw["num_transformer_submodules"])
    if raw.get("token_dim") not in (None, config.hidden_size):
        raise CheckpointError(
            f"it is for another model: token_dim is {reprlib.repr(raw['token_dim'])}, but this "
            f"model's hidden size is {config.hidden_size}"
        )
    most = config.max_positions - 1
    count = _check.integer("num_virtual_tokens", raw.get("num_virtual_tokens"), 1, most)
    return count, config.hidden_size
