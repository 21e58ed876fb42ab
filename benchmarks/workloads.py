"""The kinds of work that `benchmarks.speed` times on an engine. Prompts are random tokens."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from jaxllm import LLM, SamplingParams
from jaxllm.bench.bandwidth import Traffic
from jaxllm.bench.timing import Workload, latency, throughput

GREEDY = SamplingParams(temperature=0)
# A random model almost never closes a string by itself, and within one the mask hardly changes.
_FIELDS = {
    "name": {"type": "string", "maxLength": 32},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "guest"]},
    "active": {"type": "boolean"},
}
RECORD = {
    "type": "object",
    "properties": _FIELDS,
    "required": list(_FIELDS),
    "additionalProperties": False,
}


class Skipped(Exception):
    """The work does not apply to this model, or the device has no room for it."""


@dataclass(frozen=True)
class Figure:
    value: float
    bytes_read: float | None = None  # the least that a step must read


class Work:
    """What one row of the table measures."""

    unit: ClassVar[str] = "ms"

    @property
    def title(self) -> str:
        raise NotImplementedError

    @property
    def needs_warmup(self) -> bool:
        """Whether compiling every program at once costs less than an untimed run would."""
        return False

    def measure(self, llm: LLM) -> Figure:
        raise NotImplementedError


@dataclass(frozen=True)
class Step(Work):
    """A decode step. The prompts are as long as makes `context` the mean."""

    batch: int
    context: int = 1024
    output_len: int = 256

    @property
    def title(self) -> str:
        return f"batch {self.batch}" + f", context {self.context}" * (self.context != Step.context)

    @property
    def needs_warmup(self) -> bool:
        return self.batch > 64

    def measure(self, llm: LLM) -> Figure:
        workload = Workload(self.batch, self.context - self.output_len // 2, self.output_len)
        require_room(llm, self.batch, workload.input_len + self.output_len)
        runs = 3 if self.batch * self.context <= 8192 else 1
        ms = median_of(runs, llm, lambda: step_milliseconds(llm, workload))
        return Figure(ms, step_bytes(llm, self.batch, self.context))


@dataclass(frozen=True)
class SharedPrefix(Work):
    """A decode step of requests whose prompts start with the same cached tokens."""

    batch: int = 128
    prefix_len: int = 8192
    own_len: int = 128
    output_len: int = 128

    @property
    def title(self) -> str:
        return f"{self.batch} requests that share {self.prefix_len:,} tokens"

    def measure(self, llm: LLM) -> Figure:
        input_len = self.prefix_len + self.own_len
        require_room(llm, self.batch, input_len + self.output_len, self.prefix_len)
        [prefix] = random_prompts(llm, 1, self.prefix_len)
        llm.generate([[*prefix, 0]], greedy(1), use_tqdm=False)  # puts it in the prefix cache
        workload = Workload(self.batch, input_len, self.output_len, prefix=tuple(prefix))
        ms = median_of(1, llm, lambda: step_milliseconds(llm, workload))
        context = input_len + self.output_len // 2
        return Figure(ms, step_bytes(llm, self.batch, context, self.prefix_len))


@dataclass(frozen=True)
class Beams(Work):
    """A step of one beam search, at the contexts of `Step`."""

    width: int = 4
    context: int = 1024
    output_len: int = 256

    @property
    def title(self) -> str:
        return f"{self.width} beams"

    def measure(self, llm: LLM) -> Figure:
        input_len = self.context - self.output_len // 2
        require_room(llm, self.width, input_len + self.output_len, input_len)

        def seconds(max_tokens: int) -> float:
            params = replace(greedy(max_tokens), beam_width=self.width)
            return generation_seconds(llm, 1, input_len, params)

        def milliseconds() -> float:
            # Beams are not streamed, so the prefill is timed apart and subtracted.
            return 1e3 * (seconds(self.output_len) - seconds(1)) / (self.output_len - 1)

        return Figure(median_of(3, llm, milliseconds))


@dataclass(frozen=True)
class FirstToken(Work):
    """The time from a call on an idle engine to its first token."""

    input_len: int = 128

    @property
    def title(self) -> str:
        return f"first token of a {self.input_len}-token prompt"

    def measure(self, llm: LLM) -> Figure:
        # More tokens follow, so that an engine which holds the first back for them is charged.
        workload = Workload(1, self.input_len, 8)
        require_room(llm, 1, self.input_len + workload.output_len)
        ms = median_of(15, llm, lambda: throughput(llm, workload, GREEDY).time_to_first_token_ms)
        return Figure(ms)


@dataclass(frozen=True)
class Queue(Work):
    """Throughput at full load, with greedy requests that all arrive at once."""

    unit = "tokens/s"
    num_requests: int
    input_len: int
    output_len: int

    @property
    def title(self) -> str:
        return f"{self.input_len}/{self.output_len}"

    @property
    def needs_warmup(self) -> bool:
        return True

    def measure(self, llm: LLM) -> Figure:
        return output_rate(1, llm, self.num_requests, self.input_len, greedy(self.output_len))


@dataclass(frozen=True)
class Rollouts(Work):
    """Several sampled outputs for each prompt, with log-probabilities, as in RL."""

    unit = "tokens/s"
    num_prompts: int = 64
    n: int = 8
    input_len: int = 512
    output_len: int = 512

    @property
    def title(self) -> str:
        return f"rollouts, {self.num_prompts} prompts with n={self.n}"

    def measure(self, llm: LLM) -> Figure:
        require_room(llm, 1, self.input_len + self.output_len)
        params = SamplingParams(n=self.n, max_tokens=self.output_len, ignore_eos=True, logprobs=0)
        # With short outputs the batch grows and shrinks alike, so the same programs are compiled.
        brief = replace(params, max_tokens=min(32, self.output_len))
        generation_seconds(llm, self.num_prompts, self.input_len, brief)
        return output_rate(1, llm, self.num_prompts, self.input_len, params)


@dataclass(frozen=True)
class SampledText(Work):
    """Sampled and detokenized outputs, either free or under a JSON schema."""

    unit = "tokens/s"
    num_requests: int
    has_schema: bool
    input_len: int = 32
    output_len: int = 128

    @property
    def title(self) -> str:
        return f"{self.num_requests} requests" + " under a JSON schema" * self.has_schema

    def measure(self, llm: LLM) -> Figure:
        # No output has room for so many records, so each is as long as a free one.
        records = {"type": "array", "items": RECORD, "minItems": self.output_len}
        schema = records if self.has_schema else None
        params = SamplingParams(max_tokens=self.output_len, ignore_eos=True, json_schema=schema)
        return output_rate(3, llm, self.num_requests, self.input_len, params)


@dataclass(frozen=True)
class ExpertsTouched(Work):
    """How many of a layer's experts a decode step reads, on average. Random weights could route
    all tokens alike, which would flatter the step."""

    unit = "experts a layer"
    batch: int

    @property
    def title(self) -> str:
        return f"routing at batch {self.batch}"

    def measure(self, llm: LLM) -> Figure:
        params = replace(greedy(16), return_routed_experts=True)
        results = llm.generate(random_prompts(llm, self.batch, 64), params, use_tqdm=False)
        last = np.stack([np.asarray(result.outputs[0].routed_experts)[-1] for result in results], 1)
        return Figure(statistics.mean(len(np.unique(layer)) for layer in last))


def greedy(max_tokens: int) -> SamplingParams:
    return replace(GREEDY, max_tokens=max_tokens, ignore_eos=True)


def random_prompts(llm: LLM, count: int, length: int) -> list[list[int]]:
    vocab_size = llm._engine.spec.config.vocab_size
    return np.random.default_rng().integers(vocab_size, size=(count, length)).tolist()


def require_room(llm: LLM, num_seqs: int, length: int, shared_len: int = 0) -> None:
    """Skips the work unless so many sequences of this length can run together."""
    limits = llm._engine.spec.limits
    if length > limits.max_model_len:
        raise Skipped(f"{length} tokens are more than max_model_len={limits.max_model_len}")
    shared = limits.pages_to_hold(shared_len)
    num_pages = shared + num_seqs * (limits.pages_to_hold(length) - shared)
    if num_seqs > limits.max_num_seqs or num_pages > limits.num_pages:
        raise Skipped(f"the engine has no room for {num_seqs} sequences of {length} tokens")


def median_of(num_runs: int, llm: LLM, run: Callable[[], float]) -> float:
    """Takes the median of runs in which nothing was compiled. Any other run is repeated."""
    values: list[float] = []
    while len(values) < num_runs:
        compiled = llm.stats().num_compilations
        value = run()
        if llm.stats().num_compilations == compiled:
            values.append(value)
    return statistics.median(values)


def step_milliseconds(llm: LLM, workload: Workload) -> float:
    """Times a step while the whole batch decodes. An accepted draft token is not a step."""
    accepted = llm.stats().num_accepted_tokens
    ms = latency(llm, workload, GREEDY).time_per_token_ms or 0
    num_tokens = workload.num_requests * workload.output_len
    return ms * num_tokens / (num_tokens - (llm.stats().num_accepted_tokens - accepted))


def step_bytes(llm: LLM, batch: int, context: int, shared_len: int = 0) -> float:
    """Counts the weights and KV that a step must read. A shared prefix counts once."""
    traffic = Traffic.of(llm)
    whole, prefix, none = traffic.kv_bytes(np.array([context, shared_len, 0]))
    return float(
        traffic.weight_bytes.in_step(batch) + batch * whole - (batch - 1) * (prefix - none)
    )


def generation_seconds(llm: LLM, num_prompts: int, input_len: int, params: SamplingParams) -> float:
    """Times one whole call of `generate`, in which every output must reach `max_tokens`."""
    prompts = random_prompts(llm, num_prompts, input_len)
    started = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - started
    if any(len(out.token_ids) != params.max_tokens for each in results for out in each.outputs):
        raise RuntimeError(f"an output ended before {params.max_tokens} tokens")
    return seconds


def output_rate(
    num_runs: int, llm: LLM, num_prompts: int, input_len: int, params: SamplingParams
) -> Figure:
    """Measures output tokens a second, prefill and queueing included."""
    output_len = params.max_tokens or 0
    require_room(llm, 1, input_len + output_len)
    seconds = median_of(
        num_runs, llm, lambda: generation_seconds(llm, num_prompts, input_len, params)
    )
    return Figure(num_prompts * params.n * output_len / seconds)
