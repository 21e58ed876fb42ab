"""Reads `adapter_config.json`. A setting that would change the output is honoured or refused."""

import math
import reprlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex  # type: ignore[import-untyped]

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError
from jaxllm.models.config import ModelConfig

PREFIX = "base_model.model."  # of the tensors' names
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
        "target_parameters",
        *("bias", "init_lora_weights"),
        "fan_in_fan_out",  # it changes the shape of neither A nor B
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
class Targets:
    """The modules that an adapter targets. A string is a pattern for a module's whole name, and a
    tuple lists the ends of names."""

    included: str | tuple[str, ...]
    excluded: str | tuple[str, ...]
    layers: frozenset[int]  # empty for all
    parameters: tuple[str, ...]  # the ends of names, which is how PEFT targets fused experts

    def selects_parameter(self, name: str) -> bool:
        return _is_among("target_parameters", self.parameters, name)

    def selects(self, module: str, layer: int | None, is_linear: bool = True) -> bool:
        if _is_among("exclude_modules", self.excluded, module):
            return False
        if isinstance(self.included, str) and self.included.lower() == "all-linear":
            return is_linear
        # PEFT filters by layer neither a pattern's matches nor a name that is given in full.
        is_filtered = not isinstance(self.included, str) and module not in self.included
        if is_filtered and self.layers and layer not in self.layers:
            return False
        return _is_among("target_modules", self.included, module)


class Pair(NamedTuple):
    a: str  # tensor names
    b: str
    rank: int
    scale: float


@dataclass(frozen=True)
class LoraSettings:
    """A LoRA's settings. A `module` is a full name, such as `model.layers.0.mlp.up_proj`."""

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

    def pair(self, module: str, target: str) -> Pair:
        """Names a module's factors. `target` is its name, or its parameter's, as PEFT saw it."""
        a, b = (f"{PREFIX}{module}.lora_{factor}.weight" for factor in "AB")
        return Pair(a, b, *self.rank_and_scale(target))


def peft_name(module: str, given_names: Mapping[str, str]) -> str:
    """Returns a module's name as the adapter spelled it, before `ModelConfig.renamed`."""
    given = given_names.get(f"{PREFIX}{module}.lora_A.weight", module)
    return given.removeprefix(PREFIX).removesuffix(".lora_A.weight")


def read_kind(raw: dict[str, Any]) -> str:
    """Returns the `peft_type`, and refuses any field that asks for more than the engine does."""
    kind = _check.choice("peft_type", raw.get("peft_type"), _KNOWN)
    if raw.get("task_type") == "SEQ_CLS":
        raise CheckpointError(
            "task_type SEQ_CLS is not supported, since such an adapter brings its own score head; "
            "merge it into the classifier with PEFT's merge_and_unload()"
        )
    if raw.get("task_type") not in (None, "CAUSAL_LM", "FEATURE_EXTRACTION"):
        _check.refuse("task_type", "CAUSAL_LM, FEATURE_EXTRACTION or null", raw["task_type"])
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


_DEFAULT_MODULES = ("q_proj", "v_proj")  # PEFT's choice for each of the families
_MATCH_SECONDS = 1.0
_MAX_REPEATS = 10_000


def read_targets(raw: dict[str, Any]) -> Targets:
    def names(field: str, default: tuple[str, ...]) -> str | tuple[str, ...]:
        value = default if raw.get(field) is None else raw[field]
        if isinstance(value, str):
            return value
        if not isinstance(value, list | tuple) or not all(isinstance(n, str) for n in value):
            _check.refuse(field, "a pattern or a list of names", value)
        return tuple(value)

    # It says where a name holds its layer's number, and these models have just one such place.
    names("layers_pattern", ())
    layers = [] if raw.get("layers_to_transform") is None else raw["layers_to_transform"]
    layers = layers if isinstance(layers, list) else [layers]
    if isinstance(parameters := names("target_parameters", ()), str):
        _check.refuse("target_parameters", "a list of names", parameters)
    return Targets(
        parameters=parameters,
        included=names("target_modules", () if parameters else _DEFAULT_MODULES),
        excluded=names("exclude_modules", ()),
        layers=frozenset(_check.integer("each of layers_to_transform", n, 0) for n in layers),
    )


def by_pattern[T](field: str, values: Mapping[str, T], module: str, default: T) -> T:
    """Returns the value of the first pattern that matches the whole name, or all after a dot."""
    for pattern, value in values.items():
        if _matches(field, pattern, module, before=r"(.*\.)?"):
            return value
    return values.get(module, default)


def _is_among(field: str, names: str | tuple[str, ...], module: str) -> bool:
    if isinstance(names, str):
        return _matches(field, names, module)
    return any(f".{module}".endswith(f".{name}") for name in names)


def _matches(field: str, pattern: str, module: str, before: str = "") -> bool:
    # `re` cannot be stopped, and would hold up every thread for as long as a pattern backtracks.
    whole = f"{before}({pattern})" if before else pattern
    try:
        # The timeout does not cover compiling, which writes out counted repeats.
        counts = regex.findall(r"\{([0-9]+)", "".join(pattern.split()))
        if math.prod(int(count) or 1 for count in counts) > _MAX_REPEATS:
            raise ValueError("its repeat counts are too large")
        return regex.fullmatch(whole, module, timeout=_MATCH_SECONDS, concurrent=True) is not None
    except Exception as error:  # a malformed pattern raises errors of several kinds
        raise CheckpointError(
            f"{field} has the unusable pattern {reprlib.repr(pattern)}: {error}"
        ) from error
