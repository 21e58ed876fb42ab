import json

import huggingface_hub
import pytest
from huggingface_hub.errors import RemoteEntryNotFoundError
from tqdm import tqdm

from jaxllm import CheckpointError
from jaxllm.checkpoint.source import Source

COMMIT = "c0ffee00" * 5


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """An offline cache that holds the config of some/model."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repo = tmp_path / "models--some--model"
    (snapshot := repo / "snapshots" / COMMIT).mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(COMMIT)
    (snapshot / "config.json").write_text("{}")
    return snapshot


def write_index(snapshot, name, shard):
    (snapshot / f"{name}.index.json").write_text(json.dumps({"weight_map": {"w": shard}}))


def test_offline_the_cached_format_is_used(snapshot):
    write_index(snapshot, "model.safetensors", "1.safetensors")
    with pytest.raises(CheckpointError, match="some/model cannot be had"):
        Source.find("some/model").weight_files()
    write_index(snapshot, "pytorch_model.bin", "1.bin")
    (snapshot / "1.bin").touch()
    assert Source.find("some/model").weight_files() == {snapshot / "1.bin": {"w"}}


def test_a_cached_model_outlives_a_hub_error(snapshot, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *args, **kwargs: 1 / 0)
    assert Source.find("some/model").folder == snapshot


@pytest.mark.parametrize("name", ["other/model", "why is it so?", "x" * 300, "~nobody-here/m"])
def test_a_name_that_is_nowhere(name, snapshot):
    with pytest.raises(CheckpointError, match=name[:6]):
        Source.find(name)


def test_only_one_format_is_downloaded_at_the_commit_of_the_config(snapshot, monkeypatch):
    class Absent(RemoteEntryNotFoundError):
        def __init__(self):
            pass

    def download(repo_id, file, revision):
        assert (repo_id, revision) == ("some/model", COMMIT)
        if file not in ("1.safetensors", "pytorch_model.bin"):
            raise Absent
        (snapshot / file).touch()

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    write_index(snapshot, "model.safetensors", "1.safetensors")
    assert list(Source.find("some/model").weight_files()) == [snapshot / "1.safetensors"]
    assert not (snapshot / "pytorch_model.bin").exists()


def test_only_a_real_download_is_announced(snapshot, monkeypatch, capsys, caplog):
    def download(repo_id, revision, allow_patterns, tqdm_class):
        (tqdm_class or tqdm)(desc="Fetching small files").close()
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr("jaxllm.checkpoint.hub.fetch_file", lambda *a: (snapshot / a[2]).touch())
    caplog.set_level("INFO", "jaxllm")
    Source.find("new/model").weight_files()
    Source.find("some/model").weight_files()
    assert caplog.messages == [
        "Looking for new/model on the Hugging Face hub",
        "Downloading the weights of new/model",
    ]
    assert not capsys.readouterr().err


def test_a_folder_has_no_revisions(tmp_path):
    with pytest.raises(CheckpointError, match="revision v2 applies only to a hub id"):
        Source.find(str(tmp_path), "v2")


def test_a_revision_that_is_missing_is_named(snapshot):
    with pytest.raises(CheckpointError, match="its revision 'mian' cannot be had"):
        Source.find("some/model", "mian")
