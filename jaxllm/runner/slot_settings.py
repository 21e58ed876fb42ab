"""Converts a request's sampling settings to the device's form: a record that goes with every
step's input, and penalty tables that are uploaded to its slot once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.sampling.logprobs import LogprobSettings
from jaxllm.sampling.penalties import IN_PROMPT, IS_END, ONCE, Penalties, PenaltyTables
from jaxllm.sampling.sampler import Settings
from jaxllm.sampling.top_p_decay import TopPDecay, decay_settings, initial_decay_start
from jaxllm.sampling_params import COLDEST, is_greedy
from jaxllm.scheduler.plan import NO_ADAPTER, SlotSetup
from jaxllm.scheduler.request import Request

# The record's fields, each with its type and its neutral value.
_FIELDS: dict[str, tuple[str, Any]] = {
    "temperature": ("f4", 0),
    "top_k": ("i4", 0),
    "top_p": ("f4", 1),
    "min_p": ("f4", 0),
    "noise_key": ("2u4", (0, 0)),
    "has_tables": ("i4", 0),
    "repetition": ("f4", 1),
    "presence": ("f4", 0),
    "frequency": ("f4", 0),
    "min_length": ("i4", 0),
    "top_p_decay": ("f4", 1),
    "top_p_min": ("f4", 0),
    "top_p_reset_id": ("i4", -1),
    "logprobs": ("i4", -1),
    "score_temperature": ("f4", 0),
    "score_top_k": ("i4", 0),
    "adapter": ("i4", NO_ADAPTER),
    "known_length": ("i4", 0),  # when the slot was set up; LongRoPE chooses its factors by it
    "rope_offset": ("i4", 0),  # of the tokens after the prompt
    "has_processors": ("i4", 0),  # see `StepInputs`
    "is_plain": ("i4", 1),  # greedy, with no logits processors or log-probabilities
}
_NEUTRAL_VALUES = {name: value for name, (_, value) in _FIELDS.items()}
RECORD = np.dtype([(name, kind) for name, (kind, _) in _FIELDS.items()])
NEUTRAL = np.array(tuple(_NEUTRAL_VALUES.values()), RECORD)


class RowSettings(NamedTuple):
    sampling: Settings
    penalties: Penalties
    logprob_settings: LogprobSettings
    decay: TopPDecay
    adapter: jax.Array
    known_length: jax.Array
    rope_offset: jax.Array


def read_records(words: jax.Array) -> RowSettings:
    """Unpacks records on the device from their int32 view, `[rows, words]`."""

    def field(name: str) -> jax.Array:
        kind, offset = RECORD.fields[name][:2]  # type: ignore[index]
        columns = words[:, offset // 4 : (offset + kind.itemsize) // 4]
        return lax.bitcast_convert_type(columns, jnp.dtype(kind.base)).reshape(-1, *kind.shape)

    return RowSettings(
        sampling=Settings(*map(field, Settings._fields)),
        penalties=Penalties(*map(field, Penalties._fields)),
        logprob_settings=LogprobSettings(*map(field, LogprobSettings._fields)),
        decay=TopPDecay(*map(field, TopPDecay._fields)),
        adapter=field("adapter"),
        known_length=field("known_length"),
        rope_offset=field("rope_offset"),
    )


def make_record(setup: SlotSetup, vocab_size: int) -> tuple[Any, ...]:
    request, params = setup.request, setup.request.params
    record = _NEUTRAL_VALUES | {"noise_key": setup.noise_key, "adapter": setup.adapter}
    record["known_length"] = len(setup.token_ids)
    if request.prompt.rope_offsets is not None:
        record["rope_offset"] = request.prompt.rope_offsets[-1, 0]
    temperature = min(params.temperature, 1e30)  # stays finite in float32
    top_k = params.top_k if 0 < params.top_k < vocab_size else 0
    if params.logprobs is not None:
        record["logprobs"] = params.logprobs
        if params.logprobs_mode != "raw" and request.beam_width == 1:
            k = top_k if params.logprobs_mode == "top_k" else 0
            record["score_temperature"] = max(temperature, COLDEST)
            record["score_top_k"] = 1 if temperature < COLDEST else k
    if _samples(request):
        record |= {"temperature": temperature, "top_k": top_k}
        record |= {"top_p": params.top_p, "min_p": params.min_p} | decay_settings(params)
    if needs_tables(request):
        record |= {
            "has_tables": 1,
            "repetition": params.repetition_penalty,
            "presence": params.presence_penalty * request.penalty_rule.scale,
            "frequency": params.frequency_penalty * request.penalty_rule.scale,
            "min_length": len(request.prompt.token_ids)
            + min(params.min_tokens, request.max_tokens),
        }
    is_filtered = _samples(request) and (top_k or params.top_p < 1)
    record["has_processors"] = bool(
        is_filtered or record["has_tables"] or record["score_temperature"]
    )
    returns_scores = params.logprobs is not None or params.return_generation_logits
    is_processed = record["has_tables"] or request.has_masks
    record["is_plain"] = not (returns_scores or is_processed or _samples(request))
    return tuple(record.values())


def needs_tables(request: Request) -> bool:
    params = request.params
    has_penalty = params.repetition_penalty != 1 or params.presence_penalty
    has_bias = params.logit_bias or request.banned_ids or params.allowed_token_ids
    has_decay = params.top_p_decay < 1 and _samples(request)
    return bool(
        has_penalty or params.frequency_penalty or params.min_tokens or has_bias or has_decay
    )


def make_tables(setup: SlotSetup, vocab_size: int) -> PenaltyTables[np.ndarray]:
    """Builds one slot's tables from all its tokens, so preemption does not change them."""
    request, params = setup.request, setup.request.params
    ids, prompt_length = np.array(setup.token_ids), len(request.prompt.token_ids)
    marks = np.zeros(vocab_size + 1, np.int32)  # the id `vocab_size` stands for prompt embeddings
    marks[ids[:prompt_length]] = IN_PROMPT
    marks[[*request.end_token_ids, *(params.stop_token_ids or ())]] |= IS_END
    np.add.at(marks, ids[0 if request.penalty_rule.counts_prompt else prompt_length :], ONCE)

    bias = np.zeros(vocab_size, np.float32)
    if params.logit_bias:
        bias[list(params.logit_bias)] = list(params.logit_bias.values())
    if params.allowed_token_ids:
        bias[
            np.isin(np.arange(vocab_size), params.allowed_token_ids, invert=True, kind="table")
        ] = -np.inf
    bias[list(request.banned_ids)] = -np.inf
    decay_start = initial_decay_start(params, setup.token_ids, prompt_length)
    return PenaltyTables(marks[None, :-1], bias[None], decay_start)


def _samples(request: Request) -> bool:
    return request.beam_width == 1 and not is_greedy(request.params)
