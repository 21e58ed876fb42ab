"""A model in stages gives what one device gives, and keeps every stage busy."""

import json

import jax
import numpy as np
import pytest

from jaxllm import LLM, MTP, ConfigError, DraftModel, NGram, load_model
from jaxllm.cache.layout import CacheLayout
from jaxllm.engine.loop import EngineLoop
from jaxllm.engine.pipelined_loop import PipelinedLoop
from jaxllm.layers.layer_kv import LayerKV
from jaxllm.layers.stages import split_layers
from jaxllm.models.registry import read_config
from jaxllm.weights.source import Source
from tests.support.drafters import Oracle, llm_with_drafter
from tests.support.engines import (
    SMALL,
    alone,
    assert_generates,
    assert_same,
    compilations,
    greedy,
    random_requests,
    runner_of,
    wait_until_idle,
)
from tests.support.features import as_positioned, combinations, one_of_each, write_adapters
from tests.support.tiny_drafters import write_pair
from tests.support.tiny_models import BASE, VARIANTS, write_changed, write_model
from tests.support.tokenizers import write_tokenizer

OPTIONS = SMALL | {"dtype": "float32", "max_num_batched_tokens": 32, "max_loras": 2}
CRAMPED = OPTIONS | {"kv_cache_tokens": 100, "kv_offloading_size": 0.001}
# Small steps have one bucket, so the engine that gives the expected results compiles less.
PLAIN = OPTIONS | {"max_num_batched_tokens": 16, "enable_prefix_caching": False}
DEEP = {"num_hidden_layers": 5}


def mixed_work(folder, tmp_path, seeds):
    """Returns workloads with every feature, each with what one device gives for it."""
    config = BASE | json.loads((folder / "config.json").read_text())
    adapters = write_adapters(tmp_path / "lora", config=config, target_modules=["o_proj"])
    workloads = [one_of_each(adapters), *(combinations(seed, adapters) for seed in seeds)]
    with LLM(folder, **PLAIN) as plain:
        return [(*work, alone(plain, *work)) for work in workloads]


def oracle(workloads):
    return Oracle.knowing([each for p, _, known in workloads for each in as_positioned(p, known)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tokenizer(write_model(tmp_path_factory.mktemp("deep"), **DEEP))


@pytest.fixture(scope="module")
def workloads(folder, tmp_path_factory):
    return mixed_work(folder, tmp_path_factory.mktemp("work"), range(2))


@pytest.fixture(scope="module", params=[(2, 2), (4, 1)], ids=["2 stages of 2", "4 stages"])
def piped(request, folder, workloads):
    sizes = dict(
        zip(("pipeline_parallel_size", "tensor_parallel_size"), request.param, strict=True)
    )
    with llm_with_drafter(folder, oracle(workloads), **CRAMPED | sizes) as llm:
        yield llm


@pytest.mark.slow
def test_every_feature_crowded_drafted_and_with_late_grammars(piped, workloads, monkeypatch):
    rng, wait = np.random.default_rng(0), EngineLoop._wait
    monkeypatch.setattr(EngineLoop, "_wait", lambda *given: rng.random() < 0.7 and wait(*given))
    for work in workloads:
        assert_generates(piped, *work)
    stats = piped.stats()
    assert stats.num_preemptions and stats.num_restored_pages and not stats.kv_pages_used
    assert any(count and path[0] for path, count in stats.accepted_by_path.items())


@pytest.mark.slow
def test_as_many_batches_are_in_flight_as_there_are_stages(piped, monkeypatch):
    seen, read = [], PipelinedLoop._read

    def watched(loop, step, pending):
        batches = [step, *(later for later, _ in loop._in_flight)]
        seen.append([list(each.plan.decodes) for each in batches])
        return read(loop, step, pending)

    monkeypatch.setattr(PipelinedLoop, "_read", watched)
    piped.generate([[token] for token in range(4)], greedy(16))
    num_stages = runner_of(piped).spec.limits.num_stages
    for batches in seen[2 * num_stages : -3 * num_stages]:
        assert list(map(len, batches)) == [4 // num_stages] * num_stages
        assert len(set().union(*batches)) == 4
    assert len(seen) > 10 * num_stages


@pytest.mark.slow
def test_aborts_updates_and_sleep_reach_every_stage(piped, folder, workloads, tmp_path):
    prompts, params, expected = workloads[1]
    stream = piped.stream(prompts, params)
    next(stream)
    stream.close()
    wait_until_idle(piped)
    piped.update_weights(write_changed(folder, tmp_path))
    with pytest.raises(AssertionError):
        assert_same(piped.generate(prompts, params), expected)
    piped.sleep(level=2)
    piped.update_weights(load_model(folder))
    piped.wake_up()
    stream = piped.stream([1, 2, 3], greedy(30))
    next(stream)
    piped.update_weights(folder, mode="keep")
    assert list(stream)[-1].finished
    assert_generates(piped, prompts, params, expected)


@pytest.mark.slow
def test_each_stage_holds_only_its_own_layers_and_their_kv(piped):
    executors = runner_of(piped).executors
    for each in executors:
        model, layers = each.programs.weights.model, each.spec.stage.layers
        held = [isinstance(layer.qkv.weight.get_value(), jax.Array) for layer in model.layers]
        assert held == [index in layers for index in range(5)]
        assert len(each.state.pool) == len(layers)
    assert len({device for each in executors for device in each.state.pool.devices()}) == 4


@pytest.mark.slow
def test_recurrent_layers_and_experts(tmp_path):
    """The first stage has no attention, and the second no recurrence."""
    folder = write_tokenizer(write_model(tmp_path / "model", **VARIANTS["qwen3.5 moe"]))
    workloads = mixed_work(folder, tmp_path, [])
    options = CRAMPED | {"pipeline_parallel_size": 3, "num_state_snapshots": 4}
    routed = list(range(20)), greedy(9, return_routed_experts=True)
    with LLM(folder, **PLAIN) as plain:
        expected = plain.generate(*routed)[0].outputs[0].routed_experts
    with llm_with_drafter(folder, oracle(workloads), **options) as llm:
        for work in workloads * 2:
            assert_generates(llm, *work)
        np.testing.assert_array_equal(llm.generate(*routed)[0].outputs[0].routed_experts, expected)
        assert llm.stats().num_accepted_tokens and llm.stats().num_restored_pages


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dspark", "eagle3", "mtp-qwen3.5", "ngram"])
def test_drafters_propose_what_they_do_on_one_device(name, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxllm.engine.startup.estimate_costs", lambda *_: None)  # always draft
    target, own = write_pair("eagle3" if name == "ngram" else name, tmp_path, 320)
    drafter = DraftModel(own, tree_size=8) if own else MTP(tree_size=8)
    options = OPTIONS | {"drafter": NGram() if name == "ngram" else drafter, "max_loras": 0}
    prompt, params = [5, 6, 7] * 9, greedy(100, temperature=2 * (name != "ngram"), seed=0)
    results = []
    for num_stages in 1, 2:
        with LLM(target, pipeline_parallel_size=num_stages, **options) as llm:
            results.append(llm.generate(prompt, params)[0].outputs[0])
    assert results[0].token_ids == results[1].token_ids
    assert results[0].num_steps == results[1].num_steps < 100


@pytest.mark.slow
def test_shared_kv_windows_and_quantisation_in_replicas_on_a_mesh(tmp_path):
    folder = write_tokenizer(write_model(tmp_path, **VARIANTS["gemma4 E"]))
    options, work = OPTIONS | {"quantization": "int8", "max_loras": 0}, random_requests(0)
    with LLM(folder, **options) as plain:
        expected = plain.generate(*work)
    mesh = jax.make_mesh((4, 1), ("data", "model"))
    with LLM(folder, mesh=mesh, pipeline_parallel_size=2, **options) as llm:
        assert_same(llm.generate(*work), expected)
        assert len(llm._engine.replicas.threads) == 2


@pytest.mark.slow
def test_a_model_in_memory_embeds_and_compiles_nothing_after_warm_up(llm, tiny_folder):
    prompts, params = random_requests(1)
    expected, vectors = llm.generate(prompts, params), llm.embed(prompts)
    options = OPTIONS | {"pipeline_parallel_size": 2, "max_loras": 0, "tokenizer": tiny_folder}
    with LLM(load_model(tiny_folder), **options) as piped:
        piped.warmup()
        with compilations() as events:
            assert_same(piped.generate(prompts, params), expected)
            for a, b in zip(piped.embed(prompts), vectors, strict=True):
                np.testing.assert_allclose(a.outputs.embedding, b.outputs.embedding, atol=1e-5)
    assert not events


def test_stages_are_even_and_keep_shared_kv_together():
    own, shared = LayerKV(None, 1, 8), LayerKV(None, 1, 8, source=2)
    assert [len(stage.layers) for stage in split_layers((own,) * 10, 4)] == [3, 3, 2, 2]
    assert [len(stage.layers) for stage in split_layers((own,) * 3 + (shared,) * 5, 3)] == [1, 1, 6]
    with pytest.raises(ConfigError, match="8 layers that share their KV make at most 3 stages"):
        split_layers((own,) * 3 + (shared,) * 5, 4)


@pytest.mark.parametrize("name", ["llama-3.1-70b", "gemma-4-31b", "gpt-oss-120b", "qwen3.5-27b"])
def test_a_stages_pages_hold_its_layers_apart_and_little_else(name):
    kvs = read_config(Source.find(name, dummy=True)).layer_kvs
    whole = CacheLayout.of(kvs, 1)
    for count, stage in ((n, stage) for n in (2, 4) for stage in split_layers(kvs, n)):
        layout = CacheLayout.of(kvs, 1, stage.layers)
        places = [layout.places[i] for i in stage.layers if kvs[i]]
        assert layout.windows == whole.windows and len(set(places)) == len(places)
        assert layout.num_planes <= -(-whole.num_planes // count) + (name == "gpt-oss-120b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_parallel_size": 3}, "2 layers make at most 2 stages"),
        (
            {"pipeline_parallel_size": 2, "tensor_parallel_size": 4},
            "times pipeline_parallel_size=2",
        ),
        ({"pipeline_parallel_size": 0}, "pipeline_parallel_size"),
    ],
)
def test_refusals(options, message, tiny_folder):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny_folder, **options)
