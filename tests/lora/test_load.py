import json
import os
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import ml_dtypes
import numpy as np
import pytest

from jaxllm.errors import RequestError
from jaxllm.inputs import prompts
from jaxllm.layers.sharding import make_mesh
from jaxllm.lora.load import read_adapter
from jaxllm.lora.store import AdapterStore
from jaxllm.runner.state import StepSpec
from jaxllm.scheduler.plan import Limits
from jaxllm.speculative.tree import Tree
from pallas_kernels.target import Target
from tests.support.adapters import (
    LORA,
    PROJECTIONS,
    make_lora,
    noise,
    write_adapter,
    write_lora,
    write_soft_prompt,
)
from tests.support.checkpoints import config_of
from tests.support.engines import REFERENCES
from tests.support.tiny_models import BASE, write_config

Q = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"
ODD_VALUES = [-1, 0.5, 10**400, float("nan"), float("inf"), "", "(", "\ud800", True, None]
ODD_VALUES += [[], [[]], [None], [-1], {}, {"(": 1}, {"q_proj": None}, {"q_proj": 10**400}]


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return config_of(write_config(tmp_path_factory.mktemp("model")))


def unpacked(lora):
    return lora


@pytest.fixture
def store(config, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return AdapterStore(config, np.float32, 16, unpacked)


def refusal(store, name):
    with pytest.raises(RequestError, match=r"^adapter") as caught:
        store.get(name)
    # A test's folder is named after it, and must not pass for the cause.
    return str(caught.value).replace(str(name), "")


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def assert_factors(lora, tensors, scale_of):
    assert 2 * len(lora.factors) == len(tensors)
    for (layer, module), (a, b) in lora.factors.items():
        block, name = module.split(".")
        module = f"base_model.model.model.layers.{layer}.{block}.{name}"
        np.testing.assert_array_equal(a, tensors[f"{module}.lora_A.weight"])
        expected = tensors[f"{module}.lora_B.weight"] * scale_of(layer, name)
        np.testing.assert_allclose(b, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "scale"),
    [
        ({}, 2),
        ({"r": 16, "lora_alpha": 0.5}, 1 / 32),
        ({"r": 9, "lora_alpha": 6, "use_rslora": True}, 2),
        ({"fan_in_fan_out": True, "lora_dropout": 0.1, "init_lora_weights": "gaussian"}, 2),
        ({"use_dora": False, "modules_to_save": [], "loftq_config": {}, "of_the_future": None}, 2),
        ({"target_modules": ["v_proj", "mlp.up_proj"]}, 2),
        ({"layers_to_transform": 0}, 2),
        ({"layers_to_transform": [1], "layers_pattern": "layers"}, 2),
    ],
)
def test_the_scale_is_folded_into_b(changes, scale, store, tmp_path):
    lora = store.get(write_lora(tmp_path, **changes))
    assert_factors(lora, make_lora(**changes), lambda *_: scale)


def test_the_first_pattern_that_matches_from_a_dot_counts(store, tmp_path):
    changes = {
        "rank_pattern": {"proj": 3, "1.self_attn.v_proj": 16, "[qv]_proj": 2},
        "alpha_pattern": {"^layers.0.*": 100, r"^model\.layers\.0\.mlp\..*": 1, "up_proj": 12},
    }
    scales = {(0, "q_proj"): 4, (1, "q_proj"): 4, (0, "v_proj"): 4, (1, "v_proj"): 0.5}
    scales |= {(0, name): 0.25 for name in PROJECTIONS[4:]} | {(1, "up_proj"): 3}
    lora = store.get(write_lora(tmp_path, **changes))
    assert_factors(lora, make_lora(**changes), lambda *key: scales.get(key, 2))


@pytest.mark.parametrize(
    ("changes", "stored"),
    [
        ({"target_modules": None}, ["q_proj", "v_proj"]),
        ({"target_modules": "all-linear"}, PROJECTIONS),
        ({"target_modules": r".*\.1\.mlp\.(up|down)_proj"}, ["1.mlp.up_proj", "1.mlp.down_proj"]),
        ({"target_modules": ["q_proj", "c_attn", "proj"]}, ["q_proj"]),
        ({"exclude_modules": ".*self_attn.*"}, PROJECTIONS[4:]),
        ({"exclude_modules": ["q_proj"]}, PROJECTIONS[1:]),
    ],
)
def test_ways_to_name_the_targets(changes, stored, store, tmp_path):
    lora = store.get(edit(write_lora(tmp_path, target_modules=stored), **changes))
    assert_factors(lora, make_lora(target_modules=stored), lambda *_: 2)


def test_the_names_of_a_vision_language_model(store, tmp_path):
    tensors = {name.replace(".layers", ".text_model.layers"): t for name, t in make_lora().items()}
    settings = LORA | {"alpha_pattern": {r"text_model\.layers\.1\..*": 4}, "task_type": None}
    lora = store.get(write_adapter(tmp_path, settings, tensors))
    assert_factors(lora, make_lora(), lambda layer, _: (2, 1)[layer])


@pytest.mark.parametrize(
    ("owner", "cause"), [("vision_model", "a vision tower"), ("audio_tower", "unknown tensors")]
)
def test_layers_of_another_submodule_are_refused(owner, cause, store, tmp_path):
    tensors = {name.replace(".layers", f".{owner}.layers"): t for name, t in make_lora().items()}
    assert cause in refusal(store, write_adapter(tmp_path, LORA, tensors))


def test_arrays_have_the_dtype_of_the_engine_and_their_own_memory(config, tmp_path):
    store = AdapterStore(config, ml_dtypes.bfloat16, 4, unpacked)
    a, b = store.get(write_lora(tmp_path / "lora")).factors[0, "self_attn.q_proj"]
    embeddings = store.get(str(write_soft_prompt(tmp_path / "prompt"))).embeddings
    expected = make_lora()[A], make_lora()[B] * 2, noise("prompt", 0, (6, 64)) * (1.5 / 8)
    for array, values in zip((a, b, embeddings), expected, strict=True):
        assert array.dtype == ml_dtypes.bfloat16 and array.flags.owndata
        np.testing.assert_array_equal(array, values.astype(array.dtype))


def test_a_file_from_torch_save(store, tmp_path):
    """The recorded file holds a model, so that its names show that it was read."""
    shutil.copy(REFERENCES / "zip.bin", write_lora(tmp_path) / "adapter_model.bin")
    assert len(store.get(tmp_path).factors) == 14
    (tmp_path / "adapter_model.safetensors").unlink()
    assert "model.embed_tokens.weight" in refusal(store, tmp_path)


def test_the_digest_follows_the_effect(store, tmp_path):
    def digest(name, **changes):
        return store.get(write_lora(tmp_path / name, **changes)).digest

    assert digest("a") == digest("b", lora_dropout=0.5)
    others = [digest("c", seed=1), digest("d", lora_alpha=9), digest("e", use_rslora=True)]
    for end in "gate_proj", "up_proj":  # the same numbers in another place
        tensors = make_lora(target_modules=["up_proj"])
        tensors = {name.replace("up_proj", end): tensor for name, tensor in tensors.items()}
        folder = write_adapter(tmp_path / end, LORA | {"target_modules": [end]}, tensors)
        others.append(store.get(folder).digest)
    assert len({digest("a"), *others}) == 6


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("peft_type", kind) for kind in ("PREFIX_TUNING", "IA3", "ADALORA", None)),
        *(("init_lora_weights", init) for init in ("pissa_niter_4", "OLoRA", "corda", "loftq")),
        *(("init_lora_weights", init) for init in ("astra", "lora_ga", "of the future")),
        *((flag, True) for flag in ("use_dora", "lora_bias", "use_qalora", "of_the_future")),
        *((variant, {}) for variant in ("arrow_config", "kasa_config", "use_bdlora")),
        ("task_type", "SEQ_CLS"),
        ("bias", "lora_only"),
        ("modules_to_save", ["norm"]),
        ("trainable_token_indices", [0]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("target_parameters", "mlp.up_proj.weight"),
        ("alora_invocation_tokens", [5]),
        ("target_modules", ["q_proj", "lm_head"]),
        ("target_modules", ["q_proj", "embed_tokens"]),
        ("target_modules", "(.|..|.*)*(.|..|.*)*\\1\\2[0-9]"),  # backtracks for ever
        ("target_modules", "(x{9999}){9999}"),
        ("rank_pattern", {"(": 4}),
    ],
)
def test_settings_that_are_refused(name, value, store, tmp_path):
    assert name in refusal(store, edit(write_lora(tmp_path), **{name: value}))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"base_model.model.lm_head.lora_A.weight": (4, 64)}, "for lm_head"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": (4, 320)}, "the embeddings"),
        ({A.replace("layers", "vision_model.encoder.layers"): (4, 64)}, "vision tower"),
        ({f"{Q}.lora_magnitude_vector": (64,)}, "use_dora"),
        ({f"{Q}.lora_B.bias": (64,)}, "lora_bias"),
        ({"extra": (1,)}, "unknown tensors: extra"),
        ({A.replace("layers", "text_model.layers"): (4, 64)}, "unknown tensors"),
        ({B: None}, f"without {B}"),
        ({A: None}, f"without {A}"),
        ({A: (3, 64)}, "ranks 3 and 4, but r and rank_pattern call for 4"),
        ({A: (0, 64), B: (64, 0)}, "ranks 0 and 0"),
        ({A: (4,)}, "must be matrices"),
        (dict.fromkeys(make_lora()), "no tensors"),
    ],
)
def test_tensors_that_are_refused(changes, cause, store, tmp_path):
    tensors = {name: tensor for name, tensor in make_lora().items() if name not in changes}
    tensors |= {name: np.ones(shape, np.float32) for name, shape in changes.items() if shape}
    assert cause in refusal(store, write_adapter(tmp_path, LORA, tensors))


def test_tensors_that_the_config_does_not_target(store, tmp_path):
    assert "no place for" in refusal(store, edit(write_lora(tmp_path), layers_to_transform=[1]))


@pytest.mark.parametrize(
    ("value", "alpha", "cause"),
    [
        (np.float32("nan"), 8, "not finite"),
        (np.float32("-inf"), 0, "not finite"),
        (np.float32(1e5), 4, "not finite in float16"),
        (np.float32(4e4), 8, "not finite in float16 once scaled by 2"),
        (np.float32(0), 1e300, "once scaled"),
        (np.int32(1), 8, "unsupported type int32"),
    ],
)
def test_values_that_are_refused(value, alpha, cause, config, tmp_path):
    tensors = make_lora() | {B: np.full((64, 4), value)}
    folder = write_adapter(tmp_path, LORA | {"lora_alpha": alpha}, tensors)
    assert cause in refusal(AdapterStore(config, np.float16, 4, unpacked), folder)


def test_a_rank_above_the_limit(store, tmp_path):
    folder = write_lora(tmp_path, r=17, rank_pattern={"down_proj": 24})
    assert "max_lora_rank=24" in refusal(store, folder)


@pytest.mark.parametrize(
    ("write", "changes", "cause"),
    [
        (write_lora, {"hidden_size": 32}, "down_proj maps 96 values to 32"),
        (write_lora, {"num_key_value_heads": 4}, "k_proj maps 64 values to 32"),
        (write_lora, {"num_hidden_layers": 3}, "layer 2"),
        (write_lora, {"num_hidden_layers": 1}, "model.layers.1.mlp.down_proj"),
        (write_soft_prompt, {"hidden_size": 32}, "token_dim is 32"),
    ],
)
def test_an_adapter_for_another_model(write, changes, cause, store, tmp_path):
    message = refusal(store, write(tmp_path, BASE | changes))
    assert "another model" in message and cause in message


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_virtual_tokens": 5}, "calls for (5, 64)"),
        ({"num_virtual_tokens": 256}, "num_virtual_tokens must be an integer from 1 to 255"),
        ({"num_transformer_submodules": 2}, "num_transformer_submodules"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
    ],
)
def test_soft_prompts_that_are_refused(changes, cause, store, tmp_path):
    assert cause in refusal(store, edit(write_soft_prompt(tmp_path), **changes))


@pytest.mark.parametrize("write", [write_lora, write_soft_prompt])
def test_any_json_value_is_read_or_refused(write, store, tmp_path):
    path = write(tmp_path) / "adapter_config.json"
    settings, refused = json.loads(path.read_text()), set()
    names = ["rank_pattern", "alpha_pattern", "exclude_modules", "layers_to_transform", "bias"]
    names += ["layers_pattern", "use_rslora", "init_lora_weights", "\ud800"]
    for name in *settings, *names:
        for value in ODD_VALUES:
            path.write_text(json.dumps(settings | {name: value}))
            try:
                store.get(tmp_path)
            except RequestError as error:
                assert str(error).encode().startswith(b"adapter")
                refused.add(name)
    assert refused >= {"peft_type", *names}


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_damaged_and_missing_files(file, store, tmp_path):
    store.get(write_lora(tmp_path))
    os.truncate(tmp_path / file, (tmp_path / file).stat().st_size - 1)
    assert file in refusal(store, tmp_path)
    (tmp_path / file).unlink()
    assert file in refusal(store, tmp_path)
    (tmp_path / file).mkdir()
    assert file in refusal(store, tmp_path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *((name, "a name or a path") for name in (None, 3, "", b"folder")),
        ("/no/such/folder", "does not exist"),
        (REFERENCES / "absent", "does not exist"),
        (__file__, "is a file"),
        ("~nobody-here/lora", "not a usable path"),
        ("/" + "x" * 5000, "too long"),
        ("/a\0b", "does not exist"),
        ("why is it so?", "cannot be had"),
    ],
    ids=lambda value: ascii(value)[-20:],
)
def test_names_that_are_no_adapter(name, cause, store):
    with pytest.raises(RequestError, match=f"^adapter.*{cause}"):
        store.get(name)


def test_threads_share_one_read(store, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        first, *rest = pool.map(store.get, [write_lora(tmp_path), str(tmp_path)] * 8)
    assert all(adapter is first for adapter in rest)


def test_rewritten_files_are_read_afresh(store, tmp_path):
    first = store.get(write_lora(tmp_path))
    file = tmp_path / "adapter_model.safetensors"
    stat, other = file.stat(), write_lora(tmp_path / "other", seed=1)
    file.write_bytes((other / file.name).read_bytes())
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert_factors(store.get(tmp_path), make_lora(seed=1), lambda *_: 2)
    assert_factors(store.get(edit(tmp_path, lora_alpha=4)), make_lora(seed=1), lambda *_: 1)
    assert_factors(first, make_lora(), lambda *_: 2)


def test_files_that_change_while_they_are_read(store, tmp_path, monkeypatch):
    read = read_adapter
    monkeypatch.setattr(
        "jaxllm.lora.store.read_adapter", lambda folder, *rest: read(edit(folder, r=4), *rest)
    )
    assert "changed while" in refusal(store, write_lora(tmp_path))


def test_the_least_recently_used_adapter_leaves_a_full_cache(config, tmp_path):
    store = AdapterStore(config, np.float32, 4, unpacked, max_bytes=2 * 6 * 64 * 4)
    a, b, c = (write_soft_prompt(tmp_path / name) for name in "abc")
    first, second = store.get(a), store.get(b)
    for folder in a, c:
        store.get(folder)
    assert store.get(a) is first and store.get(b) is not second
    too_large = write_lora(tmp_path / "lora")
    assert store.get(too_large) is store.get(too_large)


def test_the_budget_covers_all_that_a_prompt_reader_keeps(config, tmp_path, monkeypatch):
    """A LoRA of rank 1 on one module is as large as any other once it is packed for the bank."""
    budget, limits = 2**20, Limits(200, 4, 16, 16, 4, 64, max_loras=1, lora_rank=16)
    spec = StepSpec(config, "float32", make_mesh(jax.devices()[:1]), Target(), limits, Tree())
    monkeypatch.setattr(prompts, "AdapterStore", partial(AdapterStore, max_bytes=budget))
    reader, arrays = prompts.PromptReader(spec, None, None, 16), []
    for step in range(20):
        folder = write_lora(tmp_path / str(step), seed=step, r=1, target_modules=["q_proj"])
        lora = reader.read({"prompt_token_ids": [1], "adapter": folder}, {}).lora
        arrays += [weakref.ref(array) for pair in lora.factors for array in pair]
    assert budget / 2 < sum(array().nbytes for array in arrays if array() is not None) <= budget
