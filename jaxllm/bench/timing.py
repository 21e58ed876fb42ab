"""Runs a workload, and turns the times at which its tokens arrived into figures."""

import time
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import numpy as np

from jaxllm.bench.bandwidth import Traffic
from jaxllm.errors import ConfigError
from jaxllm.llm import LLM
from jaxllm.sampling_params import SamplingParams


@dataclass(frozen=True)
class Workload:
    """Requests that arrive together. Their prompts are random, and share only `prefix`."""

    num_requests: int
    input_len: int
    output_len: int
    adapters: tuple[str, ...] = ()  # the requests take these in turn
    prefix: tuple[int, ...] = ()  # token ids that start every prompt, and count in `input_len`


@dataclass(frozen=True)
class Figures:
    time_to_first_token_ms: float  # the median request's
    time_per_token_ms: float | None  # None if each output is one token
    tokens_per_second: float  # output tokens of all requests
    tokens_per_step: float  # for one request; above 1 where drafts were accepted
    mean_context: float
    gigabytes_per_second: float  # of the model's weights and KV that a device had to read


def latency(llm: LLM, workload: Workload, params: SamplingParams) -> Figures:
    """Measures the stretch in which every request is decoding, and none is in prefill."""
    preemptions = llm.stats().num_preemptions
    arrivals = _arrivals(llm, workload, params)
    # A launch's tokens arrive together, and count if all of that launch lies in the stretch.
    began = np.maximum.accumulate(np.where(np.diff(arrivals) > 0, arrivals[:, :-1], 0), axis=1)
    steady = (began >= arrivals[:, 0].max()) & (arrivals[:, 1:] <= arrivals[:, -1].min())
    request, token = np.nonzero(steady)
    if not len(token) or llm.stats().num_preemptions > preemptions:
        raise ConfigError(
            f"{workload.num_requests} requests never decoded undisturbed together: raise the "
            "output length or max_num_seqs, or lower the batch size to fit the KV pool"
        )
    gaps = np.diff(arrivals)[request, token]
    seconds, gain = float(gaps.mean()), _tokens_per_step(llm, gaps)
    contexts = workload.input_len + 1 + token
    traffic = Traffic.of(llm)
    # In the time of one token, each stage of a pipeline runs every batch through its own layers.
    num_stages = llm._engine.spec.limits.num_stages
    num_batches = min(num_stages, workload.num_requests)
    step_bytes = num_batches * traffic.weight_bytes.in_step(workload.num_requests / num_batches)
    step_bytes += traffic.kv_bytes(contexts).mean() * workload.num_requests
    step_bytes /= num_stages
    return Figures(
        time_to_first_token_ms=1e3 * float(np.median(arrivals[:, 0])),
        time_per_token_ms=1e3 * seconds,
        tokens_per_second=workload.num_requests / seconds,
        tokens_per_step=gain,
        mean_context=float(contexts.mean()),
        gigabytes_per_second=float(step_bytes) / (seconds * gain) / 1e9,
    )


def throughput(llm: LLM, workload: Workload, params: SamplingParams) -> Figures:
    """Measures the whole run, prefill and queueing included."""
    steps = llm.stats().num_steps
    arrivals = _arrivals(llm, workload, params)
    steps, seconds = llm.stats().num_steps - steps, float(arrivals.max())
    contexts = workload.input_len + np.arange(workload.output_len)
    traffic = Traffic.of(llm)
    gain = _tokens_per_step(llm, np.diff(arrivals, prepend=0))
    kv_bytes = traffic.kv_bytes(contexts).sum() * workload.num_requests / gain
    weight_bytes = traffic.weight_bytes.in_step(
        workload.num_requests * contexts[-1] / max(1, steps)
    )
    read = (steps * weight_bytes + kv_bytes) / len(llm._engine.replicas.threads)
    read /= llm._engine.spec.limits.num_stages
    return Figures(
        time_to_first_token_ms=1e3 * float(np.median(arrivals[:, 0])),
        time_per_token_ms=1e3 * float(np.diff(arrivals).mean()) if len(contexts) > 1 else None,
        tokens_per_second=arrivals.size / seconds,
        tokens_per_step=gain,
        mean_context=float(contexts.mean()),
        gigabytes_per_second=float(read) / seconds / 1e9,
    )


def _tokens_per_step(llm: LLM, gaps: np.ndarray) -> float:
    """With a drafter, the tokens that arrive together are those of one step."""
    has_drafts = len(llm._engine.spec.tree) > 1
    return gaps.size / max(1, int(np.count_nonzero(gaps))) if has_drafts else 1.0


def _arrivals(llm: LLM, workload: Workload, params: SamplingParams) -> np.ndarray:
    """Runs a workload. Returns `[requests, output_len]`: seconds from the call to each token."""
    spec = llm._engine.spec
    if workload.input_len + workload.output_len > spec.limits.max_model_len:
        raise ConfigError(
            f"{workload.input_len} input and {workload.output_len} output tokens are more than "
            f"max_model_len={spec.limits.max_model_len}"
        )
    shape = workload.num_requests, workload.input_len - len(workload.prefix)
    ids = np.random.default_rng().integers(spec.config.vocab_size, size=shape).tolist()
    pairs = zip(([*workload.prefix, *own] for own in ids), cycle(workload.adapters or [None]))
    prompts = [{"prompt_token_ids": each, "adapter": adapter} for each, adapter in pairs]
    params = replace(
        params, max_tokens=workload.output_len, n=1, ignore_eos=True, stop=(), stop_token_ids=()
    )
    log: list[Any] = []  # flat and sorted later, since this loop takes time from the engine's
    started = time.perf_counter()
    for delta in llm.stream(prompts, params):
        log += delta.request_id, time.perf_counter(), len(delta.outputs[0].token_ids)
    request_ids, times, counts = log[::3], np.array(log[1::3]) - started, np.array(log[2::3])
    if counts.sum() < workload.num_requests * workload.output_len:
        raise ConfigError("an output was cut short: max_model_len must hold an adapter's rows too")
    rows = {request_id: row for row, request_id in enumerate(dict.fromkeys(request_ids))}
    order = np.argsort([rows[request_id] for request_id in request_ids], kind="stable")
    return np.repeat(times[order], counts[order]).reshape(workload.num_requests, -1)
