"""What one request may ask for. The engine allows more, to a program that has it to itself.

`field_limits` bounds each field alone. The functions here bound what several fields make together.
"""

from collections.abc import Sequence, Sized
from typing import Any

from jaxllm.checks import Checks
from jaxllm.errors import RequestError
from jaxllm.sampling_params import TOKEN_ID_FIELDS, SamplingParams, num_outputs

MAX_HEAD_BYTES = 2**16
MIN_READ_RATE = 2**16  # bytes a second, once an answer has filled the socket's buffers
MAX_MESSAGE_LENGTH = 1000  # of an error
MAX_NESTING = 64
TOO_DEEP = f"the limit of {MAX_NESTING} levels"
MAX_FIELDS = 256  # of a request, or its tensors
MAX_RECORDS = 2**16 + 2**12  # in a protocol buffer: a batch's strings, and the rest
MAX_JSON_VALUES = 2**21
MAX_CHAT_VALUES = 2**17  # a template takes far longer over a value than the parser does
MAX_TOKENIZED = 2**18  # or the context's length, if that is more
MAX_PROMPT_TOKENS = 2**21  # of all of a request's prompts, or the context's length
MAX_N = 128
MAX_OUTPUTS = 1024  # of all of a request's prompts
MAX_TOOLS = 128
MAX_STOPS = 64
MAX_PHRASES = 1024  # in any other list of words or ids
MAX_PHRASE_LENGTH = 256
MAX_BATCH_WORDS = MAX_PHRASES * MAX_PHRASE_LENGTH  # characters or ids, in all rows' lists
MAX_BIASES = 2**21  # the engine's thread reads them again for each output
MAX_GUIDES = 16  # different ones in a batch, since each is compiled
MAX_TEMPLATE_WORK = 2**28  # messages times the characters that a template might repeat for each
MAX_TABLE_BYTES = 2**30
MAX_ANSWER_BYTES = 2**30
MAX_HELD_BYTES = 2**32  # of all open requests
MAX_STORED_BYTES = 2**30  # of all stored responses
MAX_STORED_RESPONSES = 2**16
MANY_TOKENS = 256  # more than these in one piece of output are written off the event loop

# Roughly the server's memory for one request, token, log-probability and logit.
REQUEST_BYTES = 2**16
_TOKEN_BYTES = 2**7
_LOGPROB_BYTES = 2**8
_EXPERT_BYTES = 32  # as a number in nested lists, and as JSON
BINARY_LOGIT_BYTES, JSON_LOGIT_BYTES = 2**3, 2**6

_check = Checks(RequestError)


def check_count(name: str, values: Sized, most: int, unit: str = "entries") -> None:
    if len(values) > most:
        raise RequestError.about(name, f"has {len(values)} {unit}, and the limit is {most}")


def check_prompt_tokens(name: str, count: int, context: int) -> None:
    """`count` is the number of tokens in the request's prompts so far."""
    if count > (most := max(MAX_PROMPT_TOKENS, context)):
        raise RequestError.about(name, f"has more than the limit of {most} tokens in all prompts")


def check_params(params: SamplingParams) -> None:
    _check.integer("n", params.n, 1, MAX_N)
    check_phrases("stop", params.stop or (), MAX_STOPS)
    check_phrases("bad_words", params.bad_words or ())
    for name in TOKEN_ID_FIELDS:
        check_count(name, getattr(params, name) or (), MAX_PHRASES)


def check_phrases(name: str, phrases: Sequence[Sized], most: int = MAX_PHRASES) -> None:
    check_count(name, phrases, most)
    for at, phrase in enumerate(phrases):
        check_count(f"{name}[{at}]", phrase, MAX_PHRASE_LENGTH, "characters or ids")


def table_bytes(prompts: list[dict[str, Any]], vocab_size: int, hidden_size: int) -> int:
    """Returns the memory that prompt tables take, with a copy of a row for each id of it."""
    with_table = (each for each in prompts if each.get("prompt_table") is not None)
    rows = sum(i >= vocab_size for each in with_table for i in each["prompt_token_ids"])
    if rows > (most := MAX_TABLE_BYTES // (4 * hidden_size)):
        raise RequestError.about("prompt_table", f"is named by {rows} ids, and the limit is {most}")
    return rows * 4 * hidden_size


def bytes_to_hold(
    prompts: list[tuple[int, SamplingParams]],
    context: int,
    logits_row_bytes: int,
    experts_per_token: int,
) -> int:
    """Estimates a request's memory in the server, from each prompt's length and settings.

    It refuses a request whose response could be too large.
    """
    tokens = held = gradual = 0
    for length, params in prompts:
        most = context if params.max_tokens is None else params.max_tokens
        generated = num_outputs(params) * max(0, min(most, context - length))
        rows = params.return_context_logits * length + params.return_generation_logits * generated
        tokens += length * _TOKEN_BYTES
        held += rows * logits_row_bytes
        if params.return_routed_experts:
            held += (num_outputs(params) * length + generated) * experts_per_token * _EXPERT_BYTES
        if params.prompt_logprobs is not None:
            copies = num_outputs(params)  # each may echo them
            held += copies * length * (params.prompt_logprobs + 1) * _LOGPROB_BYTES
        if params.logprobs is not None:  # the KV pool bounds how many of these arise at a time
            gradual += generated * (params.logprobs + 1) * _LOGPROB_BYTES
    if held + gradual > MAX_ANSWER_BYTES:
        raise RequestError.about(
            "return_routed_experts"
            if any(params.return_routed_experts for _, params in prompts)
            else "logprobs, return_context_logits and return_generation_logits",
            f"could take {(held + gradual) / 2**30:.1f} GiB, and the limit is "
            f"{MAX_ANSWER_BYTES / 2**30:.0f}; ask for fewer tokens or outputs",
        )
    return tokens + held
