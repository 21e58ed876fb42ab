"""Formats log-probabilities for completion and chat responses."""

import codecs
from collections.abc import Iterable
from typing import Any

from jaxllm.outputs import CompletionOutput, Logprob
from jaxllm.sampling_params import SamplingParams
from jaxllm.tokenizer.tokenizer import Tokenizer

type Entry = dict[int, Logprob]

_LOWEST = -9999.0  # what OpenAI writes for minus infinity


def for_chat(output: CompletionOutput, num_top: int, tokenizer: Tokenizer | None) -> dict[str, Any]:
    def item(token_id: int, entry: Entry) -> dict[str, Any]:
        return {
            "token": _spelling(token_id, tokenizer),
            "logprob": _finite(entry[token_id]),
            "bytes": list(tokenizer.token_bytes(token_id)) if tokenizer else None,
        }

    content = [
        item(token_id, entry) | {"top_logprobs": [item(i, entry) for i in _top_ids(entry, num_top)]}
        for token_id, entry in zip(output.token_ids, output.logprobs or (), strict=True)
    ]
    return {"content": content}


def for_completion(
    token_ids: list[int],
    entries: Iterable[Entry | None],
    offsets: list[int],
    num_top: int,
    tokenizer: Tokenizer | None,
) -> dict[str, list[Any]]:
    def top(token_id: int, entry: Entry) -> dict[str, float]:
        found: dict[str, float] = {}
        for i in *_top_ids(entry, num_top), token_id:  # of two with one spelling, the likelier wins
            found.setdefault(_spelling(i, tokenizer), _finite(entry[i]))
        return found

    pairs = list(zip(token_ids, entries, strict=True))
    return {
        "tokens": [_spelling(token_id, tokenizer) for token_id in token_ids],
        "token_logprobs": [entry and _finite(entry[token_id]) for token_id, entry in pairs],
        "top_logprobs": [entry and top(token_id, entry) for token_id, entry in pairs],
        "text_offset": offsets,
    }


def by_token_id(entries: Iterable[Entry | None]) -> list[dict[int, Any] | None]:
    def item(value: Logprob) -> dict[str, Any]:
        return {"logprob": _finite(value), "rank": value.rank, "decoded_token": value.decoded_token}

    return [{i: item(value) for i, value in entry.items()} if entry else None for entry in entries]


class Offsets:
    """Computes `text_offset`, the character at which each token begins, as tokens arrive."""

    def __init__(self, tokenizer: Tokenizer | None, params: SamplingParams, start: int = 0) -> None:
        self._tokenizer = tokenizer if params.detokenize else None
        self._hidden = hidden_tokens(tokenizer, params)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._count = start

    def of(self, token_ids: list[int]) -> list[int]:
        offsets = []
        for token_id in token_ids:
            offsets.append(self._count)
            if self._tokenizer and token_id not in self._hidden:
                self._count += len(self._decoder.decode(self._tokenizer.token_bytes(token_id)))
        return offsets


def hidden_tokens(tokenizer: Tokenizer | None, params: SamplingParams) -> set[int]:
    special = tokenizer.special_spellings if tokenizer and params.skip_special_tokens else ()
    return set(special).difference(params.keep_special_tokens or ())


def _top_ids(entry: Entry, count: int) -> list[int]:
    return sorted(entry, key=lambda token_id: entry[token_id].rank)[:count]


def _finite(value: Logprob) -> float:
    return max(value.logprob, _LOWEST)


def _spelling(token_id: int, tokenizer: Tokenizer | None) -> str:
    if tokenizer is None or token_id >= tokenizer.num_ids:
        return f"token_id:{token_id}"
    data = tokenizer.token_bytes(token_id)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
