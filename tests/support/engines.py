"""Helpers for tests that run a whole engine."""

import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxllm import SamplingParams

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_ON_GPU = os.environ.get("JAXLLM_TEST_MODEL", SMOL)
REFERENCES = Path(__file__).parents[1] / "references"
COLLECTIVE = r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-[a-z]+)(?:-start)?\("
# Few buckets, so that little has to be compiled.
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "block_size": 4, "kv_cache_tokens": 1024}


def recorded(name):
    return json.loads((REFERENCES / "outputs.json").read_text())[name]


def assert_equals_recording(results, records):
    for result, record in zip(results, records, strict=True):
        assert result.prompt_token_ids == record["prompt"]
        assert result.outputs[0].token_ids == record["tokens"]
        for found, top in zip(result.outputs[0].logprobs, record["top"], strict=True):
            for token, logprob in top.items():
                assert found[int(token)].logprob == pytest.approx(logprob, abs=1e-3)


def greedy(max_tokens, **settings):
    return SamplingParams(
        **{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True} | settings
    )


def tokens(results):
    return [[output.token_ids for output in result.outputs] for result in results]


def alone(llm, prompts, params):
    return [llm.generate([prompt], p)[0] for prompt, p in zip(prompts, params, strict=True)]


def random_requests(seed, count=8):
    """Prompts that often share a start, with every kind of sampling."""
    rng = np.random.default_rng(seed)
    stem, prompts, params = rng.integers(296, size=40).tolist(), [], []
    for _ in range(count):
        prompts.append(
            stem[: rng.integers(40)] + rng.integers(296, size=rng.integers(1, 20)).tolist()
        )
        params.append(
            SamplingParams(
                max_tokens=rng.integers(1, 40),
                temperature=rng.choice([0, 0.7, 1.3]),
                top_k=rng.choice([0, 0, 20]),
                top_p=rng.choice([1, 1, 0.8]),
                min_p=rng.choice([0, 0, 0.05]),
                seed=rng.integers(1000),
                n=rng.choice([1, 1, 3]),
                stop=["e", "ab"][: rng.integers(3)],
                logprobs=[None, 0, 2][rng.integers(3)],
            )
        )
    return prompts, params


def assert_same(results, expected):
    """Tokens, text and endings are equal, and log-probabilities agree up to rounding."""
    assert tokens(results) == tokens(expected)
    for result, other in zip(results, expected, strict=True):
        for a, b in zip(result.outputs, other.outputs, strict=True):
            assert (a.text, a.finish_reason, a.stop_reason) == (
                b.text,
                b.finish_reason,
                b.stop_reason,
            )
            assert a.cumulative_logprob == pytest.approx(b.cumulative_logprob, abs=1e-3)


def assert_same_scores(results, expected):
    """Everything that results hold beyond what `assert_same` compares."""

    def scores(result):
        entries = [entry for entry in result.prompt_logprobs or [] if entry]
        yield [value.logprob for entry in entries for value in entry.values()]
        yield result.context_logits
        for output in result.outputs:
            yield from (output.generation_logits, output.beam_score)

    for result, other in zip(results, expected, strict=True):
        for a, b in zip(scores(result), scores(other), strict=True):
            assert (a is None, np.shape(a)) == (b is None, np.shape(b))
            if a is not None:
                np.testing.assert_allclose(a, b, atol=1e-3)


def assert_generates(engine, prompts, params, expected):
    results = engine.generate(prompts, params)
    assert_same(results, expected)
    assert_same_scores(results, expected)
    return results


def distance(logits, expected):
    return np.linalg.norm(np.asarray(logits) - np.asarray(expected)) / np.linalg.norm(expected)


def wait_until_idle(llm):
    for _ in range(6000):
        stats = llm.stats()
        if stats.num_running == stats.num_waiting == stats.kv_pages_used == 0:
            return
        time.sleep(0.01)
    pytest.fail(f"the engine still holds something: {stats}")


def runner_of(llm, replica=0):
    return llm._engine.replicas.threads[replica].loop.runner


def executor_of(llm):
    return runner_of(llm).executors[-1]


def weights_of(llm):
    return runner_of(llm).programs.weights


@contextmanager
def compilations():
    """Lists what JAX traces, lowers or compiles meanwhile, on any thread."""
    events = []

    def listen(event, duration, **details):
        if event.startswith("/jax/core/compile/"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
