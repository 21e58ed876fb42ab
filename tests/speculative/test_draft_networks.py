"""Draft networks in the engine: with every feature, and what is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxllm import LLM, MTP, CheckpointError, ConfigError, DraftModel, SamplingParams, load_model
from jaxllm.cli.flags import _drafter
from jaxllm.engine.loop import EngineLoop
from jaxllm.scheduler.plan import StepCosts
from jaxllm.speculative.networks.load import open_draft_model
from jaxllm.speculative.tree_size import TreeSizer
from jaxllm.weights.load import Checkpoint
from jaxllm.weights.source import Source
from tests.support.engines import (
    SMALL,
    alone,
    assert_generates,
    assert_same,
    compilations,
    greedy,
    random_requests,
)
from tests.support.features import combinations, one_of_each, write_adapters
from tests.support.marks import slow_but_for
from tests.support.tiny_drafters import write_pair
from tests.support.tiny_models import BASE, VARIANTS, write_model
from tests.support.tokenizers import write_tokenizer

OPTIONS = SMALL | {"max_num_batched_tokens": 32, "dtype": "float32"}
PROMPT = list(range(5, 30))
ONE_A_KIND = "dflash-speculators", "dspark", "eagle3", "mtp-qwen3.5", "mtp-deepseek-v3", "plain"


def pair(name, folder, **settings):
    target, own = write_pair(name, folder, 320)
    return write_tokenizer(target), DraftModel(own, **settings) if own else MTP(**settings)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ONE_A_KIND)
def test_every_feature_equals_plain_decoding(name, device, tmp_path, monkeypatch):
    target, drafter = pair(name, tmp_path, tree_size=8)
    config = BASE | json.loads((target / "config.json").read_text())
    adapters = write_adapters(tmp_path / "lora", config=config, target_modules=["o_proj"])
    workloads = one_of_each(adapters), combinations(ONE_A_KIND.index(name), adapters)
    with LLM(target, enable_prefix_caching=False, dtype="float32", **SMALL) as plain:
        expected = [alone(plain, *work) for work in workloads]
    rng, wait = np.random.default_rng(0), EngineLoop._wait  # some grammars answer late
    monkeypatch.setattr(EngineLoop, "_wait", lambda *given: rng.random() < 0.8 and wait(*given))
    with LLM(target, drafter=drafter, **OPTIONS | {"kv_cache_tokens": 120}) as llm:
        for work, results in zip(workloads, expected, strict=True):
            assert_generates(llm, *work, results)
        stats = llm.stats()
    assert stats.num_preemptions and stats.num_cached_tokens and stats.kv_pages_used == 0
    assert stats.num_accepted_tokens > 10  # by chance, since the weights are random


@pytest.mark.parametrize("family", slow_but_for(["llama"], ["llama", "gemma4", "gpt-oss"]))
def test_a_model_that_drafts_for_itself_is_always_right(family, tmp_path):
    """At any temperature, since it draws the request's own noise."""
    model = write_model(tmp_path, **VARIANTS.get(family, {}))
    with LLM(model, drafter=DraftModel(model, [[0, 0, 0], [1, 0]]), **OPTIONS) as llm:
        for temperature in 0, 0.5, 1, 3:
            params = SamplingParams(temperature=temperature, seed=1, max_tokens=41, ignore_eos=True)
            assert llm.generate(PROMPT, params)[0].outputs[0].num_steps == 11


def test_sequences_share_the_nodes_and_nothing_compiles(llm, tiny_folder, monkeypatch):
    costs = StepCosts(0.002, 0.02, (16, 32))
    monkeypatch.setattr("jaxllm.engine.startup.estimate_costs", lambda *_: costs)
    monkeypatch.setattr("jaxllm.runner.memory._MAX_CPU_NODES", 16)
    shares, share = [], TreeSizer.share
    monkeypatch.setattr(TreeSizer, "share", lambda *a: shares.append(share(*a)) or shares[-1])
    prompts, params = random_requests(0)
    expected = alone(llm, prompts, params)
    with LLM(tiny_folder, drafter=DraftModel(tiny_folder), max_loras=0, **OPTIONS) as drafted:
        drafted.warmup()
        with compilations() as events:
            assert_same(drafted.generate(prompts, params), expected)
        assert drafted.stats().num_accepted_tokens > 0 and not events
    assert any(len(set(sizes)) > 1 for sizes in shares)


@pytest.mark.slow
def test_a_drafter_of_another_shape_with_rows_and_positions_to_spare(tiny_folder, tmp_path):
    """More rows than a drafter takes, up to the end of the context, with windows and FP8."""
    own = write_model(tmp_path, **VARIANTS["gemma3"] | {"vocab_size": 304, "head_dim": 24})
    options = OPTIONS | {"max_num_seqs": 70, "max_num_batched_tokens": 256, "max_model_len": 24}
    options |= {"kv_cache_tokens": 2048, "max_attention_window": 9, "kv_cache_dtype": "fp8"}
    params = SamplingParams(n=70, seed=0, temperature=2, max_tokens=21, ignore_eos=True)
    with LLM(tiny_folder, **options) as plain:
        expected = plain.generate(PROMPT[:3], params)
    with LLM(tiny_folder, drafter=DraftModel(write_tokenizer(own), tree_size=3), **options) as llm:
        assert_same(llm.generate(PROMPT[:3], params), expected)
        assert llm.stats().num_accepted_tokens > 100


def test_drafts_follow_an_update_of_the_weights_and_a_sleep(tmp_path):
    target, drafter = pair("dflash", tmp_path, tree_size=4)
    params = SamplingParams(seed=0, temperature=2, max_tokens=40, ignore_eos=True)
    with LLM(target, drafter=drafter, max_loras=0, **OPTIONS) as llm:
        [before] = llm.generate(PROMPT, params)
        llm.sleep(level=2)
        llm.update_weights(load_model(target))
        llm.wake_up()
        [after] = llm.generate(PROMPT, params)
    assert after.outputs[0].token_ids == before.outputs[0].token_ids
    assert after.outputs[0].num_steps == before.outputs[0].num_steps < 35


@pytest.mark.parametrize(
    "name", slow_but_for(["dspark"], ["dspark", "eagle3", "mtp-qwen3.5-moe", "plain"])
)
def test_random_weights_need_only_a_config(name, tmp_path):
    target, drafter = pair(name, tmp_path, tree_size=2)
    for file in tmp_path.glob("*/model.safetensors"):
        file.unlink()
    with LLM(target, drafter=drafter, load_format="dummy", **OPTIONS) as llm:
        llm.generate(PROMPT[:4], greedy(4))
        assert llm.stats().num_drafted_tokens > 0


def edited(path, **changes):
    file = Path(path, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return path


@pytest.mark.parametrize(
    ("name", "target", "words"),
    [
        ("dflash", {"num_hidden_layers": 9}, "needs 8 layers, and this model has 9"),
        ("dspark", {"hidden_size": 32, "num_hidden_layers": 8}, "needs a hidden size of 64"),
        ("eagle3", {"vocab_size": 328, "num_hidden_layers": 8}, "needs 320 tokens"),
        ("eagle3-speculators", {"num_hidden_layers": 4}, r"made for .*layers \[1, 3, 6\]"),
        ("plain", {"vocab_size": 328}, "it has 320 tokens, and the model has 328"),
        ("plain", VARIANTS["deepseek v3"], "latent attention"),
    ],
)
def test_a_drafter_of_another_model_is_refused(name, target, words, tmp_path):
    _, drafter = pair(name, tmp_path)
    with pytest.raises((CheckpointError, ConfigError), match=words):
        LLM(write_model(tmp_path / "other", **target), drafter=drafter)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("dspark", {"markov_head_type": "rnn"}, "markov_head_type='rnn' is not supported"),
        ("dspark", {"mask_token_id": 320}, "mask_token_id must be"),
        ("dspark", {"target_layer_ids": []}, "target_layer_ids must be a list of layers"),
        ("dflash", {"projector_type": "domino"}, "projector_type='domino' is not supported"),
        ("eagle3", {"draft_vocab_size": None}, "holds EAGLE-1 or 2"),
        ("dspark", {"markov_rank": 0}, "no place for: markov_head"),
        ("dspark", {"logit_scale": 0.5}, "logit_scale=0.5 is not supported"),
        ("dspark", {"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSparkModel is not supported"),
        ("dflash-speculators", {"speculators_model_type": "peagle"}, "'peagle' is not supported"),
        ("eagle3", {"num_hidden_layers": 2}, "1 in EAGLE-3"),
        ("eagle3", {"draft_vocab_size": 100}, "needs a tensor d2t"),
        ("plain", VARIANTS["qwen3.5"] | {"architectures": None}, "recurrent layers"),
    ],
)
def test_what_is_not_supported_is_named(name, changes, words, tmp_path, monkeypatch):
    monkeypatch.delattr(Checkpoint, "load")  # before the model's weights are read
    target, drafter = pair(name, tmp_path)
    edited(drafter.path, **changes)
    with pytest.raises((CheckpointError, ConfigError), match=words):
        LLM(target, drafter=drafter)


def test_other_spellings_give_the_same_network(tmp_path):
    def opened(target, drafter):
        model = Checkpoint.open(Source.find(str(target))).config
        stored = open_draft_model(drafter.path, model, None, None, False)
        return stored.config, stored.tensors.keys()

    target, drafter = pair("dspark", tmp_path / "modelopt")
    expected, tensors = opened(target, drafter), load_file(Path(drafter.path, "model.safetensors"))
    names = (n.removeprefix("markov_head.").replace("_head.proj", "_proj") for n in tensors)
    save_file(dict(zip(names, tensors.values(), strict=True)), f"{drafter.path}/model.safetensors")
    own = {"projector_type": "dspark", "shift_label": True}
    edited(drafter.path, architectures=["DFlashDraftModel"], dflash_config=own)
    assert opened(target, drafter) == expected

    target, drafter = pair("eagle3", tmp_path / "padded")
    expected = opened(target, drafter)
    edited(drafter.path, vocab_size=321)
    assert opened(target, drafter) == expected

    target, drafter = pair("dflash", tmp_path / "default taps")
    edited(drafter.path, dflash_config={"mask_token_id": 1})
    assert opened(target, drafter)[0].taps == (2, 6)


def test_other_mistakes_are_named(tiny_folder, tmp_path):
    target, drafter = pair("dspark", tmp_path / "dspark", choices=[[0] * 4])
    with pytest.raises(ConfigError, match="path of 4 tokens, but the drafter's block holds only 3"):
        LLM(target, drafter=drafter)
    with pytest.raises(CheckpointError, match="holds a drafter"):
        LLM(drafter.path)
    with pytest.raises(ConfigError, match="Llama model has no MTP layer"):
        LLM(target, drafter=MTP())
    with pytest.raises(CheckpointError, match=r"no tensors that start with mtp\."):
        LLM(write_model(tmp_path / "hybrid", **VARIANTS["qwen3.5"]), drafter=MTP())
    with pytest.raises(ConfigError, match="choices or tree_size, not both"):
        MTP([[0]], 4)
    with pytest.raises(ConfigError, match="tree_size"):
        DraftModel(target, tree_size=129)

    target, drafter = pair("eagle3", tmp_path / "eagle3")
    tensors = load_file(file := Path(drafter.path, "model.safetensors"))
    save_file(tensors | {"d2t": tensors["d2t"] + 300}, file)
    with pytest.raises(CheckpointError, match="d2t leads outside the 320 tokens"):
        LLM(target, drafter=drafter)

    other = write_tokenizer(write_model(tmp_path / "other"))
    content = json.loads((other / "tokenizer.json").read_text())
    vocab = content["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(ConfigError, match="vocabularies differ in 2 tokens, such as 'a'"):
        LLM(tiny_folder, drafter=DraftModel(other))


def test_flags():
    def drafter(kind=None, **given):
        return _drafter("model", kind, given)["drafter"]

    assert drafter(draft_model="a", draft_choices="[[0]]") == DraftModel("a", [[0]])
    assert (drafter("mtp"), drafter("mtp", draft_tree_size=4)) == (MTP(), MTP(tree_size=4))
    for given in {"kind": "mtp"}, {"medusa": "b"}:
        with pytest.raises(ConfigError, match="exclude each other"):
            drafter(draft_model="a", **given)
    with pytest.raises(ConfigError, match="need --draft-model or --drafter mtp"):
        drafter(draft_tree_size=4)
