"""What the prefix cache evicts comes back from host memory, bit for bit."""

import numpy as np
import pytest

from jaxllm import LLM, ConfigError, DraftModel
from tests.support.engines import (
    SMALL,
    alone,
    assert_generates,
    compilations,
    executor_of,
    greedy,
    runner_of,
    wait_until_idle,
)
from tests.support.features import combinations, one_of_each
from tests.support.tiny_drafters import write_pair
from tests.support.tiny_models import VARIANTS, write_changed, write_model

OPTIONS = SMALL | {"kv_cache_tokens": 88, "kv_offloading_size": 0.01, "dtype": "float32"}
PROMPT, PARAMS = list(range(5, 66)), greedy(8, return_generation_logits=True)
DEVICES = ["CPU", pytest.param("GPU", marks=pytest.mark.gpu)]


def evict(llm):
    for token in range(100, 106):
        llm.generate([token] * 70, greedy(2))


def cached_tokens(llm, **prompt):
    return llm.generate({"prompt_token_ids": PROMPT} | prompt, greedy(1))[0].num_cached_tokens


def assert_restores(llm, params=PARAMS):
    _, hit = alone(llm, [PROMPT] * 2, [params] * 2)
    before = llm.stats().num_restored_pages
    evict(llm)
    with compilations() as events:
        [restored] = llm.generate(PROMPT, params)
    assert llm.stats().num_restored_pages - before >= 15 and not events
    assert restored.num_cached_tokens == hit.num_cached_tokens == 60
    for name in "generation_logits", "routed_experts", "num_steps":
        np.testing.assert_array_equal(*(getattr(r.outputs[0], name) for r in (restored, hit)))


@pytest.fixture(scope="module", params=DEVICES)
def tiered(tiny_folder):
    with LLM(tiny_folder, max_loras=2, **OPTIONS) as llm:
        yield llm


def test_an_evicted_prompt_equals_a_hit_on_the_device(tiered):
    assert_restores(tiered)
    assert 0 < tiered.stats().kv_host_bytes <= 0.01 * 2**30


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {"kv_cache_dtype": "fp8"}),
        ("qwen3.5 moe", {"num_state_snapshots": 1}),
    ],
)
def test_windows_states_and_routed_experts_come_back(family, options, device, tmp_path):
    with LLM(write_model(tmp_path, **VARIANTS[family]), **OPTIONS | options) as llm:
        settings = {"return_generation_logits": True, "return_routed_experts": "moe" in family}
        assert_restores(llm, greedy(8, **settings))


@pytest.mark.slow
def test_a_drafters_pages_come_back_to_two_devices(tmp_path):
    target, own = write_pair("eagle3", tmp_path, 320)
    drafter = DraftModel(own, tree_size=4)
    with LLM(target, drafter=drafter, tensor_parallel_size=2, **OPTIONS) as llm:
        llm.generate(PROMPT, greedy(1))
        features = np.array(runner_of(llm).state.page_features[1:16])
        assert_restores(llm)
        pages = {row.tobytes() for row in np.array(runner_of(llm).state.page_features)}
        assert features.any() and {row.tobytes() for row in features} <= pages


@pytest.mark.slow
def test_a_prompt_returns_to_the_replica_whose_host_tier_has_it(tiny_folder):
    with LLM(tiny_folder, data_parallel_size=2, max_loras=0, **OPTIONS) as llm:
        prompts = [[token] * 41 for token in range(9)]
        hits = [llm.generate(each, greedy(1))[0].num_cached_tokens for each in prompts * 2]
    assert hits == [0] * 9 + [40] * 9


def test_every_feature_with_restores(tiered, llm, adapters):
    before = tiered.stats()
    for work in one_of_each(adapters), combinations(0, adapters):
        expected = alone(llm, *work)
        for _ in range(2):
            assert_generates(tiered, *work, expected)
    after = tiered.stats()
    assert after.num_restored_pages > before.num_restored_pages + 50
    assert after.num_preemptions > before.num_preemptions


def test_salts_and_adapters_keep_their_own_pages(tiered, adapters):
    for own in {"cache_salt": "a"}, {"cache_salt": "b"}, {"adapter": adapters[0]}:
        tiered.reset_prefix_cache()
        cached_tokens(tiered)
        for expected in 0, 60:
            evict(tiered)
            assert cached_tokens(tiered, **own) == expected


@pytest.mark.parametrize("action", ["update", "sleep"])
def test_an_update_or_a_sleep_empties_the_tier(action, tiered, tiny_folder, tmp_path):
    cached_tokens(tiered)
    evict(tiered)
    if action == "update":
        tiered.update_weights(write_changed(tiny_folder, tmp_path))
    else:
        tiered.sleep()
        tiered.wake_up()
    assert tiered.stats().kv_host_bytes == 0 == len(executor_of(tiered).host_copies._on_host)
    assert cached_tokens(tiered) == 0
    assert_restores(tiered)
    tiered.update_weights(tiny_folder)


@pytest.mark.parametrize("action", ["abort", "reset"])
def test_a_slow_restore_holds_up_nobody_and_leaks_nothing(action, tiered, monkeypatch):
    cached_tokens(tiered)
    evict(tiered)
    copies, progress = executor_of(tiered).host_copies, executor_of(tiered).host_copies.progress
    monkeypatch.setattr(copies, "progress", lambda: progress()._replace(num_arrived=0))
    stream = tiered.stream([PROMPT, [1, 2]], greedy(3))
    assert next(stream).prompt_token_ids == [1, 2]
    if action == "reset":
        tiered.reset_prefix_cache()
        assert sum(delta.finished for delta in stream) == 2
    stream.close()
    monkeypatch.undo()
    wait_until_idle(tiered)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_prefix_caching": False}, "prefix cache, which is turned off"),
        ({"kv_offloading_size": 10**6}, "GiB on this machine"),
        ({"kv_offloading_size": 1e-9}, "holds no page"),
        ({"kv_offloading_size": -1}, "kv_offloading_size"),
    ],
)
def test_refusals(options, message, tiny_folder):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny_folder, **OPTIONS | options)
