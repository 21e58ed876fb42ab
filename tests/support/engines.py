"""Helpers for tests that run a whole engine."""

import json
import os
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm import LLM, Medusa, SamplingParams
from jaxllm.engine.drafting import Drafting
from jaxllm.types.tree import Tree

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_ON_GPU = os.environ.get("JAXLLM_TEST_MODEL", SMOL)
REFERENCES = Path(__file__).parents[1] / "references"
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


def wait_until_idle(llm):
    for _ in range(6000):
        stats = llm.stats()
        if stats.num_running == stats.num_waiting == stats.kv_pages_used == 0:
            return
        time.sleep(0.01)
    pytest.fail(f"the engine still holds something: {stats}")


def runner_of(llm):
    return llm._engine.thread.loop.runner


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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Oracle:
    """A drafter that knows some answers. It puts the right token at a rank that changes with the
    position, so that paths leave the first branch, and sometimes it is wrong."""

    table: jax.Array  # [position, token, depth, rank]
    tree: Tree = field(metadata={"static": True})

    reads_history = False

    @classmethod
    def knowing(cls, results):
        paths = [[0], [1], [0, 0], [1, 0], [0, 1], [1, 1], [0, 1, 0], [1, 0, 1], [0, 1, 0, 1]]
        table = np.zeros((260, 321, 4, 2), np.int32)
        for result in results:
            for output in result.outputs:
                ids = result.prompt_token_ids + output.token_ids
                for at, token in enumerate(ids):
                    for depth, later in enumerate(ids[at + 1 : at + 5]):
                        if (at + depth) % 11:
                            table[at, token, depth, (at + depth) % 2] = later
        return cls(jnp.asarray(table), Tree.from_paths(paths))

    def weights(self, model):
        return ()

    def __call__(self, inputs):
        return self.table[inputs.position, inputs.token]


def llm_with_drafter(folder, drafter, **options):
    """An engine around any `Drafter`, whose tree is used whole."""
    with mock.patch("jaxllm.engine.startup.open_drafter", return_value=Drafting(drafter)):
        return LLM(folder, drafter=Medusa("unused", [[0]]) if drafter else None, **options)
