"""Which checkpoints are embedding models or classifiers, and which of those are refused."""

import json

import numpy as np
import pytest

from jaxllm import CheckpointError
from jaxllm.layers.sharding import SHAPES_ONLY
from jaxllm.models.registry import read_config
from jaxllm.weights.load import Checkpoint
from jaxllm.weights.source import Source
from tests.support.pooling import write_modules, write_pooling_model
from tests.support.tiny_models import (
    BASE,
    ONE_A_FAMILY,
    VARIANTS,
    tensor_shapes,
    write_config,
    write_model,
)

BARE = {"architectures": ["LlamaModel"]}


def config_of(folder):
    return read_config(Source(folder))


@pytest.mark.parametrize("variant", ONE_A_FAMILY)
def test_every_family_has_both(variant, tmp_path):
    family = config_of(write_config(tmp_path, **VARIANTS[variant])).family
    stem = family.architectures[0].removesuffix("ForCausalLM")
    names = tensor_shapes(BASE | VARIANTS[variant]).keys() - {"lm_head.weight"}
    for suffix, stored in [
        ("Model", {name.removeprefix("model.") for name in names}),
        ("ForSequenceClassification", names | {"score.weight"}),
    ]:
        config = config_of(
            write_config(tmp_path, **VARIANTS[variant], architectures=[stem + suffix])
        )
        tensors = config.without_unused(dict.fromkeys([*stored, "lm_head.weight"]))
        shaped = dict.fromkeys(tensors, np.empty((1, 1)))
        expected = config.build(SHAPES_ONLY).weight_map().in_layout_of(shaped).shapes
        assert config.family is family and expected.keys() == tensors.keys()


def test_a_multimodal_classifier_reads_its_padding_from_the_decoder(tmp_path):
    settings = {"model_type": "gemma3", "architectures": ["Gemma3ForSequenceClassification"]}
    settings |= {"num_labels": 1, "text_config": BASE | VARIANTS["gemma3"] | {"pad_token_id": 4}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    pooler = config_of(tmp_path).pooler
    assert (pooler.labels, pooler.pad_token_id, pooler.activation) == (("LABEL_0",), 4, "sigmoid")


def test_the_modules_say_what_a_model_is(tmp_path):
    assert config_of(write_config(tmp_path)).pooler is None
    assert config_of(write_modules(tmp_path, ["Transformer", "LogitScore"])).pooler is None
    assert config_of(write_modules(tmp_path)).pooler.activation == "normalize"
    write_modules(tmp_path, ["Transformer", "Pooling"], {"pooling_mode": "lasttoken"})
    assert config_of(tmp_path).pooler.activation is None


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("1_Pooling/config.json", {"pooling_mode_mean_tokens": True}, "mode mean_tokens is not"),
        ("1_Pooling/config.json", {"pooling_mode": ["lasttoken", "max"]}, "lasttoken and max"),
        ("1_Pooling/config.json", {}, "mode mean is not"),
        ("modules.json", [{"type": t} for t in ("Transformer", "Pooling", "a.Dense")], "Dense"),
        ("modules.json", {"type": "Pooling"}, "a list of objects"),
        ("sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {}}}, "processing_kwargs"),
        ("config.json", BASE | BARE | {"is_causal": False}, "is_causal"),
        ("config.json", BASE | {"auto_map": {"AutoModel": "own.Model"}}, "both directions"),
        ("config.json", BASE | {"architectures": ["LlamaBiModel"]}, "LlamaBiModel with"),
        ("config.json", BASE | {"architectures": ["Qwen2Model"]}, "model_type='llama'"),
    ],
)
def test_pooling_that_is_refused(file, content, cause, tmp_path):
    (write_modules(write_config(tmp_path)) / file).write_text(json.dumps(content))
    with pytest.raises(CheckpointError, match=cause):
        config_of(tmp_path)


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_weights_say_whether_there_is_an_lm_head(is_tied, tmp_path):
    bare = write_pooling_model(tmp_path / "bare", "qwen3 embedding", tie_word_embeddings=is_tied)
    assert not config_of(bare).has_lm_head
    whole = write_modules(write_model(tmp_path / "whole", tie_word_embeddings=is_tied))
    config = config_of(whole)
    assert config.has_lm_head and config.tied_embeddings == is_tied
    assert (config.pooler.activation, config.pooler.refusal) == ("normalize", None)
    assert config.renamed({"layers.0.a": 0}) == {"model.layers.0.a": 0}
    assert config.renamed({"medusa_head.0": 0}) == {"medusa_head.0": 0}
    write_config(whole, tie_word_embeddings=is_tied, auto_map={"AutoModel": "own.Model"})
    assert "both directions" in config_of(whole).pooler.refusal


def test_an_index_shows_an_lm_head_with_no_shard_at_hand(tmp_path):
    index = {"weight_map": {"lm_head.weight": "absent.safetensors"}}
    write_modules(write_config(tmp_path))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert config_of(tmp_path).has_lm_head


def test_a_default_prompt_is_pointed_out(tmp_path, caplog):
    settings = {"prompts": {"query": "Ask: "}, "default_prompt_name": "query"}
    write_modules(write_config(tmp_path))
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(settings))
    config_of(tmp_path)
    assert "default prompt, 'Ask: '" in caplog.text


def test_a_head_of_another_size_is_refused(tmp_path):
    folder = write_pooling_model(tmp_path, "llama labels", id2label=None)
    with pytest.raises(CheckpointError, match=r"score.weight has shape \(3, 64\).*\(2, 64\)"):
        Checkpoint.open(Source(folder)).plan(SHAPES_ONLY)
