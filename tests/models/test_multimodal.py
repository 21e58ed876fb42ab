"""Multimodal checkpoints whose decoder is loaded alone."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxllm import LLM, CheckpointError, NGram, RequestError, load_model
from tests.models.test_families import CRAMPED, logits
from tests.support.adapters import LORA, make_lora, write_adapter, write_lora
from tests.support.commands import run
from tests.support.engines import assert_equals_recording, assert_same, greedy, recorded
from tests.support.tiny_models import BASE, VARIANTS, changed, make_tensors, write_model
from tests.support.vision import picture

WRAPPERS = {
    "gemma3": "Gemma3",
    "gemma4 E": "Gemma4",
    "gemma4 unified": "Gemma4_Unified",
    "ministral3": "Mistral3",
}


def as_in_files(tensors):
    towers = "vision_tower.patch_conv.weight", "multi_modal_projector.norm.weight"
    return {f"language_model.{name}": t for name, t in tensors.items()} | dict.fromkeys(
        towers, np.ones(3, np.float32)
    )


def as_in_memory(tensors):
    renamed = {name.replace("model.", "model.language_model."): t for name, t in tensors.items()}
    towers = (
        "vision_tower.patch_conv",
        "audio_tower.output_proj",
        "embed_audio.embedding_projection",
    )
    return renamed | {f"model.{name}.weight": np.ones(3, np.float32) for name in towers}


def write_wrapped(folder, name, layout):
    text = BASE | VARIANTS[name]
    config = {
        "model_type": WRAPPERS[name].lower(),
        "architectures": [f"{WRAPPERS[name].replace('_', '')}ForConditionalGeneration"],
        "text_config": text,
        "tie_word_embeddings": bool(text.get("tie_word_embeddings")),
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(layout(make_tensors(text)), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("layout", [as_in_files, as_in_memory])
@pytest.mark.parametrize("name", WRAPPERS)
def test_the_decoder_equals_one_saved_alone(name, layout, tmp_path):
    alone = write_model(tmp_path / "alone", **VARIANTS[name])
    wrapped = write_wrapped(tmp_path / "wrapped", name, layout)
    run("convert", wrapped, out := tmp_path / "out", "--quantization", "int8")
    for found, quantization in (wrapped, None), (out, "int8"):
        expected = logits(load_model(alone, quantization=quantization))
        np.testing.assert_allclose(logits(load_model(found)), expected, atol=1e-5)


def test_the_unused_kv_projections_of_gemma_4_are_skipped(tmp_path):
    config, alone = BASE | VARIANTS["gemma4 E"], write_model(tmp_path / "a", **VARIANTS["gemma4 E"])
    unshared = make_tensors(config | {"num_kv_shared_layers": 0})
    published = write_model(tmp_path / "b", **config)
    save_file(unshared | make_tensors(config), published / "model.safetensors")
    np.testing.assert_array_equal(logits(load_model(published)), logits(load_model(alone)))


def test_a_text_model_has_no_tower_to_skip(tmp_path):
    tensors = make_tensors(BASE) | {"vision_tower.weight": np.ones(3, np.float32)}
    save_file(tensors, write_model(tmp_path) / "model.safetensors")
    with pytest.raises(CheckpointError, match="no place for: vision_tower"):
        load_model(tmp_path)


@pytest.mark.slow
def test_images_are_refused_and_updates_and_adapters_take_every_layout(tmp_path):
    config, [record, _] = BASE | VARIANTS["ministral3"], recorded("ministral3")
    folder, tensors = write_wrapped(tmp_path / "m", "ministral3", as_in_files), make_tensors(config)
    prompt, params = {"prompt_token_ids": record["prompt"]}, greedy(24, logprobs=5)
    factors = {
        name.replace(".layers.", ".language_model.layers."): factor
        for name, factor in make_lora(config).items()
    }
    factors["base_model.model.model.vision_tower.layers.0.q_proj.lora_A.weight"] = np.ones((4, 3))
    adapters = write_adapter(tmp_path / "a", LORA, factors), write_lora(tmp_path / "b", config)

    with LLM(folder, drafter=NGram(), **CRAMPED) as llm:
        with pytest.raises(RequestError, match=r"images: .* vision tower is not loaded"):
            llm.generate(prompt | {"images": [picture(8, 8)]}, params)
        assert_same(*(llm.generate(prompt | {"adapter": a}, params) for a in adapters))
        for update in as_in_files(tensors), as_in_memory(tensors), folder:
            llm.update_weights(changed(tensors))
            llm.update_weights(update)
            assert_equals_recording(llm.generate(prompt, params), [record])
        with pytest.raises(CheckpointError, match="under two names"):
            llm.update_weights(tensors | as_in_files(tensors))
