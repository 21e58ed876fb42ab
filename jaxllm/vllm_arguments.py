"""Reads the arguments of a vLLM script that are not our own.

Each is ignored because it cannot change an answer, translated, or refused with what to use instead.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from jaxllm.fields import as_schema_text

# Converting EBNF takes time in proportion to the product of these two.
MAX_EBNF_LENGTH, MAX_EBNF_RULES = 2**15, 2**8


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """vLLM's form of the grammar fields of `SamplingParams`. Set one of the first five."""

    json: Any = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # Lark or EBNF
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


class _Unsupported(NamedTuple):
    advice: str
    neutral: tuple[object, ...] = ()  # values that change nothing, beside None


class _Table(NamedTuple):
    ignored: tuple[str, ...]
    unsupported: Mapping[str, _Unsupported]

    def sift(self, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Returns the arguments that are not in this table, and a line for each that is refused."""
        problems = [
            f"{name} is not supported: {entry.advice}"
            for name, value in given.items()
            if (entry := self.unsupported.get(name))
            and not any(type(value) is type(n) and value == n for n in (None, *entry.neutral))
        ]
        known = {*self.ignored, *self.unsupported}
        return {name: value for name, value in given.items() if name not in known}, problems


_EDIT = "edit that file in a copy of the model's folder"
_BY_METHOD = "call generate(), embed() or classify(), whichever the checkpoint is for"
_LAST_TOKEN = "the last token is pooled, and PoolingParams has the other settings"
ENGINE_ARGUMENTS = _Table(
    ignored=(
        *("enforce_eager", "trust_remote_code", "disable_log_stats", "enable_lora"),
        *("enable_sleep_mode", "enable_chunked_prefill", "async_scheduling", "swap_space"),
        *("compilation_config", "max_seq_len_to_capture", "distributed_executor_backend"),
        *("disable_custom_all_reduce", "disable_cascade_attn", "attention_backend"),
        *("max_cpu_loras", "max_logprobs", "limit_mm_per_prompt", "mm_processor_cache_gb"),
        *("use_tqdm_on_load", "guided_decoding_backend", "scheduling_policy"),
    ),
    unsupported={
        "cpu_offload_gb": _Unsupported("use quantization or tensor_parallel_size", (0, 0.0)),
        "kv_cache_memory_bytes": _Unsupported("use kv_cache_tokens"),
        "speculative_config": _Unsupported(
            "use drafter=DraftModel(path), MTP(), NGram() or Medusa(path)"
        ),
        "logprobs_mode": _Unsupported("set it in SamplingParams", ("raw_logprobs",)),
        "generation_config": _Unsupported("pass SamplingParams with each call", ("auto",)),
        "override_generation_config": _Unsupported("pass SamplingParams with each call", ({},)),
        "hf_overrides": _Unsupported(f"they change config.json, so {_EDIT}", ({},)),
        "mm_processor_kwargs": _Unsupported(
            f"they change preprocessor_config.json, so {_EDIT}", ({},)
        ),
        "chat_template": _Unsupported("pass it to chat()"),
        "tokenizer_mode": _Unsupported("name a tokenizer's folder in tokenizer", ("auto",)),
        "tokenizer_revision": _Unsupported("name a tokenizer's folder in tokenizer"),
        "skip_tokenizer_init": _Unsupported("use SamplingParams(detokenize=False)", (False,)),
        "download_dir": _Unsupported("set $HF_HUB_CACHE"),
        "hf_token": _Unsupported("set $HF_TOKEN"),
        "runner": _Unsupported(_BY_METHOD, ("auto", "generate", "pooling")),
        "task": _Unsupported(_BY_METHOD, ("auto", "generate", "embed", "embedding", "classify")),
        "convert": _Unsupported(_BY_METHOD, ("auto", "none", "embed", "classify")),
        "pooler_config": _Unsupported(_LAST_TOKEN, ({},)),
        "override_pooler_config": _Unsupported(_LAST_TOKEN, ({},)),
        "worker_extension_cls": _Unsupported("call update_weights() directly", ("",)),
    },
)
SAMPLING_ARGUMENTS = _Table(
    ignored=("output_kind", "flat_logprobs", "skip_clone", "skip_reading_prefix_cache"),
    unsupported={
        "best_of": _Unsupported("use n, and rank the outputs by cumulative_logprob", (1,)),
        "use_beam_search": _Unsupported("use beam_width", (False,)),
        "logits_processors": _Unsupported("use logit_bias, bad_words or a grammar", ([],)),
        "extra_args": _Unsupported("there are no custom logits processors", ({},)),
        "logprob_token_ids": _Unsupported("use return_generation_logits"),
        "spaces_between_special_tokens": _Unsupported("use the tokenizer on token_ids", (True,)),
        "guided_decoding": _Unsupported("use structured_outputs"),
    },
)
_STRUCTURED_OUTPUTS = _Table(
    ignored=(),
    unsupported={
        "disable_additional_properties": _Unsupported(
            'put "additionalProperties": false in the schema', (False,)
        ),
        "whitespace_pattern": _Unsupported('put it in the schema, under "x-guidance"'),
        "structural_tag": _Unsupported("use tools with strict: true, or a Lark grammar"),
    },
)
# vLLM's values for our own arguments.
_ENGINE_VALUES: Mapping[str, Mapping[object, object]] = {
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "load_format": {"safetensors": "auto", "pt": "auto"},
    "max_model_len": {-1: None},
    "enable_prefix_caching": {None: True},
}
_check = Checks(RequestError)


def engine_arguments(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns our form of `LLM`'s arguments, and a line for each that is refused."""
    options, problems = ENGINE_ARGUMENTS.sift(given)
    for name, values in _ENGINE_VALUES.items():
        if name in options and isinstance(value := options[name], str | int | None):
            options[name] = values.get(value, value)
    if type(dtype := options.get("dtype")).__module__ == "torch":
        options["dtype"] = str(dtype).removeprefix("torch.")
    return options, problems


def sampling_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns our form of the arguments of `SamplingParams`."""
    if isinstance(best_of := given.get("best_of"), int) and best_of == given.get("n"):
        given = {**given, "best_of": None}
    settings, problems = SAMPLING_ARGUMENTS.sift(given)
    structured = settings.pop("structured_outputs", None)
    if problems:
        raise RequestError("; ".join(problems))
    if structured is not None:
        name, value = grammar_field(structured)
        if settings.get(name) is not None:
            raise RequestError.about(f"structured_outputs and {name}", "exclude each other")
        settings[name] = value
    return settings


def grammar_field(structured: object, where: str = "structured_outputs") -> tuple[str, Any]:
    """Returns the name and value of the field of `SamplingParams` that means the same."""
    given = vars(structured) if isinstance(structured, StructuredOutputsParams) else structured
    if not isinstance(given, Mapping):
        _check.refuse(where, "a StructuredOutputsParams, or an object with its fields", structured)
    for name in given:
        _check.choice(f"{where}: each key", name, [f.name for f in fields(StructuredOutputsParams)])
    kinds, problems = _STRUCTURED_OUTPUTS.sift(given)
    if problems:
        raise RequestError.about(f"{where}:", "; ".join(problems))
    is_compact = _check.flag(
        f"{where}.disable_any_whitespace", kinds.pop("disable_any_whitespace", None) or False
    )
    if _check.flag(f"{where}.json_object", kinds.pop("json_object", None) or False):
        kinds["json_object"] = {"type": "object"}
    if len(chosen := [pair for pair in kinds.items() if pair[1] is not None]) != 1:
        raise RequestError.about(
            where, "needs exactly one of json, regex, choice, grammar and json_object"
        )
    [(kind, value)] = chosen
    if kind == "grammar" and isinstance(value, str):
        return kind, _as_lark(where, value)
    if kind.startswith("json"):
        return "json_schema", _without_spaces(value) if is_compact else value
    return kind, value


# llguidance's own test for this takes quadratic time.
_LARK_START = re.compile(r"^[ \t]*(%llguidance\b|start[ \t]*:)", re.MULTILINE)


def _as_lark(where: str, text: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if "::=" not in text:
        return text
    if len(text) > MAX_EBNF_LENGTH or text.count("::=") > MAX_EBNF_RULES:
        raise RequestError.about(
            where, f"may have {MAX_EBNF_LENGTH} characters and {MAX_EBNF_RULES} rules of EBNF"
        )
    try:
        return text if _LARK_START.search(text) else gbnf_to_lark(text)
    except Exception as error:  # the converter raises plain `Exception`s
        raise RequestError.about(where, f"is not valid EBNF: {error!s:.300}") from None


def _without_spaces(schema: Any) -> Any:
    """Leaves a value that is no schema as it is, for `SamplingParams` to refuse."""
    with suppress(ValueError, TypeError, AttributeError):
        parsed = json.loads(as_schema_text(schema))
        style = {"item_separator": ",", "key_separator": ":"}
        return parsed | {"x-guidance": style | parsed.get("x-guidance", {})}
    return schema
