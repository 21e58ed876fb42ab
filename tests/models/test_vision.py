import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxllm import CheckpointError
from jaxllm.inputs.chat.template import ChatTemplate
from jaxllm.layers.context import TrainingContext
from tests.support import vision
from tests.support.checkpoints import config_of
from tests.support.image_readers import open_decoder, open_reader
from tests.support.tiny_models import BASE, make_tensors, write_model
from tests.support.vision import CASES, PROMPT, TEXT, VISION, picture, recorded, write_vision_model


def check_rows(ids, rows, grids, record):
    assert ids == record["prompt"]
    np.testing.assert_allclose(vision.sample(rows), record["rows"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_ids_and_rows_equal_those_of_transformers(name, tmp_path):
    size, changes = CASES[name]
    reader, tokenizer = open_reader(write_vision_model(tmp_path, preprocessor=changes))
    check_rows(*reader.expand(tokenizer.encode(PROMPT), picture(*size), 512), recorded(name))


def test_a_chat_with_two_images_through_the_decoder(tmp_path):
    record = recorded("two images")
    reader, tokenizer = open_reader(write_vision_model(tmp_path))
    _, ids, images, _ = ChatTemplate(tokenizer, reads_images=True).render(vision.two_image_chat())
    ids, rows, _ = reader.expand(ids, images, 512)
    check_rows(ids, rows, None, record)

    @jax.jit
    def logprobs(model, whole):
        ctx = TrainingContext(jnp.arange(len(whole)))
        x = model.embed(whole, ctx).at[np.flatnonzero(np.equal(ids, reader.token_id))].set(rows)
        hidden = model.norm(model.forward(x, ctx)[len(ids) - 1 :])
        return jax.nn.log_softmax(model.logits(hidden, ctx))

    found = np.asarray(logprobs(open_decoder(tmp_path), np.array(ids + record["tokens"][:-1])))
    assert found.argmax(axis=-1).tolist() == record["tokens"]
    for row, top in zip(found, record["top"], strict=True):
        np.testing.assert_allclose(row[list(map(int, top))], list(top.values()), atol=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.15), ("float16", 0.02)])
def test_16_bit_types_on_the_first_of_two_devices(dtype, tolerance, tmp_path):
    reader, _ = open_reader(write_vision_model(tmp_path), dtype=dtype, tensor_parallel_size=2)
    for leaf in jax.tree.leaves(reader._run_tower.__wrapped__.args[1]):
        assert (leaf.dtype.name, leaf.devices()) == (dtype, {jax.devices()[0]})
    _, rows, _ = reader.expand([reader.token_id], picture(*CASES["wide"][0]), 512)
    assert rows.dtype == np.float32
    np.testing.assert_allclose(vision.sample(rows), recorded("wide")["rows"], atol=tolerance)


def test_dummy_weights_need_no_file(tmp_path):
    (write_vision_model(tmp_path) / "model.safetensors").unlink()
    reader, _ = open_reader(tmp_path, load_format="dummy")
    _, rows, _ = reader.expand([reader.token_id], picture(90, 25), 512)
    assert rows.shape == (36, 64)
    assert 0 < rows.std() < 10


def test_the_text_config_follows_the_rules_of_transformers(tmp_path):
    text = {"tie_word_embeddings": True, "architectures": ["VLlama3ForCausalLM"]}
    config = config_of(write_vision_model(tmp_path, text_config=text, torch_dtype="float16"))
    assert (config.hidden_size, config.num_heads, config.num_layers) == (4096, 32, 32)
    assert (config.tied_embeddings, config.stored_dtype) == (False, "float16")

    tensors = vision.all_tensors()
    del tensors["lm_head.weight"]
    write_vision_model(tmp_path, tensors=tensors, tie_word_embeddings=True)
    embedding = tensors["model.text_model.embed_tokens.weight"]
    np.testing.assert_array_equal(open_decoder(tmp_path).projection, embedding)


def test_settings_nested_in_the_processor_config_come_first(tmp_path):
    write_vision_model(tmp_path, preprocessor={"do_image_splitting": False})
    nested = {"image_processor": vision.PREPROCESSOR}
    (tmp_path / "processor_config.json").write_text(json.dumps(nested))
    reader, tokenizer = open_reader(tmp_path)
    check_rows(*reader.expand(tokenizer.encode(PROMPT), picture(90, 25), 512), recorded("wide"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vision_config": VISION | {"hidden_act": "relu"}}, "vision_config.hidden_act"),
        ({"vision_config": VISION | {"num_channels": 1}}, "vision_config.num_channels"),
        ({"vision_config": VISION | {"image_size": [24, 48]}}, "vision_config.image_size"),
        ({"vision_config": VISION | {"num_attention_heads": 5}}, "num_attention_heads"),
        ({"vision_config": VISION | {"num_hidden_layers": 1}}, "no place for.*encoder.layers.1"),
        ({"vision_config": VISION | {"num_hidden_layers": 3}}, "lacks.*encoder.layers.2"),
        ({"vision_config": []}, "vision_config must be an object"),
        ({"text_config": TEXT | {"hidden_size": 0}}, "text_config.hidden_size"),
        ({"text_config": TEXT | {"model_type": "gemma"}}, "gemma"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"scale_factor": 4}, "scale_factor"),
        ({"scale_factor": 3}, "image_seq_len must be 4"),
        ({"image_token_id": 301}, "image_token_id=301"),
        ({"preprocessor": {"max_image_size": {"longest_edge": 48}}}, "max_image_size"),
        ({"preprocessor": {"size": {"shortest_edge": 48}}}, "size must be"),
        ({"preprocessor": {"image_std": [1, 0, 1]}}, "image_std"),
        ({"preprocessor": {"image_processor_type": "CLIPImageProcessor"}}, "image_processor_type"),
    ],
)
def test_what_is_not_supported_is_named(changes, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        open_reader(write_vision_model(tmp_path, **changes))


def test_a_tensor_of_neither_model_is_refused(tmp_path):
    tensors = vision.all_tensors() | {"model.audio.weight": np.ones(2, np.float32)}
    with pytest.raises(CheckpointError, match=r"no place for: model\.audio\.weight$"):
        open_decoder(write_vision_model(tmp_path, tensors=tensors))


def test_a_text_model_has_no_reader_and_no_place_for_a_tower(tmp_path):
    assert open_reader(write_model(tmp_path))[0] is None
    save_file(make_tensors(BASE) | vision.vision_tensors(), tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"no place for: model\.connector"):
        open_decoder(tmp_path)
