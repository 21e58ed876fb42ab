import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from jaxllm import CompletionOutput, ConfigError, RequestOutput, SamplingParams
from jaxllm.bench import timing
from jaxllm.bench.bandwidth import Traffic
from jaxllm.layers.layer_kv import LayerKV
from jaxllm.speculative.tree import Tree
from tests.support.tiny_models import BASE, make_tensors

WORKLOAD = timing.Workload(num_requests=2, input_len=10, output_len=5)
TOKEN_BYTES = 2 * 2 * 2 * 8 * 4  # layers, KV heads, key and value, head size, float32


def test_traffic(llm):
    tensors = make_tensors(BASE | {"attention_bias": True})
    del tensors["model.embed_tokens.weight"]
    traffic = Traffic.of(llm)
    assert traffic.weight_bytes.in_step(1) == sum(tensor.nbytes for tensor in tensors.values())
    assert traffic.kv_bytes(np.array([3])) == [3 * TOKEN_BYTES]
    layers = LayerKV(None, 1, 2), LayerKV(4, 4, 1)  # four values each, on one of two devices
    assert Traffic(0, layers, 2, 1, 0).kv_bytes(np.array([3, 9])).tolist() == [4 * 6, 4 * 13]


def test_figures_from_given_arrival_times(llm, monkeypatch):
    # The second request starts late and ends alone; between 5 and 9 s both decode.
    arrivals = np.array([[1.0, 4, 5, 7, 9], [5, 7, 9, 9.5, 10]])
    monkeypatch.setattr(timing, "_arrivals", lambda *args: arrivals)
    step_bytes = Traffic.of(llm).weight_bytes.in_step(2) + 2 * 12.5 * TOKEN_BYTES
    assert timing.latency(llm, WORKLOAD, SamplingParams()) == timing.Figures(
        3000, 2000, 1, 1, 12.5, pytest.approx(step_bytes / 2e9)
    )
    figures = timing.throughput(llm, WORKLOAD, SamplingParams())
    assert (figures.time_per_token_ms, figures.tokens_per_second) == (1625, 1)


def test_each_token_gets_the_time_of_its_delta(llm, monkeypatch):
    def arrivals(*sizes):
        deltas = [
            RequestOutput(name, None, [], [CompletionOutput(0, "", [0] * size)], 0, False)
            for name, size in sizes
        ]
        monkeypatch.setattr(llm, "stream", lambda *_: deltas)
        monkeypatch.setattr(
            timing, "time", SimpleNamespace(perf_counter=itertools.count().__next__)
        )
        return timing._arrivals(llm, WORKLOAD, SamplingParams()).tolist()

    sizes = ("9", 1), ("10", 2), ("9", 4), ("10", 0), ("10", 3)
    assert arrivals(*sizes) == [[1, 3, 3, 3, 3], [2, 2, 5, 5, 5]]
    with pytest.raises(ConfigError, match="cut short"):
        arrivals(*sizes[:-1])


def test_a_batch_that_cannot_run_together_is_refused(llm):
    with pytest.raises(ConfigError, match="max_num_seqs"):
        timing.latency(llm, timing.Workload(17, 2, 3), SamplingParams(temperature=0))


def test_latency_counts_only_whole_steps(llm, monkeypatch):
    def figures(*arrivals):
        monkeypatch.setattr(timing, "_arrivals", lambda *args: np.array(arrivals))
        return timing.latency(llm, WORKLOAD, SamplingParams())

    found = figures([1, 2, 2, 2, 3], [2, 3, 3, 4, 4])
    assert (found.tokens_per_step, found.time_per_token_ms) == (1, pytest.approx(2000 / 3))
    drafting = replace(llm._engine.spec, tree=Tree.from_paths([[0]]))
    monkeypatch.setitem(vars(llm._engine), "spec", drafting)
    found = figures([1, 2, 2, 2, 3], [2, 3, 3, 4, 4])
    assert (found.tokens_per_step, found.time_per_token_ms) == (1.5, pytest.approx(2000 / 3))
    with pytest.raises(ConfigError, match="never decoded"):
        figures([1, 2, 2, 2, 2], [2, 3, 3, 3, 3])
