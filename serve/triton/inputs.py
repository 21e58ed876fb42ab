"""Converts a request's input tensors to prompts and `SamplingParams`, with Triton's defaults."""

from collections import defaultdict
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from jaxllm.checks import Checks
from jaxllm.errors import RequestError, renamed
from jaxllm.sampling_params import GRAMMAR_FIELDS, MAX_BIAS, SamplingParams
from serve import limits
from serve.service import Service
from serve.triton.guided_decoding import GUIDE, TYPE, GuidedDecoding, read_guides
from serve.triton.models import UNSUPPORTED_REPORTS
from serve.triton.request import InferRequest, Tensors

_check = Checks(RequestError)
_MAX_TOP_K = 1024
_UNCOUNTED = ("text_input", "prompt_embedding_table")  # these have limits of their own
# For each field of `SamplingParams` that is copied from a scalar input, the names of that input.
_INPUTS = {
    "max_tokens": ("max_tokens", "request_output_len"),
    "min_tokens": ("min_length", "min_tokens"),
    "seed": ("random_seed", "seed"),
    "top_k": ("top_k", "runtime_top_k"),
    "top_p": ("top_p", "runtime_top_p"),
    "top_p_decay": ("runtime_top_p_decay",),
    "top_p_min": ("runtime_top_p_min",),
    "top_p_reset_id": ("runtime_top_p_reset_ids",),
    "length_penalty": ("length_penalty", "len_penalty"),
    "n": ("num_return_sequences",),
    **{name: (name,) for name in ("temperature", "beam_width", "early_stopping")},
    **{f"{kind}_penalty": (f"{kind}_penalty",) for kind in ("repetition", "presence", "frequency")},
    **{f"return_{kind}_logits": (f"return_{kind}_logits",) for kind in ("context", "generation")},
}
# The inputs that other fields are computed from. This table only names them in errors.
_OTHER_INPUTS = {
    "prompt": ("text_input", "input_ids"),
    "prompt_token_ids": ("text_input", "input_ids"),
    "prompt_table": ("prompt_embedding_table",),
    "stop": ("stop_words", "stop_words_list"),
    "bad_words": ("bad_words", "bad_words_list"),
    "logit_bias": ("embedding_bias", "embedding_bias_weights"),
    "adapter": ("lora_task_id",),
    **dict.fromkeys(GRAMMAR_FIELDS, (TYPE, GUIDE)),
}


class BatchItem(NamedTuple):
    """One request of a batch: a row of each input tensor."""

    prompt: dict[str, Any]
    params: SamplingParams
    num_sequences: int  # that the client wants
    streams: bool
    shows_prompt: bool


def input_names(inference: InferRequest) -> dict[str, str]:
    """Maps our name of each field to the input that gives it in this request."""
    pairs = (_INPUTS | _OTHER_INPUTS).items()
    return {ours: name for ours, names in pairs for name in names if name in inference.inputs}


def read_batch(service: Service, inference: InferRequest) -> list[BatchItem]:
    model, inputs = inference.model, inference.inputs
    if missing := [name for name in model.required if name not in inputs]:
        raise RequestError(f"{', '.join(missing)}: {model.name} requires this input")
    size = len(inputs[model.required[0]])
    for name, tensor in inputs.items():
        if len(tensor) not in (1, size):
            raise RequestError(f"{name} has a batch of {len(tensor)}, but the prompts are {size}")
    _check_batch_size(inputs, size)
    # A tensor that all items share stays one object, so that it is sent to the engine once.
    split = {name: list(t) if len(t) == size else [t[0]] * size for name, t in inputs.items()}
    with renamed(input_names(inference)):
        each = (dict(zip(split, row, strict=True)) for row in zip(*split.values(), strict=True))
        readers = [_BatchItemReader(service, tensors, model.takes_text) for tensors in each]
        grammars = read_guides({reader.guide for reader in readers})
        items, num_tokens = [], 0
        for reader in readers:
            items.append(reader.read(grammars[reader.guide]))
            num_tokens += len(items[-1].prompt["prompt_token_ids"])
            limits.check_prompt_tokens("prompt", num_tokens, service.model.max_model_len)
    if len({item.streams for item in items}) > 1:
        raise RequestError("stream and streaming must be the same for all rows of a batch")
    return items


def _check_batch_size(inputs: Tensors, size: int) -> None:
    """Bounds each input over the whole batch. A broadcast one counts once for each item."""
    for name, tensor in inputs.items():
        is_words = "_words" in name
        count = sum(map(len, tensor.flat)) + tensor.size if tensor.dtype == object else tensor.size
        most = limits.MAX_BATCH_WORDS if is_words else limits.MAX_JSON_VALUES
        if name not in _UNCOUNTED and size > 1 and count * size // len(tensor) > most:
            raise RequestError(f"{name} may have {most} characters or values in all rows together")


class _BatchItemReader:
    def __init__(self, service: Service, tensors: Tensors, takes_text: bool) -> None:
        self._service, self._tensors, self._takes_text = service, tensors, takes_text
        self._vocab_size = service.model.vocab_size
        self.guide: GuidedDecoding = self._scalar(TYPE) or "", self._scalar(GUIDE) or ""

    def read(self, grammar: dict[str, Any]) -> BatchItem:
        settings = self._service.settings
        if self._scalar("beam_search_diversity_rate"):
            raise RequestError("beam_search_diversity_rate other than 0 is not supported")
        for name in filter(self._scalar, UNSUPPORTED_REPORTS):
            raise RequestError(f"{name} other than false is not supported")
        given = {
            ours: v for ours, names in _INPUTS.items() if (v := self._scalar(*names)) is not None
        }
        top_k = _check.integer("top_k", given.get("top_k", 0), 0)
        top_p = given.get("top_p", 0)
        reset_id = given.get("top_p_reset_id", -1)
        given |= {
            "seed": given.get("seed", 0),
            "early_stopping": given.get("early_stopping", True),
            "top_k": min(top_k, _MAX_TOP_K) if top_k or top_p else 1,
            "top_p": top_p or 1,
            "top_p_reset_id": None if reset_id == -1 else reset_id,
            "min_tokens": min(given.get("min_tokens", 1), max(0, given["max_tokens"])),
        }
        params = SamplingParams(
            **given | self._end_settings() | grammar,
            stop=self._words("stop_words") or self._words_list("stop_words_list"),
            bad_words=self._bad_words(),
            logit_bias=self._bias(),
            penalty_rule="tensorrt_llm",
            logprobs=0 if self._scalar("return_log_probs") else None,
            logprobs_mode="top_k" if settings.normalize_log_probs else "processed",
            detokenize=self._takes_text,
        )
        if params.beam_width > 1 and params.temperature not in (0, 1):
            raise RequestError("temperature does not apply to beams here, so it must be 1 or 0")
        streams = bool(self._scalar("stream", "streaming"))
        excludes = self._scalar("exclude_input_in_output")
        shows_prompt = not (settings.exclude_input_in_output if excludes is None else excludes)
        num_sequences = given.get("n", params.beam_width)
        return BatchItem(
            self._prompt(), params, num_sequences, streams, shows_prompt and not streams
        )

    def _scalar(self, *names: str) -> Any:
        """Returns the scalar input that has any of these names, or `None`."""
        values = {self._tensors[name].tolist()[0] for name in names if name in self._tensors}
        if len(values) > 1:
            raise RequestError(f"{' and '.join(names)} are one setting, and must not differ")
        return values.pop() if values else None

    def _prompt(self) -> dict[str, Any]:
        table = self._tensors.get("prompt_embedding_table")
        table = table if table is not None and table.size else None
        if self._takes_text:
            # A text has no ids for the table's rows, so they go before it.
            num_rows = 0 if table is None else len(table)
            count = self._scalar("prompt_vocab_size") if num_rows else None
            count = _check.integer("prompt_vocab_size", count or num_rows, 0, num_rows)
            ids = self._service.encode("text_input", self._scalar("text_input"))
            self._service.check_fits("text_input", count + len(ids))
            ids = [*range(self._vocab_size, self._vocab_size + count), *ids]
        else:
            padded = self._tensors["input_ids"]
            length = _check.integer("input_lengths", self._scalar("input_lengths"), 1, len(padded))
            self._service.check_fits("input_ids", length)
            ids = padded[:length].tolist()
        return {
            "prompt_token_ids": ids,
            "prompt_table": table,
            "adapter": self._adapter(),
            "cache_salt": self._scalar("cache_salt") or None,
        }

    def _adapter(self) -> str | None:
        adapters = self._service.settings.adapters
        if (task := self._scalar("lora_task_id")) is not None and str(task) not in adapters:
            raise RequestError(
                f"lora_task_id {task} is unknown: start with --adapter {task}=FOLDER"
            )
        return None if task is None else adapters[str(task)]

    def _end_settings(self) -> dict[str, Any]:
        if (end_id := self._scalar("end_id")) is None and self._takes_text:
            end_id = self._service.tokenizer("text_input").pretrained.eos_token_id
            if end_id is None:
                return {}  # the model's own end tokens
        end_id = _check.integer(
            "end_id", -1 if end_id is None else end_id, -1, self._vocab_size - 1
        )
        return {"ignore_eos": True, "stop_token_ids": [end_id] if end_id >= 0 else []}

    def _words(self, name: str) -> list[str]:
        words = [word for word in self._tensors.get(name, ()) if word]
        limits.check_phrases(name, words)
        return words

    def _encoded(self, name: str, word: str) -> list[int]:
        return self._service.tokenizer(name).encode(word, add_special_tokens=False)

    def _bad_words(self) -> list[list[int]]:
        encoded = (self._encoded("bad_words", word) for word in self._words("bad_words"))
        return [ids for ids in encoded if ids] or self._words_list("bad_words_list")

    def _words_list(self, name: str) -> list[list[int]]:
        """Reads a `*_words_list` tensor: row 0 has all words' tokens, and row 1 their ends."""
        tokens, offsets = self._tensors[name].tolist() if name in self._tensors else ([], [])
        ends = [0, *(end for end in offsets if end != -1)]
        if ends != sorted(ends) or ends[-1] > len(tokens):
            _check.refuse(f"{name}: row 1", f"rising offsets up to {len(tokens)}, or -1", offsets)
        sequences: list[list[int]] = [
            tokens[start:end] for start, end in pairwise(ends) if start < end
        ]
        limits.check_phrases(name, sequences)
        return sequences

    def _bias(self) -> dict[int, float] | None:
        bias: defaultdict[int, float] = defaultdict(float)
        if len(dense := self._tensors.get("embedding_bias", np.empty(0))):
            if len(dense) != self._vocab_size:
                raise RequestError(
                    f"embedding_bias has {len(dense)} values, not {self._vocab_size}"
                )
            ids = np.flatnonzero(dense)
            bias.update(zip(ids.tolist(), dense[ids].tolist(), strict=True))
        words, weights = (
            self._tensors.get(f"embedding_bias_{k}", ()) for k in ("words", "weights")
        )
        if (self._words("embedding_bias_words") or any(weights)) and len(words) != len(weights):
            raise RequestError("embedding_bias_words and embedding_bias_weights differ in length")
        for word, weight in zip(words, weights, strict=False):
            for token_id in self._encoded("embedding_bias_words", word):
                bias[token_id] += float(weight)
        # Clients ban a token with float32's lowest value, which would overflow in the sum.
        return {i: -np.inf if value < -MAX_BIAS else value for i, value in bias.items()} or None
