"""Models, heads and adapters from a hub on loopback: whole, or refused by name."""

import json
import shutil

import numpy as np
import pytest
from huggingface_hub import hf_hub_download, snapshot_download

from jaxllm import CheckpointError, RequestError
from jaxllm.config import EngineOptions
from jaxllm.engine.loader import load_tokenizer
from jaxllm.inputs.generation_config import read_generation_config
from jaxllm.lora.store import AdapterStore
from jaxllm.speculative.medusa.load import find_heads, has_heads, locate_heads
from jaxllm.weights.source import Source
from jaxllm.weights.tensors import list_tensors
from tests.support.adapters import write_lora
from tests.support.checkpoints import config_of
from tests.support.engines import REFERENCES
from tests.support.heads import make_heads, write_heads
from tests.support.hub import serving
from tests.support.pooling import write_modules
from tests.support.tiny_models import write_config
from tests.support.tokenizers import TEMPLATE

MODEL = "some/model"
# What version 0.1 gave `snapshot_download`.
FIRST_PATTERNS = [
    *("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "special_tokens_map.json"),
    *("added_tokens.json", "medusa_tree.json", "preprocessor_config.json", "processor_config.json"),
    *("chat_template.json", "hf_quant_config.json", "quantize_config.json", "jaxllm.json"),
    *("additional_chat_templates/*.jinja", "model.safetensors.index.json"),
    "pytorch_model.bin.index.json",
]
either_hub = pytest.mark.parametrize("is_mirror", [False, True], ids=["hub", "mirror"])
either_outage = pytest.mark.parametrize("outage", ["offline", "429"])


@pytest.fixture
def remote(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "remote")
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    (folder / "tekken.json").write_text("not needed beside a tokenizer.json")
    return folder


@pytest.fixture
def hub(remote, tmp_path, monkeypatch):
    with serving(tmp_path / "cache", monkeypatch) as hub:
        hub.publish(MODEL, remote)
        yield hub


@pytest.fixture
def cut_off(hub, monkeypatch):
    def cut_off(outage="offline"):
        hub.limited = "."
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", outage == "offline")

    return cut_off


def assert_whole(source):
    assert read_generation_config(source.folder).end_token_ids == {7, 9}
    assert (source.folder / "chat_template.jinja").read_text() == TEMPLATE
    assert (source.folder / "tokenizer.json").is_file()
    assert list(source.weight_files()) == [source.folder / "model.safetensors"]


def values(source):
    return {name: t.read().tobytes() for name, t in list_tensors(source.weight_files()).items()}


def write_index(folder, name, *shards):
    weight_map = {f"w{i}": shard for i, shard in enumerate(shards)}
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for shard in shards:
        (folder / shard).write_text(shard)


@either_hub
def test_an_embedding_model_comes_with_its_pooling_or_not_at_all(is_mirror, hub, remote):
    write_config(remote, architectures=["LlamaModel"])
    hub.publish(MODEL, write_modules(remote, pooling={"pooling_mode": "mean"}))
    hub.is_mirror = is_mirror
    for file in "modules.json", "1_Pooling":
        hub.limited = file
        with pytest.raises(CheckpointError, match=f"lacks.* {file}.*429"):
            Source.find(MODEL)
    hub.limited = None
    with pytest.raises(CheckpointError, match="pooling mode mean"):
        config_of(Source.find(MODEL).folder)


@either_outage
def test_a_partial_cache_is_refused_by_name(outage, hub, cut_off):
    for file in "config.json", "tokenizer_config.json", "model.safetensors":
        hf_hub_download(MODEL, file)
    cut_off(outage)
    doubtful = r"chat_template\.jinja, .*generation_config\.json, .*tokenizer\.json"
    with pytest.raises(CheckpointError, match=f"{doubtful}.*some/model may have"):
        Source.find(MODEL)
    with pytest.raises(CheckpointError, match=doubtful):
        load_tokenizer(None, EngineOptions(tokenizer=MODEL))


@either_hub
def test_one_failed_download_is_named_and_then_made_up(is_mirror, hub):
    hf_hub_download(MODEL, "config.json")
    hub.is_mirror, hub.limited = is_mirror, "generation_config"
    with pytest.raises(CheckpointError, match=r"lacks.* generation_config\.json.*429"):
        Source.find(MODEL)
    hub.limited = None
    assert_whole(Source.find(MODEL))


@either_hub
@either_outage
def test_a_whole_cache_outlives_the_hub(is_mirror, outage, hub, cut_off):
    hub.is_mirror = is_mirror
    assert_whole(Source.find(MODEL))
    assert "tekken.json" not in hub.downloads
    cut_off(outage)
    assert_whole(Source.find(MODEL))
    assert_whole(Source.find(MODEL, hub.heads[MODEL]))


@either_outage
def test_a_cache_that_the_first_release_left(outage, hub, cut_off):
    snapshot_download(MODEL, allow_patterns=FIRST_PATTERNS)
    hf_hub_download(MODEL, "model.safetensors", revision=hub.heads[MODEL])
    cut_off(outage)
    assert_whole(Source.find(MODEL))


@either_hub
def test_the_weights_are_those_of_the_configs_commit(is_mirror, hub, remote):
    hub.is_mirror, before = is_mirror, values(Source(remote))
    source = Source.find(MODEL)
    write_heads(remote, make_heads(), "model.safetensors")
    hub.publish(MODEL, remote)
    assert values(source) == before
    assert values(Source.find(MODEL)) == values(Source(remote)) != before


@either_hub
def test_the_template_for_tools_comes_too(is_mirror, hub, remote):
    (remote / "additional_chat_templates").mkdir()
    (remote / "additional_chat_templates/tool_use.jinja").write_text("tools")
    hub.is_mirror = is_mirror
    hub.publish(MODEL, remote)
    tokenizer = load_tokenizer(Source.find(MODEL), EngineOptions())
    assert tokenizer.pretrained.chat_template == {"default": TEMPLATE, "tool_use": "tools"}


def test_tekken_is_fetched_if_it_is_the_only_vocabulary(hub, remote):
    (remote / "tokenizer.json").unlink()
    hub.publish(MODEL, remote)
    assert (Source.find(MODEL).folder / "tekken.json").is_file()


def test_only_one_format_is_downloaded_and_a_cached_one_is_used(hub, remote, cut_off):
    (remote / "model.safetensors").unlink()
    write_index(remote, "model.safetensors", "1.safetensors", "2.safetensors")
    write_index(remote, "pytorch_model.bin", "1.bin")
    hub.publish(MODEL, remote)
    source = Source.find(MODEL)
    assert [path.name for path in source.weight_files()] == ["1.safetensors", "2.safetensors"]
    assert "1.bin" not in hub.downloads

    hf_hub_download(MODEL, "1.bin")
    cut_off()
    for path in source.weight_files():
        path.unlink()
    assert Source.find(MODEL).weight_files() == {source.folder / "1.bin": {"w0"}}
    (source.folder / "1.bin").unlink()
    with pytest.raises(CheckpointError, match=r"lacks 1\.safetensors, 2\.safetensors, which"):
        Source.find(MODEL).weight_files()


@either_hub
def test_a_converted_folder(is_mirror, hub, cut_off):
    hub.is_mirror, hub.limited = is_mirror, "lm_head.weight/c"
    hub.publish(MODEL, converted := REFERENCES / "converted.v1")
    with pytest.raises(CheckpointError, match=r"lacks.* weights/lm_head\.weight/c/0/0.*429"):
        Source.find(MODEL).weight_files()
    hub.limited = None
    assert values(Source.find(MODEL)) == values(Source(converted))
    cut_off()
    assert values(Source.find(MODEL)) == values(Source(converted))


def test_heads_that_cannot_be_had_are_not_taken_for_absent(hub, remote):
    write_heads(write_config(remote, medusa_num_heads=3), make_heads())
    hub.publish(MODEL, remote)
    hub.limited = "medusa_lm_head"
    with pytest.raises(CheckpointError, match=r"lacks medusa_lm_head\.safetensors"):
        has_heads(Source.find(MODEL))
    hub.limited = None
    assert has_heads(Source.find(MODEL))


def test_a_repository_with_nothing_but_heads(hub, remote, tmp_path, cut_off):
    hub.publish("some/heads", write_heads(tmp_path / "heads", make_heads()))
    for _ in "online", "offline":
        heads = find_heads(*locate_heads("some/heads"), config_of(remote))
        assert heads.shape.num_heads == 3
        cut_off()


@either_hub
def test_an_adapter_keeps_its_first_commit(is_mirror, hub, remote, tmp_path):
    store = AdapterStore(config_of(remote), np.float32, 16, pack=lambda lora: lora)
    hub.publish("some/lora", first := write_lora(tmp_path / "first"))
    hub.is_mirror, hub.limited = is_mirror, "adapter_model"
    with pytest.raises(RequestError, match=r"lacks adapter_model\.safetensors"):
        store.get("some/lora")
    hub.limited = None
    adapter = store.get("some/lora")
    hub.publish("some/lora", write_lora(tmp_path / "second", seed=1))
    assert store.get("some/lora") is adapter and adapter.digest == store.get(first).digest


@either_hub
@pytest.mark.parametrize("name", ["other/model", "why is it so?", "x" * 300, "~nobody-here/m"])
def test_a_name_that_is_nowhere(is_mirror, name, hub):
    hub.is_mirror = is_mirror
    with pytest.raises(CheckpointError, match=name[:6]):
        Source.find(name)


def test_only_a_real_download_is_announced(hub, capsys, caplog):
    caplog.set_level("INFO", "jaxllm")
    source = Source.find(MODEL)
    assert not capsys.readouterr().err
    source.weight_files()
    Source.find(MODEL).weight_files()
    assert [record.message for record in caplog.records if record.name.startswith("jaxllm")] == [
        "Looking for some/model on the Hugging Face hub",
        "Downloading the weights of some/model",
    ]


def test_a_folder_has_no_revisions(tmp_path):
    with pytest.raises(CheckpointError, match="revision v2 applies only to a hub id"):
        Source.find(str(tmp_path), "v2")


def test_a_revision_that_is_missing_is_named(hub):
    with pytest.raises(CheckpointError, match="its revision 'mian' cannot be had"):
        Source.find(MODEL, "mian")


def test_a_copy_of_a_snapshot_that_lacks_a_blob(remote):
    (path := remote / "generation_config.json").unlink()
    path.symlink_to("../../blobs/0123")
    with pytest.raises(CheckpointError, match=r"lead nowhere: generation_config\.json"):
        Source.find(str(remote))
