"""The sampling settings of a request."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any

from pydantic import BeforeValidator, Discriminator, Field, Tag, WrapValidator

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from jaxllm.fields import (
    Text,
    as_schema_text,
    converted,
    from_numpy,
    one_of,
    setting,
    validate_fields,
)
from jaxllm.vllm_arguments import StructuredOutputsParams as StructuredOutputsParams
from jaxllm.vllm_arguments import sampling_arguments

MAX_LOGPROBS = 20
MAX_BEAM_WIDTH = 64
MAX_STOPS = 256  # entries, and tokens in one; the engine's thread checks each at every token
MAX_BIAS = 1e20  # this and the penalties' bounds keep float32 logits finite
COLDEST = 1e-5  # below this temperature, sampling is the arg-max anyway
GRAMMAR_FIELDS = ("json_schema", "regex", "choice", "grammar")
# These must lie in the vocabulary.
TOKEN_ID_FIELDS = ("stop_token_ids", "keep_special_tokens", "allowed_token_ids")
_check = Checks(RequestError)


def _as_tuple(values: Any, allowed: str = "a list") -> tuple[object, ...]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if values is None:
        return ()
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | dict):
        raise ValueError(allowed)
    return tuple(values)


def _as_bias_dict(bias: object) -> dict[object, object]:
    def as_id(key: object) -> object:  # JSON's keys are strings
        return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key

    if not isinstance(bias, Mapping):
        raise ValueError("a dict from token ids to numbers")
    return {as_id(key): from_numpy(value) for key, value in bias.items()}


def _as_phrase(value: object) -> object:
    return value if isinstance(value, str) else _as_tuple(value, "a string or a list of token ids")


def _as_phrases(values: object) -> object:
    return (values,) if isinstance(values, str) else _as_tuple(values)


def _ban_or_bias(value: object, validate_bias: Callable[[object], float]) -> float:
    return value if isinstance(value, float) and value == -math.inf else validate_bias(value)


# What is stored. Each is a copy, so nothing that the caller does later reaches a request.
_TokenId = Annotated[int, Field(ge=0), BeforeValidator(from_numpy)]
_TokenIds = Annotated[tuple[_TokenId, ...], Field(fail_fast=True)]
_Phrase = Annotated[
    Annotated[Text, Tag("text")] | Annotated[_TokenIds, Field(min_length=1), Tag("ids")],
    Discriminator(lambda phrase: "text" if isinstance(phrase, str) else "ids"),
    BeforeValidator(_as_phrase),
]
_Phrases = Annotated[tuple[_Phrase, ...], Field(fail_fast=True)]
_Choices = Annotated[tuple[Text, ...], Field(min_length=1, fail_fast=True)]
_Bias = Annotated[float, Field(ge=-MAX_BIAS, le=MAX_BIAS), WrapValidator(_ban_or_bias)]
_Biases = Annotated[dict[_TokenId, _Bias], Field(fail_fast=True)]

# What users may give.
TokenIds = Annotated[Sequence[int] | None, converted(_as_tuple, _TokenIds)]
SomeTokenIds = Annotated[
    Sequence[int], converted(_as_tuple, Annotated[_TokenIds, Field(min_length=1)])
]
Phrases = Annotated[str | Sequence[str | Sequence[int]] | None, converted(_as_phrases, _Phrases)]
Choices = Annotated[Sequence[str], converted(_as_tuple, _Choices)]
LogitBias = Annotated[Mapping[int, float], converted(_as_bias_dict, _Biases)]
JsonSchema = Annotated[Any, converted(as_schema_text)]


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Settings of one request. A field that is left out is neutral.

    They apply in this order: bias, penalties, bans and grammar, temperature, top-k, top-p, min-p.
    """

    max_tokens: int | None = setting(
        None, "Most tokens to generate. Default: fill the context, or 256 to train a drafter.", ge=0
    )
    min_tokens: int = setting(0, "No end token or stop counts before this many tokens.", ge=0)
    min_total_tokens: int = setting(
        0, "The same, counting the prompt. --min-tokens overrides it.", ge=0
    )
    truncate_prompt_tokens: int | None = setting(
        None, "Keep this many of the prompt's last tokens. -1 leaves room for --max-tokens.", ge=-1
    )
    temperature: float = setting(1.0, "0 is greedy.", ge=0)
    top_k: int = setting(0, "Keep the k likeliest tokens. 0 or -1 keeps all.", ge=-1)
    top_p: float = setting(
        1.0, "Keep the fewest tokens whose probabilities add up to p.", ge=0, le=1
    )
    min_p: float = setting(
        0.0, "Drop tokens less likely than this share of the likeliest.", ge=0, le=1
    )
    top_p_decay: float = setting(1.0, "Multiply top-p by this after each token.", ge=0, le=1)
    top_p_min: float = setting(1e-6, "Where the decay of top-p ends.", ge=0, le=1)
    top_p_reset_id: int | None = setting(None, "This token restores the first top-p.", ge=0)
    seed: int | None = setting(None, "Makes sampling repeatable.", ge=-(2**63), le=2**64 - 1)
    n: int = setting(1, "Number of independent outputs.", ge=1, le=1024)

    repetition_penalty: float = setting(
        1.0, "Above 1, tokens that have occurred get less likely.", ge=1e-6, le=1e6
    )
    presence_penalty: float = setting(
        0.0, "Subtracted once from a generated token's logit.", ge=-1e6, le=1e6
    )
    frequency_penalty: float = setting(
        0.0, "Subtracted for each time a token was generated.", ge=-1e6, le=1e6
    )
    penalty_rule: Annotated[str, one_of("openai", "tensorrt_llm")] = setting(
        "openai", "openai, or tensorrt_llm, which counts the prompt too."
    )
    logit_bias: LogitBias | None = setting(None, 'Added to logits: {"42": -5}.', str)
    bad_words: Phrases = setting((), "Never write this.", list[str])
    suppress_tokens: TokenIds = setting((), "Never write this token.", list[int])
    allowed_token_ids: SomeTokenIds | None = setting(None, "Write only such tokens.", list[int])
    begin_suppress_tokens: TokenIds = setting((), "Never begin with it.", list[int])

    stop: Phrases = setting((), "End at this text.", list[str])
    stop_token_ids: TokenIds = setting((), "End at this token.", list[int])
    ignore_eos: bool = setting(False, "Go on past the model's end tokens.")

    json_schema: JsonSchema | None = setting(None, "Write JSON that fits this schema.", str)
    regex: Text | None = setting(None, "Write text that matches this pattern.")
    choice: Choices | None = setting(None, "Write one of these.", list[str])
    grammar: Text | None = setting(None, "Write text that fits this Lark grammar.")

    beam_width: int = setting(
        1, "Above 1, search with this many beams rather than sample.", ge=1, le=MAX_BEAM_WIDTH
    )
    length_penalty: float = setting(
        0.0, "A beam's score is over its length to this power.", ge=-16, le=16
    )
    early_stopping: bool = setting(False, "End the search once that many beams have ended.")

    logprobs: int | None = setting(
        None, "Log-probabilities of each token and this many others.", ge=0, le=MAX_LOGPROBS
    )
    prompt_logprobs: int | None = setting(
        None, "The same for the prompt's tokens.", ge=0, le=MAX_LOGPROBS
    )
    logprobs_mode: Annotated[str, one_of("raw", "processed", "top_k")] = setting(
        "raw", "raw; processed, after temperature; or top_k, after that."
    )
    return_context_logits: bool = setting(False, "Logits at each position of the prompt.")
    return_generation_logits: bool = setting(False, "Logits that each token was drawn from.")
    return_routed_experts: bool = setting(False, "The experts that each token went through.")
    skip_special_tokens: bool = setting(True, "Leave special tokens out of the text.")
    keep_special_tokens: TokenIds = setting((), "Keep this special token.", list[int])
    include_stop_str_in_output: bool = setting(False, "Keep the matched stop in the text.")
    detokenize: bool = setting(True, "Produce text as well as token ids.")
    priority: int = setting(0, "Waiting requests start lowest first.", ge=-(2**63), le=2**63 - 1)

    def __post_init__(self) -> None:
        validate_fields(SamplingParams, self, _check)
        self._check_together()

    def clone(self) -> "SamplingParams":
        """Return a copy, which later assignments to this one do not reach."""
        self._check_together()  # assignments are checked only one by one
        vars(cloned := copy.copy(self))["logit_bias"] = copy.copy(self.logit_bias)
        return cloned

    def _check_together(self) -> None:
        if self.truncate_prompt_tokens == 0:
            _check.refuse("truncate_prompt_tokens", "-1, or at least 1", 0)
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


def _accept_vllm_usage(cls: Any) -> None:
    """Lets the frozen dataclass take vLLM's arguments, and assignments, as vLLM's scripts make."""
    own_init = cls.__init__

    @functools.wraps(own_init)
    def init(self: SamplingParams, **given: Any) -> None:
        own_init(self, **sampling_arguments(given))

    def assign(self: SamplingParams, name: str, value: object) -> None:
        changes = sampling_arguments({name: value})
        if type(self) is not cls and name in changes.keys() - {each.name for each in fields(cls)}:
            object.__setattr__(self, name, value)  # a subclass's own attribute
            return
        if unknown := changes.keys() - vars(self).keys():
            raise AttributeError(f"SamplingParams has no field {unknown.pop()}")
        if name == "structured_outputs":  # it takes the place of any other grammar
            changes = dict.fromkeys(GRAMMAR_FIELDS) | changes
        vars(changed := copy.copy(self)).update(changes)
        validate_fields(SamplingParams, changed, _check)
        vars(self).update(vars(changed))

    cls.__init__, cls.__setattr__ = init, assign


_accept_vllm_usage(SamplingParams)


def prompt_limit(params: SamplingParams, context: int) -> int | None:
    """Returns how many of a prompt's last tokens are kept, if it is to be truncated."""
    if params.truncate_prompt_tokens != -1:
        return params.truncate_prompt_tokens
    if (params.max_tokens or 1) >= context:
        raise RequestError.about(
            "truncate_prompt_tokens",
            f"of -1 keeps no prompt, since max_tokens fills the context of {context}",
        )
    return context - (params.max_tokens or 1)


def is_greedy(params: SamplingParams) -> bool:
    return params.temperature < COLDEST or params.top_k == 1 or params.top_p == 0


def num_outputs(params: SamplingParams) -> int:
    """Returns the number of samples, or of beams in a beam search."""
    return max(params.n, params.beam_width)


def stop_strings(params: SamplingParams) -> list[str]:
    return [stop for stop in params.stop or () if isinstance(stop, str)]
