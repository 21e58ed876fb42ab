"""What a request asks of the sampler."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxllm.types.checks import Checks
from jaxllm.types.errors import RequestError

MAX_LOGPROBS = 20
MAX_CHOICES = 1024
_COLDEST = 1e-5  # below this temperature, sampling is the arg-max anyway
_check = Checks(RequestError)


def setting[T](default: T, description: str) -> T:
    """A field that is also a command-line flag."""
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Settings of one request. A field that is left out is neutral.

    Filters apply in this order: temperature, top-k, top-p, min-p.
    """

    max_tokens: int | None = setting(None, "Most tokens to generate. Default: fill the context.")
    temperature: float = setting(1.0, "0 is greedy.")
    top_k: int = setting(0, "Keep the k likeliest tokens. 0 or -1 keeps all.")
    top_p: float = setting(1.0, "Keep the fewest tokens whose probabilities add up to p.")
    min_p: float = setting(0.0, "Drop tokens less likely than this share of the likeliest.")
    seed: int | None = setting(None, "Makes sampling repeatable.")
    n: int = setting(1, "Number of independent outputs.")
    stop: str | Sequence[str] | None = setting((), "End at this text.")
    stop_token_ids: Sequence[int] | None = setting((), "End at this token.")
    ignore_eos: bool = setting(False, "Go on past the model's end tokens.")
    logprobs: int | None = setting(None, "Log-probabilities of each token and this many others.")
    skip_special_tokens: bool = setting(True, "Leave special tokens out of the text.")
    include_stop_str_in_output: bool = setting(False, "Keep the matched stop in the text.")
    detokenize: bool = setting(True, "Produce text as well as token ids.")

    def __post_init__(self) -> None:
        stops = [self.stop] if isinstance(self.stop, str) else _listed("stop", self.stop)
        stop_ids = _listed("stop_token_ids", self.stop_token_ids)
        checked: dict[str, Any] = {
            "temperature": _check.number("temperature", self.temperature, 0),
            "top_k": _check.integer("top_k", self.top_k, -1),
            "top_p": _check.number("top_p", self.top_p, 0, 1),
            "min_p": _check.number("min_p", self.min_p, 0, 1),
            "n": _check.integer("n", self.n, 1, MAX_CHOICES),
            "stop": tuple(_check.text("stop", stop) for stop in stops),
            "stop_token_ids": tuple(_check.integer("stop_token_ids", i, 0) for i in stop_ids),
        }
        optional = {"max_tokens": (0, None), "seed": (-(2**63), 2**64 - 1)}
        for name, limits in (optional | {"logprobs": (0, MAX_LOGPROBS)}).items():
            if getattr(self, name) is not None:
                checked[name] = _check.integer(name, getattr(self, name), *limits)
        for name in "ignore_eos", "skip_special_tokens", "include_stop_str_in_output", "detokenize":
            checked[name] = _check.flag(name, getattr(self, name))
        for name, value in checked.items():
            object.__setattr__(self, name, value)

        if "" in checked["stop"]:
            raise RequestError("stop must not hold an empty string")
        if self.stop and not self.detokenize:
            raise RequestError("stop is matched in the text, so it needs detokenize=True")


def is_greedy(params: SamplingParams) -> bool:
    return params.temperature < _COLDEST or params.top_k == 1 or params.top_p == 0


def _listed(name: str, values: object) -> list[object]:
    if values is None:
        return []
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | dict):
        _check.refuse(name, "a list", values)
    return list(values)
