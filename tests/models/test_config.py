import json
from types import SimpleNamespace

import pytest

from jaxllm import LLM, CheckpointError, ConfigError, SamplingParams
from jaxllm.config import EngineOptions
from jaxllm.inputs.generation_config import read_generation_config
from jaxllm.layers.sharding import Placement, make_mesh
from jaxllm.runner.devices import choose_dtype
from jaxllm.runner.memory import bytes_per_device
from jaxllm.weights.source import Source
from pallas_kernels.target import Target
from tests.support.checkpoints import config_of
from tests.support.tiny_models import GEMMA4, LLAMA3, LONGROPE, VARIANTS, YARN, write_config


def test_rope_spellings_agree(tmp_path):
    spellings = [
        {"rope_scaling": {"type": "llama3", **LLAMA3}, "rope_theta": 500000},
        {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, "rope_theta": 500000.0},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
    ]
    [rope] = {config_of(write_config(tmp_path, **spelling)).ropes[0] for spelling in spellings}
    assert (rope.kind, rope.theta, rope.factor) == ("llama3", 500000, 8)


def test_rope_for_each_kind_of_layer_in_both_spellings(tmp_path):
    old = config_of(write_config(tmp_path, **VARIANTS["gemma3"]))
    kinds = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500},
    }
    new = {"rope_parameters": kinds, "rope_scaling": None, "rope_local_base_freq": None}
    assert config_of(write_config(tmp_path, **VARIANTS["gemma3"] | new)) == old
    assert [(rope.theta, rope.factor) for rope in old.ropes] == [(500, 1), (1e6, 8)]
    assert old.max_positions == 256  # the windowed layers are not stretched


@pytest.mark.parametrize(
    ("name", "compute_capability", "dtype"),
    [("gemma2", 90, "bfloat16"), ("gemma3", 75, "float32"), ("llama", 90, "float16")],
)
def test_gemma_never_defaults_to_float16(name, compute_capability, dtype, tmp_path, monkeypatch):
    config = config_of(write_config(tmp_path, **VARIANTS[name], dtype="float16"))
    monkeypatch.setattr(Target, "of", lambda _: Target(compute_capability))
    assert choose_dtype(EngineOptions(), config, SimpleNamespace(platform="gpu")) == dtype


def test_attn_factor_multiplies_yarns_amplitude(tmp_path):
    """The first value is DeepSeek-R1-0528-Qwen3-8B's: 1 / (1 + 0.1 ln 4)."""
    for factor, amplitude in (0.8782488562869419, 1), (2, 2.2772589):
        config = config_of(write_config(tmp_path, rope_scaling=YARN | {"attn_factor": factor}))
        assert config.ropes[0].amplitude == pytest.approx(amplitude)


@pytest.mark.parametrize("architecture", ["MinistralForCausalLM", "MistralForCausalLM"])
@pytest.mark.parametrize(
    ("kinds", "windows"), [(["full_attention", "sliding_attention"], (None, 20)), (None, (20, 20))]
)
def test_ministral_is_mistral(architecture, kinds, windows, tmp_path):
    settings = {"sliding_window": 20, "layer_types": kinds}
    mistral = config_of(write_config(tmp_path, model_type="mistral", **settings))
    write_config(tmp_path, model_type="ministral", architectures=[architecture], **settings)
    assert config_of(tmp_path) == mistral and mistral.windows == windows


@pytest.mark.parametrize(
    ("scaling", "positions"),
    [({"type": "linear", "factor": 4}, 1024), (YARN | {"factor": 8}, 512), (None, 256)],
)
def test_scaling_extends_the_context(scaling, positions, tmp_path):
    assert config_of(write_config(tmp_path, rope_scaling=scaling)).max_positions == positions


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "falcon"}, "falcon"),
        ({"model_type": None}, "architecture"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope_type.*dynamic"),
        ({"rope_scaling": {"type": "longrope"}}, "short_factor"),
        (LONGROPE, "short_factor must be a list of 4 numbers"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.4}, "an even part of a head"),
        ({"model_type": "gemma2", "hidden_activation": "relu"}, "hidden_activation='relu'"),
        ({"model_type": "gemma2", "final_logit_softcapping": 0}, "final_logit_softcapping"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"model_type": "gemma3_text", "rope_parameters": YARN}, "each kind of layer"),
        ({"model_type": "granite", "logits_scaling": "8"}, "logits_scaling"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
        ({"model_type": "ministral3", "rope_parameters": YARN}, "llama_4_scaling_beta"),
        (
            {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}},
            "text_config.*mistral4",
        ),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "alpha": 3}}, "alpha"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
        ({"head_dim": 514}, "head_dim"),
        (GEMMA4 | {"global_head_dim": 33}, "global_head_dim"),
        (GEMMA4 | {"enable_moe_block": True}, "num_experts"),
        (GEMMA4 | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA4 | {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        (GEMMA4 | {"hidden_size_per_layer_input": 8}, "vocab_size_per_layer_input"),
        (GEMMA4 | {"per_layer_config": {"0": {"head_dim": 4}}}, "per_layer_config"),
        (GEMMA4 | {"per_layer_config": {"1": {"sliding_window": 4}}}, "sliding_window"),
        ({"mlp_bias": "false"}, "mlp_bias"),
    ],
)
def test_unknown_settings_are_named(changes, named, tmp_path):
    with pytest.raises(CheckpointError, match=named):
        LLM(write_config(tmp_path, **changes))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_saved_on_windows(encoding, tmp_path):
    expected, path = config_of(write_config(tmp_path)), tmp_path / "config.json"
    path.write_bytes((path.read_text() + "\r\n").encode(encoding))
    assert config_of(tmp_path) == expected


@pytest.mark.parametrize("content", [None, "", "{", "[]"])
def test_missing_or_broken_config(content, tmp_path):
    if content is not None:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(CheckpointError, match=r"config\.json"):
        LLM(tmp_path)


def test_wrong_paths(tmp_path):
    with pytest.raises(CheckpointError, match="does not exist"):
        LLM(tmp_path / "absent")
    with pytest.raises(CheckpointError, match="is a file"):
        LLM(write_config(tmp_path) / "config.json")
    with pytest.raises(CheckpointError, match="dummy"):
        LLM("vicuna-7b")


@pytest.mark.parametrize(
    ("name", "parameters"), [("llama-3.1-8b", 8_030_261_248), ("Vicuna-7B", 6_738_415_616)]
)
def test_shipped_shapes_have_the_published_sizes(name, parameters):
    import jax

    config = config_of(Source.find(name, dummy=True).folder)
    model = config.build(Placement("bfloat16", make_mesh(jax.devices()[:1])))
    assert bytes_per_device(model) == 2 * parameters


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"dtype": "int8"}, "dtype"),
        ({"max_len": 5}, "max_len"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"block_size": 1.5}, "block_size"),
        ({"gpu_memory_utilization": 0}, "gpu_memory_utilization"),
        ({"max_model_len": 257}, "max_model_len=257.*256"),
        ({"load_format": "gguf"}, "load_format"),
        ({"tensor_parallel_size": 3}, "sizes that work are 1, 2, 4, 8"),
        ({"tensor_parallel_size": 8}, "only 4 CPU"),
    ],
)
def test_bad_options_are_refused_before_loading(options, named, tmp_path):
    with pytest.raises(ConfigError, match=named):
        LLM(write_config(tmp_path), **options)  # the folder has no weights


def test_what_cannot_fit_is_refused_with_its_size(tmp_path):
    with pytest.raises(ConfigError, match=r"KV pool of \d+ tokens needs .* GiB"):
        LLM(write_config(tmp_path), load_format="dummy", kv_cache_tokens=2**40)
    with pytest.raises(ConfigError, match=r"the weights need .* GiB"):
        LLM(write_config(tmp_path, vocab_size=2**36))


def test_generation_config(tmp_path, caplog):
    path = write_config(tmp_path, eos_token_id=2) / "generation_config.json"
    assert read_generation_config(tmp_path).end_token_ids == {2}
    assert read_generation_config(tmp_path).defaults == SamplingParams()

    given = {"eos_token_id": [2, 7], "top_k": 5, "top_p": None, "max_new_tokens": 9}
    path.write_text(json.dumps(given | {"do_sample": False, "typical_p": 0.5}))
    config = read_generation_config(tmp_path)
    assert config.end_token_ids == {2, 7}
    assert config.defaults == SamplingParams(top_k=5, max_tokens=9, temperature=0)
    assert "typical_p=0.5" in caplog.text

    path.write_text('{"top_p": 2}')
    with pytest.raises(CheckpointError, match=r"generation_config\.json: top_p"):
        read_generation_config(tmp_path)
