"""What a request asks of the sampler."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxllm.checks import Checks
from jaxllm.errors import RequestError

MAX_LOGPROBS = 20
MAX_CHOICES = 1024
MAX_BEAM_WIDTH = 64
MAX_STOPS = 256  # entries, and tokens in one; the engine's thread checks each at every token
GRAMMAR_FIELDS = ("json_schema", "regex", "choice", "grammar")
TOKEN_ID_FIELDS = ("stop_token_ids", "keep_special_tokens")
_BANNED_ID_FIELDS = ("suppress_tokens", "begin_suppress_tokens")  # may lie past the vocabulary
COLDEST = 1e-5  # below this temperature, sampling is the arg-max anyway
_check = Checks(RequestError)

# Each field's lowest and highest value. Those of biases and penalties keep float32 logits finite.
MAX_BIAS = 1e20
_NUMBERS = {
    "temperature": (0, None),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "top_p_decay": (0, 1),
    "top_p_min": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
    "presence_penalty": (-1e6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
    "length_penalty": (-16, 16),
}
_INTEGERS = {
    "top_k": (-1, None),
    "min_tokens": (0, None),
    "min_total_tokens": (0, None),
    "n": (1, MAX_CHOICES),
    "beam_width": (1, MAX_BEAM_WIDTH),
}
_OPTIONAL_INTEGERS = {
    "max_tokens": (0, None),
    "seed": (-(2**63), 2**64 - 1),
    "top_p_reset_id": (0, None),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}
_FLAGS = (
    *("ignore_eos", "early_stopping", "return_context_logits", "return_generation_logits"),
    *("skip_special_tokens", "include_stop_str_in_output", "detokenize"),
)

type Phrase = str | Sequence[int]  # text, or token ids


def setting[T](default: T, description: str, flag_type: object = None) -> T:
    """A field that is also a command-line flag, of `flag_type` if not of the field's own."""
    return field(default=default, metadata={"help": description, "flag_type": flag_type})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Settings of one request. A field that is left out is neutral.

    They apply in this order: bias, penalties, bans and grammar, temperature, top-k, top-p, min-p.
    """

    max_tokens: int | None = setting(
        None, "Most tokens to generate. Default: fill the context, or 256 in `jaxllm medusa`."
    )
    min_tokens: int = setting(0, "No end token or stop counts before this many tokens.")
    min_total_tokens: int = setting(0, "The same, counting the prompt. --min-tokens overrides it.")
    temperature: float = setting(1.0, "0 is greedy.")
    top_k: int = setting(0, "Keep the k likeliest tokens. 0 or -1 keeps all.")
    top_p: float = setting(1.0, "Keep the fewest tokens whose probabilities add up to p.")
    min_p: float = setting(0.0, "Drop tokens less likely than this share of the likeliest.")
    top_p_decay: float = setting(1.0, "Multiply top-p by this after each token.")
    top_p_min: float = setting(1e-6, "Where the decay of top-p ends.")
    top_p_reset_id: int | None = setting(None, "This token restores the first top-p.")
    seed: int | None = setting(None, "Makes sampling repeatable.")
    n: int = setting(1, "Number of independent outputs.")

    repetition_penalty: float = setting(1.0, "Above 1, tokens that have occurred get less likely.")
    presence_penalty: float = setting(0.0, "Subtracted once from a generated token's logit.")
    frequency_penalty: float = setting(0.0, "Subtracted for each time a token was generated.")
    penalty_rule: str = setting("openai", "openai, or tensorrt_llm, which counts the prompt too.")
    logit_bias: Mapping[int, float] | None = setting(None, 'Added to logits: {"42": -5}.', str)
    bad_words: str | Sequence[Phrase] | None = setting((), "Never write this.", list[str])
    suppress_tokens: Sequence[int] | None = setting((), "Never write this token.", list[int])
    begin_suppress_tokens: Sequence[int] | None = setting((), "Never begin with it.", list[int])

    stop: str | Sequence[Phrase] | None = setting((), "End at this text.", list[str])
    stop_token_ids: Sequence[int] | None = setting((), "End at this token.", list[int])
    ignore_eos: bool = setting(False, "Go on past the model's end tokens.")

    json_schema: Any = setting(None, "Write JSON that fits this schema.", str)
    regex: str | None = setting(None, "Write text that matches this pattern.")
    choice: Sequence[str] | None = setting(None, "Write one of these.", list[str])
    grammar: str | None = setting(None, "Write text that fits this Lark grammar.")

    beam_width: int = setting(1, "Above 1, search with this many beams rather than sample.")
    length_penalty: float = setting(0.0, "A beam's score is over its length to this power.")
    early_stopping: bool = setting(False, "End the search once that many beams have ended.")

    logprobs: int | None = setting(None, "Log-probabilities of each token and this many others.")
    prompt_logprobs: int | None = setting(None, "The same for the prompt's tokens.")
    logprobs_mode: str = setting("raw", "raw; processed, after temperature; or top_k, after that.")
    return_context_logits: bool = setting(False, "Logits at each position of the prompt.")
    return_generation_logits: bool = setting(False, "Logits that each token was drawn from.")
    skip_special_tokens: bool = setting(True, "Leave special tokens out of the text.")
    keep_special_tokens: Sequence[int] | None = setting((), "Keep this special token.", list[int])
    include_stop_str_in_output: bool = setting(False, "Keep the matched stop in the text.")
    detokenize: bool = setting(True, "Produce text as well as token ids.")

    def __post_init__(self) -> None:
        for name, value in _plain_values(self).items():
            object.__setattr__(self, name, value)
        if "" in (self.stop or ()):
            raise RequestError.about("stop", "must not hold an empty string")
        sizes = (len(stop) for stop in self.stop or () if not isinstance(stop, str))
        if max([len(self.stop or ()), *sizes]) > MAX_STOPS:
            raise RequestError.about(
                "stop", f"may have {MAX_STOPS} entries, each of {MAX_STOPS} ids at most"
            )
        if stop_strings(self) and not self.detokenize:
            raise RequestError.about("stop", "is matched in the text, so it needs detokenize=True")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            _check.refuse("min_tokens", f"at most max_tokens={self.max_tokens}", self.min_tokens)
        if 1 < self.beam_width < self.n:
            _check.refuse("n", f"at most beam_width={self.beam_width}", self.n)
        if len(given := [name for name in GRAMMAR_FIELDS if getattr(self, name) is not None]) > 1:
            raise RequestError.about(" and ".join(given), "exclude each other")


def is_greedy(params: SamplingParams) -> bool:
    return params.temperature < COLDEST or params.top_k == 1 or params.top_p == 0


def num_outputs(params: SamplingParams) -> int:
    """Samples, or the beams of a search."""
    return max(params.n, params.beam_width)


def stop_strings(params: SamplingParams) -> list[str]:
    return [stop for stop in params.stop or () if isinstance(stop, str)]


def _plain_values(params: SamplingParams) -> dict[str, object]:
    """Checked copies, so that nothing the caller does later reaches a request."""
    given = vars(params)
    plain: dict[str, object] = {name: _check.flag(name, given[name]) for name in _FLAGS}
    plain |= {name: _check.number(name, given[name], *ends) for name, ends in _NUMBERS.items()}
    for name, ends in (_INTEGERS | _OPTIONAL_INTEGERS).items():
        if name in _INTEGERS or given[name] is not None:
            plain[name] = _check.integer(name, given[name], *ends)
    _check.choice("penalty_rule", params.penalty_rule, ("openai", "tensorrt_llm"))
    _check.choice("logprobs_mode", params.logprobs_mode, ("raw", "processed", "top_k"))
    plain |= {name: _token_ids(name, given[name]) for name in TOKEN_ID_FIELDS + _BANNED_ID_FIELDS}
    plain |= {name: _phrases(name, given[name]) for name in ("stop", "bad_words")}
    if params.logit_bias is not None:
        plain["logit_bias"] = _bias(params.logit_bias)
    if params.json_schema is not None:
        plain["json_schema"] = _schema_text(params.json_schema)
    for name in "regex", "grammar":
        if given[name] is not None:
            _check.text(name, given[name])
    if params.choice is not None:
        plain["choice"] = tuple(_check.text("choice", c) for c in _listed("choice", params.choice))
        if not plain["choice"]:
            _check.refuse("choice", "a list of at least one string", params.choice)
    return plain


def _listed(name: str, values: Any) -> list[object]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if values is None:
        return []
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | dict):
        _check.refuse(name, "a list", values)
    return list(values)


def _token_ids(name: str, values: object) -> tuple[int, ...]:
    return tuple(_check.integer(name, value, 0) for value in _listed(name, values))


def _phrases(name: str, values: object) -> tuple[Phrase, ...]:
    def phrase(value: object) -> Phrase:
        if isinstance(value, str):
            return _check.text(name, value)
        if not isinstance(value, Iterable) or not (ids := _token_ids(name, value)):
            _check.refuse(f"each entry of {name}", "a string or a list of token ids", value)
        return ids

    return tuple(map(phrase, [values] if isinstance(values, str) else _listed(name, values)))


def _bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        _check.refuse("logit_bias", "a dict from token ids to numbers", bias)
    plain = {}
    for key, value in bias.items():
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 20  # JSON's keys
        token_id = _check.integer("a key of logit_bias", int(key) if is_digits else key, 0)
        is_ban = isinstance(value, float | np.floating) and value == -math.inf
        name = f"logit_bias[{token_id}]"
        plain[token_id] = -math.inf if is_ban else _check.number(name, value, -MAX_BIAS, MAX_BIAS)
    return plain


def _schema_text(schema: Any) -> str:
    try:
        if hasattr(schema, "model_json_schema"):  # a Pydantic model, whose defaults may be infinite
            schema = json.loads(json.dumps(schema.model_json_schema()), parse_constant=str)
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        text = json.dumps(parsed, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError.about("json_schema", f"is not JSON: {error}") from error
    if not isinstance(parsed, dict | bool):
        _check.refuse("json_schema", "a JSON object", schema)
    return text
