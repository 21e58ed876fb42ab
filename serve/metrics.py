"""Prometheus metrics: our own, and those that routers read under vLLM's names."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from serve.engine.generation import Generation
from serve.engine.process import EngineProcess

_SECONDS = [round(m * 10.0**e, 4) for e in range(-3, 3) for m in (1, 1.5, 2, 3, 5, 7.5)]


class Metrics(Collector):
    def __init__(self, engine: EngineProcess, adapters: Mapping[str, str]) -> None:
        self._engine, self._adapters = engine, adapters  # from name to folder
        self._open: dict[Generation, set[str | None]] = {}  # the folders of each one's adapters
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

    def track(self, generation: Generation, adapters: set[str | None]) -> None:
        """Counts a generation's adapters as in use, until `observe` records its end."""
        self._open[generation] = adapters

    def observe(self, generation: Generation, arrived_at: float, now: float) -> None:
        del self._open[generation]
        if generation.shows_cache_hits:  # anybody can read the counter
            self._cached_tokens.inc(generation.num_cached_tokens)
        if generation.first_output_at is None or not generation.num_tokens:
            return
        self._first_token.observe(generation.first_output_at - arrived_at)
        if generation.is_finished:
            self._whole.observe(now - arrived_at)
            if (later_tokens := generation.num_tokens / generation.num_outputs - 1) > 0:
                self._per_token.observe((now - generation.first_output_at) / later_tokens)

    def exposition(self, *, names_adapters: bool) -> bytes:
        """Returns the text of `/metrics`."""
        text = generate_latest(self.registry)
        if names_adapters and self._adapters:
            text += generate_latest(_OneMetric(self._adapter_gauge()))
        return text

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
        yield from self._router_gauges()

    def _router_gauges(self) -> Iterator[Metric]:
        """Yields what llm-d's router reads from a model server, with the names that it expects."""
        info, stats = self._engine.info, self._engine.status.stats
        usage = stats.kv_pages_used / stats.kv_pages_total
        for name, value, text in [
            ("num_requests_running", stats.num_running, "Sequences that have a slot."),
            ("num_requests_waiting", stats.num_waiting, "Sequences in the queue."),
            ("kv_cache_usage_perc", usage, "The fraction of KV pages in use, from 0 to 1."),
        ]:
            yield GaugeMetricFamily(f"vllm:{name}", text, value)
        yield _labelled_gauge(
            "vllm:cache_config_info",
            "The size and number of KV pages.",
            1,
            block_size=str(info.page_size),
            num_gpu_blocks=str(stats.kv_pages_total),
        )

    def _adapter_gauge(self) -> Metric:
        return _labelled_gauge(
            "vllm:lora_requests_info",
            "The adapters of open requests. The value is the time of this reading.",
            time.time(),
            max_lora=str(self._engine.info.max_loras),
            running_lora_adapters=self._adapter_names(has_output=True),
            waiting_lora_adapters=self._adapter_names(has_output=False),
        )

    def _adapter_names(self, *, has_output: bool) -> str:
        in_use = {
            folder
            for generation, folders in self._open.items()
            if (generation.first_output_at is not None) == has_output
            for folder in folders
        }
        return ",".join(name for name, folder in self._adapters.items() if folder in in_use)


@dataclass(frozen=True)
class _OneMetric(Collector):
    metric: Metric

    def collect(self) -> Iterator[Metric]:
        yield self.metric


def _labelled_gauge(name: str, text: str, value: float, **labels: str) -> Metric:
    gauge = GaugeMetricFamily(name, text, labels=list(labels))
    gauge.add_metric(list(labels.values()), value)
    return gauge
