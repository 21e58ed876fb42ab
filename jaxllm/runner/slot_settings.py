"""A request's settings as the device needs them: a record in each plan, and tables in its slot."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.sampling.logprobs import Scoring
from jaxllm.sampling.penalties import IN_PROMPT, IS_END, ONCE, Penalties, PenaltyTables
from jaxllm.sampling.sampler import Settings
from jaxllm.sampling_params import COLDEST, is_greedy
from jaxllm.scheduler.plan import NO_ADAPTER, SlotSetup
from jaxllm.scheduler.request import Request

# Each field's type, and the value with which it does nothing.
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
    "is_plain": ("i4", 1),  # the arg-max of the raw logits is all that it needs
}
_NEUTRAL_VALUES = {name: value for name, (_, value) in _FIELDS.items()}
RECORD = np.dtype([(name, kind) for name, (kind, _) in _FIELDS.items()])
NEUTRAL = np.array(tuple(_NEUTRAL_VALUES.values()), RECORD)
_MAX_SCALE = 1e20  # keeps a scaled penalty finite in float32


class RowSettings(NamedTuple):
    sampling: Settings
    penalties: Penalties
    scoring: Scoring
    adapter: jax.Array


def read_records(words: jax.Array) -> RowSettings:
    """From `[rows, words]`, the int32 view of records."""

    def field(name: str) -> jax.Array:
        kind, offset = RECORD.fields[name][:2]  # type: ignore[index]
        columns = words[:, offset // 4 : (offset + kind.itemsize) // 4]
        return lax.bitcast_convert_type(columns, jnp.dtype(kind.base)).reshape(-1, *kind.shape)

    sampling, penalties = (
        Settings(*map(field, Settings._fields)),
        Penalties(*map(field, Penalties._fields)),
    )
    return RowSettings(sampling, penalties, Scoring(*map(field, Scoring._fields)), field("adapter"))


def make_record(setup: SlotSetup, vocab_size: int) -> tuple[Any, ...]:
    request, params = setup.request, setup.request.params
    record = _NEUTRAL_VALUES | {"noise_key": setup.noise_key, "adapter": setup.adapter}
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
        record |= {name: getattr(params, name) for name in ("top_p", "min_p", "top_p_decay")}
        record["top_p_min"] = params.top_p_min
        if params.top_p_reset_id is not None:
            record["top_p_reset_id"] = params.top_p_reset_id
    if needs_tables(request):
        # TensorRT-LLM subtracts these after dividing by the temperature.
        is_scaled = params.penalty_rule == "tensorrt_llm" and params.temperature >= COLDEST
        scale = min(params.temperature, _MAX_SCALE) if is_scaled and request.beam_width == 1 else 1
        record |= {
            "has_tables": 1,
            "repetition": params.repetition_penalty,
            "presence": params.presence_penalty * scale,
            "frequency": params.frequency_penalty * scale,
            "min_length": len(request.prompt.token_ids)
            + min(params.min_tokens, request.max_tokens),
        }
    is_watched = params.logprobs is not None or params.return_generation_logits
    is_processed = record["has_tables"] or request.has_masks
    record["is_plain"] = not (is_watched or is_processed or _samples(request))
    return tuple(record.values())


def needs_tables(request: Request) -> bool:
    params = request.params
    has_penalty = params.repetition_penalty != 1 or params.presence_penalty
    has_bias = params.logit_bias or request.banned_ids or params.min_tokens
    has_decay = params.top_p_decay < 1 and _samples(request)
    return bool(has_penalty or params.frequency_penalty or has_bias or has_decay)


def make_tables(setup: SlotSetup, vocab_size: int) -> PenaltyTables[np.ndarray]:
    """One slot's, from all its tokens, so a sequence that is rebuilt gets what it had."""
    request, params = setup.request, setup.request.params
    ids, prompt_length = np.array(setup.token_ids), len(request.prompt.token_ids)
    marks = np.zeros(vocab_size + 1, np.int32)  # the last is for the rows of a prompt table
    marks[ids[:prompt_length]] = IN_PROMPT
    marks[[*request.end_token_ids, *(params.stop_token_ids or ())]] |= IS_END
    np.add.at(marks, ids[0 if params.penalty_rule == "tensorrt_llm" else prompt_length :], ONCE)

    bias = np.zeros(vocab_size, np.float32)
    if params.logit_bias:
        bias[list(params.logit_bias)] = list(params.logit_bias.values())
    bias[list(request.banned_ids)] = -np.inf
    resets = np.flatnonzero(ids == params.top_p_reset_id) + 1
    decay_start = np.array([resets.max(initial=prompt_length)], np.int32)
    return PenaltyTables(marks[None, :-1], bias[None], decay_start)


def _samples(request: Request) -> bool:
    return request.beam_width == 1 and not is_greedy(request.params)
