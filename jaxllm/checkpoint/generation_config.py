"""Reads a checkpoint's end tokens and its default sampling settings."""

import logging
from dataclasses import dataclass
from pathlib import Path

from jaxllm.checkpoint.json_file import read_json
from jaxllm.types.checks import Checks
from jaxllm.types.errors import CheckpointError, RequestError
from jaxllm.types.params import SamplingParams

_log = logging.getLogger(__name__)
_OUR_NAMES = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "repetition_penalty": "repetition_penalty",
    "bad_words_ids": "bad_words",
    "stop_strings": "stop",
}
# Settings that are not taken from this file, each with the value at which it does nothing.
_LACKING = {
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "typical_p": 1,
    "suppress_tokens": [],
}


@dataclass(frozen=True)
class GenerationConfig:
    end_token_ids: frozenset[int]
    defaults: SamplingParams


def read_generation_config(folder: Path) -> GenerationConfig:
    """Without `generation_config.json`, the end tokens are those of `config.json`."""
    path = folder / "generation_config.json"
    raw = read_json(path) if path.is_file() else {}
    check = Checks(CheckpointError, f"{folder}: ")
    ends = raw.get("eos_token_id")
    if ends is None:
        ends = read_json(folder / "config.json").get("eos_token_id")
    ends = [] if ends is None else ends if isinstance(ends, list) else [ends]

    settings = {ours: raw[name] for name, ours in _OUR_NAMES.items() if raw.get(name) is not None}
    if raw.get("do_sample") is not None and not check.flag("do_sample", raw["do_sample"]):
        settings["temperature"] = 0
    try:
        defaults = SamplingParams(**settings)
    except RequestError as error:
        raise CheckpointError(f"{path}: {error}") from error
    if settings:
        _log.info("Default sampling settings from %s: %s", path.name, settings)
    for name, neutral in _LACKING.items():
        if raw.get(name) not in (None, neutral):
            _log.warning("%s sets %s=%s, which jaxllm does not apply", path.name, name, raw[name])
    return GenerationConfig(frozenset(check.integer("eos_token_id", i, 0) for i in ends), defaults)
