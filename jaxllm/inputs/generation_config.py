"""Reads a checkpoint's end tokens and its default sampling settings."""

import logging
import math
import re
import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError, RequestError
from jaxllm.sampling_params import SamplingParams
from jaxllm.weights.formats.json_file import read_json

_log = logging.getLogger(__name__)
_OUR_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "min_length": "min_total_tokens",
    "repetition_penalty": "repetition_penalty",
    "bad_words_ids": "bad_words",
    "suppress_tokens": "suppress_tokens",
    "begin_suppress_tokens": "begin_suppress_tokens",
    "stop_strings": "stop",
}
# Keys that cannot change which tokens are sampled. Those of beams count only with `num_beams`.
_HARMLESS = re.compile(
    r"_.*|.*_version|(bos|pad|decoder_start)_token_id|chat_format|trust_remote_code|output_.*"
    r"|return_dict_in_generate|.*cache.*|.*compile.*|low_memory|prefill_chunk_size"
    r"|continuous_batching_config|renormalize_logits|remove_invalid_values"
    r"|.*assistant.*|target_lookbehind|prompt_lookup_num_tokens|max_matching_ngram_size"
    r"|speculation_type|use_mtp|length_penalty|early_stopping"
)
# Most keys do nothing at null, 0, false or []. These do nothing at 1.
_NEUTRAL_AT_ONE = (
    *("num_beams", "num_beam_groups", "num_return_sequences", "typical_p"),
    *("encoder_repetition_penalty", "guidance_scale"),
)


@dataclass(frozen=True)
class GenerationConfig:
    end_token_ids: frozenset[int]
    defaults: SamplingParams


def read_generation_config(folder: Path) -> GenerationConfig:
    """Reads `generation_config.json`. Without one, the end tokens are those of `config.json`."""
    path = folder / "generation_config.json"
    left = read_json(path) if path.is_file() else {}  # the keys that are not applied yet
    left = {name: value for name, value in left.items() if value is not None}
    config = read_json(file) if (file := folder / "config.json").is_file() else {}
    check = Checks(CheckpointError, f"{folder}: ")
    ends = left.pop("eos_token_id", config.get("eos_token_id"))
    ends = [] if ends is None else ends if isinstance(ends, list) else [ends]

    if left.get("min_length") == -1:  # `transformers` reads that as no limit
        del left["min_length"]
    settings = {ours: left.pop(name) for name, ours in _OUR_NAMES.items() if name in left}
    if not check.flag("do_sample", left.pop("do_sample", True)):
        settings["temperature"] = 0
    if "max_tokens" in settings or _is_whole_context(left.get("max_length"), config):
        left.pop("max_length", None)
    try:
        defaults = SamplingParams(**settings)
        if biases := _sequence_biases(left):
            settings["logit_bias"] = {ids[0]: b for ids, b in biases.items() if len(ids) == 1}
            settings["bad_words"] = [*(defaults.bad_words or ()), *(i for i in biases if i[1:])]
            defaults = SamplingParams(**settings)
    except RequestError as error:
        raise CheckpointError(f"{path}: {error}") from error
    if settings:
        _log.info("Default sampling settings from %s: %s", path.name, settings)
    for name, value in left.items():
        if not (_HARMLESS.fullmatch(name) or _is_neutral(name, value)):
            shown = reprlib.repr(value)
            _log.warning("%s sets %s=%s, which jaxllm does not apply", path.name, name, shown)
    return GenerationConfig(frozenset(check.integer("eos_token_id", i, 0) for i in ends), defaults)


def _is_neutral(name: str, value: object) -> bool:
    if name in _NEUTRAL_AT_ONE:
        return value == 1
    return not value and not name.endswith("_token_id")


def _is_whole_context(max_length: object, config: dict[str, Any]) -> bool:
    context = config.get("max_position_embeddings")
    return isinstance(max_length, int) and isinstance(context, int) and max_length >= context


def _sequence_biases(left: dict[str, Any]) -> dict[tuple[int, ...], float]:
    """Takes the entries of `sequence_bias` that can be applied: biases of one token, and bans."""
    if not isinstance(entries := left.get("sequence_bias"), list):
        return {}
    biases, left["sequence_bias"] = {}, []
    for entry in entries:
        match entry:
            case [[int(), *later] as ids, int(bias) | float(bias)] if (
                not later or bias == -math.inf
            ) and all(isinstance(i, int) for i in later):
                biases[tuple(ids)] = bias
            case _:
                left["sequence_bias"].append(entry)
    return biases
