"""A model's small files as editors save them, and as a clone without Git LFS leaves them."""

import json
import shutil

import pytest

from jaxllm import CheckpointError, load_model
from jaxllm.inputs.generation_config import read_generation_config
from jaxllm.speculative.medusa.tree_file import read_tree
from jaxllm.tokenizer.tokenizer import Tokenizer
from tests.support.checkpoints import config_of
from tests.support.engines import REFERENCES
from tests.support.tokenizers import TEMPLATE

READERS = {
    "config.json": config_of,
    "generation_config.json": read_generation_config,
    "medusa_tree.json": lambda folder: read_tree(folder, num_heads=4),
}


@pytest.fixture
def folder(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    shutil.copy(REFERENCES / "medusa_tree.v1.json", folder / "medusa_tree.json")
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9], "top_p": 0.5}')
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", READERS)
def test_any_editors_form_reads_the_same(folder, name, encoding):
    expected, content = READERS[name](folder), json.loads((folder / name).read_text())
    text = json.dumps(content | {"_note": "é"}, indent="\t", sort_keys=True, ensure_ascii=False)
    (folder / name).write_text(f"\n{text}\n\n", encoding, newline="\r\n")
    assert READERS[name](folder) == expected


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('{\n  // mine\n  "a": 1}', "line 2, at '// mine'"),
        ('{"a": True}', "line 1, at 'True}'"),
        ("<!DOCTYPE html>", "at '<!DOCTYPE html>'"),
        (" \n", "it is empty"),
        ("[[0], [1]]", r"object, not \[\[0\], \[1\]\]"),
    ],
)
@pytest.mark.parametrize("name", READERS)
def test_what_is_not_json_is_shown(folder, name, text, named):
    (folder / name).write_text(text)
    with pytest.raises(CheckpointError, match=f"{name}.*{named}"):
        READERS[name](folder)


def test_a_templates_byte_order_mark_stays_out_of_prompts(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE, "utf-8-sig")
    assert Tokenizer.load(folder).pretrained.chat_template == TEMPLATE
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("a", "utf-8-sig")
    assert Tokenizer.load(folder).pretrained.chat_template == {"default": TEMPLATE, "tool_use": "a"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_tokenizers_file_with_a_byte_order_mark_is_named(folder, name, encoding):
    (folder / name).write_text((folder / name).read_text(), encoding)
    with pytest.raises(CheckpointError, match=f"{name} has a byte-order mark"):
        Tokenizer.load(folder)


@pytest.mark.parametrize(
    ("name", "load"), [("model.safetensors", load_model), ("tokenizer.json", Tokenizer.load)]
)
def test_a_git_lfs_pointer_is_named(folder, name, load):
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(CheckpointError, match=f"{name} is only a Git LFS pointer"):
        load(folder)
