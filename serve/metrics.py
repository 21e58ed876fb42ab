"""Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from serve.engine.generation import Generation
from serve.engine.process import EngineProcess

_SECONDS = [round(m * 10.0**e, 4) for e in range(-3, 3) for m in (1, 1.5, 2, 3, 5, 7.5)]


class Metrics(Collector):
    def __init__(self, engine: EngineProcess) -> None:
        self._engine = engine
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.requests = Counter(
            "jaxllm_requests", "Ended requests.", ["route", "status"], registry=self.registry
        )
        self._cached_tokens = Counter(
            "jaxllm_cached_tokens",
            "Prompt tokens found in the prefix cache, for requests that may be told so.",
            registry=self.registry,
        )
        self._first_token, self._per_token, self._whole = (
            Histogram(f"jaxllm_{name}_seconds", text, buckets=_SECONDS, registry=self.registry)
            for name, text in [
                ("time_to_first_token", "From a request's arrival to its first token."),
                ("time_per_output_token", "A request's mean, after its first token."),
                ("request_duration", "From a request's arrival to its end."),
            ]
        )

    def observe(self, generation: Generation, arrived_at: float, now: float) -> None:
        if generation.shows_cache_hits:  # anybody can read the counter
            self._cached_tokens.inc(generation.num_cached_tokens)
        if generation.first_output_at is None or not generation.num_tokens:
            return
        self._first_token.observe(generation.first_output_at - arrived_at)
        if generation.is_finished:
            self._whole.observe(now - arrived_at)
            if (later_tokens := generation.num_tokens / generation.num_outputs - 1) > 0:
                self._per_token.observe((now - generation.first_output_at) / later_tokens)

    def collect(self) -> Iterator[Metric]:
        engine, status, stats = self._engine, self._engine.status, self._engine.status.stats
        for name, value, text in [
            ("healthy", engine.is_healthy, "1 while the engine's loop advances."),
            ("open_outputs", engine.num_open_outputs, "Outputs that have a place in the server."),
            ("sequences_running", stats.num_running, "Sequences that have a slot."),
            ("sequences_waiting", stats.num_waiting, "Sequences in the queue."),
            ("kv_pages_used", stats.kv_pages_used, "KV pages that running sequences hold."),
            ("kv_pages", stats.kv_pages_total, "KV pages in the pool."),
        ]:
            yield GaugeMetricFamily(f"jaxllm_{name}", text, value)
        for name, value, text in [
            ("steps", stats.num_steps, "Steps of the engine."),
            ("prompt_tokens", stats.num_prompt_tokens, "Tokens in prompts."),
            ("generated_tokens", stats.num_generated_tokens, "Tokens in outputs."),
            ("drafted_tokens", stats.num_drafted_tokens, "Draft tokens that were verified."),
            ("accepted_tokens", stats.num_accepted_tokens, "Draft tokens that saved a step."),
            ("preemptions", stats.num_preemptions, "Sequences that gave up their pages."),
            ("compilations", status.num_compilations, "Programs that JAX has compiled."),
        ]:
            yield CounterMetricFamily(f"jaxllm_{name}", text, value)
