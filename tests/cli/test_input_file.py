import json

import pytest

from jaxllm import RequestError
from jaxllm.cli.input_file import read_records

CHAT = [{"role": "user", "content": "Hi"}]


def read(folder, name, data, as_prompts=True):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return [record.content for record in read_records(folder / name, as_prompts=as_prompts)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_stays_text(encoding, newline, tmp_path):
    lines = ['{"prompt": "é"}', "", " # a\u2028b, c ", "123"]
    data = newline.join(lines).encode(encoding)
    assert read(tmp_path, "a.txt", data) == [line for line in lines if line]
    assert read(tmp_path, "a.txt", data, as_prompts=False) == ["\n".join(lines)]


def test_json(tmp_path):
    chat = '[{"role": "user", "content": "Hi"}]'
    items = [
        '"a\\nb"',
        '{"prompt": "c", "id": 1}',
        '{"text": "d"}',
        f'{{"messages": {chat}}}',
        chat,
    ]
    expected = ["a\nb", "c", "d", CHAT, CHAT]
    assert read(tmp_path, "a.JSONL", "\n\n".join(items)) == expected
    assert read(tmp_path, "a.json", f"[{', '.join(items)}]") == expected


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_indented_json(name, tmp_path):
    assert read(tmp_path, name, json.dumps(["a", {"messages": CHAT}], indent=2)) == ["a", CHAT]
    assert read(tmp_path, name, json.dumps({"messages": CHAT}, indent=2)) == [CHAT]


def test_rows_with_a_prompt_and_a_text_or_with_nothing(tmp_path, caplog):
    data = '{"prompt": "a", "text": "b"}\n{"prompt": " ", "text": ""}'
    assert read(tmp_path, "a.jsonl", data) == ["a"]
    assert "a.jsonl, line 2" in caplog.text
    assert read(tmp_path, "a.jsonl", data, as_prompts=False) == ["b"]


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("a.txt", " \n", "is empty"),
        ("a.json", "[]", "is empty"),
        ("a.txt", b"a\ncaf\xe9", "line 2 is not UTF-8"),
        ("a.txt", "ab".encode("utf-16-le"), "zero byte"),
        ("a.jsonl", '"a"\n\n{"prompt": ', "line 3 is not JSON"),
        ("a.jsonl", '{"question": "a"}', "line 1: a record must"),
        ("a.jsonl", '// note\n"a"', "line 1 is not JSON.*// note"),
        ("a.json", '["a", 5]', "item 2: a record must"),
        ("a.jsonl", '"\\ud800"', "line 1: the text"),
    ],
)
def test_a_bad_file_is_named_with_its_line(name, data, reason, tmp_path):
    with pytest.raises(RequestError, match=reason):
        read(tmp_path, name, data)
