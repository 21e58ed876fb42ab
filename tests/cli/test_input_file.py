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
        ("a.jsonl", '{"topic": "a"}', "line 1: a record must"),
        ("a.jsonl", '// note\n"a"', "line 1 is not JSON.*// note"),
        ("a.json", '["a", 5]', "item 2: a record must"),
        ("a.jsonl", '"\\ud800"', "line 1: the text"),
    ],
)
def test_a_bad_file_is_named_with_its_line(name, data, reason, tmp_path):
    with pytest.raises(RequestError, match=reason):
        read(tmp_path, name, data)


def records(folder, name, data, as_prompts=True):
    text = data if isinstance(data, str) else "\n".join(map(json.dumps, data))
    (folder / name).write_bytes(text.encode())
    return read_records(folder / name, as_prompts=as_prompts)


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


TABLE = 'id,prompt\n1,"Hello, world"\n2,"Two\nlines"\n'


@pytest.mark.parametrize(
    "data",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        'ID ; Prompt \n1;Hello, world\n;\n\n2;"Two\nlines"\n;\n',
        'prompt\tid\nHello, world\t1\n"Two\nlines"\t2',
        'sep=|\nid|prompt\n1|Hello, world\n2|"Two\nlines"',
        '"Custom ID", "PROMPT",\n"1", "Hello, world",\n"2", "Two\nlines",',
        f"Prompts of May,\nExported,today\n,\n{TABLE}",
        f"Text\n\n{TABLE}",
        f"Input,May\n,\n{TABLE}",
        f"Exported,today\n{TABLE}",
        TABLE.replace("prompt", "Question"),
        TABLE.replace("\n2", "\nid,prompt\n2"),  # two files, joined
        f"```csv\n{TABLE}```\n",
        ',id,prompt,topic\n0,1,"Hello, world",text\n1,2,"Two\nlines"',
    ],
)
def test_a_table_as_spreadsheets_save_it(data, tmp_path):
    assert read(tmp_path, "a.CSV", data) == ["Hello, world", "Two\nlines"]
    assert [record.id for record in records(tmp_path, "a.tsv", data)] == ["1", "2"]


@pytest.mark.parametrize("header", ["Prompt\n", ""])
def test_a_table_of_one_column(header, tmp_path):
    data = f'{header}Why not?\nYes, and; no\n"Say ""hi"", twice"\n  \n{"x" * 200_000}'
    expected = ["Why not?", "Yes, and; no", 'Say "hi", twice', "x" * 200_000]
    assert read(tmp_path, "a.csv", data) == expected


@pytest.mark.parametrize("padding", [",,", ";", "\t"])
def test_one_column_with_no_header_beside_empty_ones(padding, tmp_path):
    data = f'写一首关于猫的诗{padding}\n"Yes, and; no"{padding}\n{padding}\n'
    assert read(tmp_path, "a.csv", data) == ["写一首关于猫的诗", "Yes, and; no"]


@pytest.mark.parametrize(
    ("data", "prompt"),
    [
        ("prompt\nList its name, id, text, and date\nWhy?", "List its name, id, text, and date"),
        ('id,prompt\n1,"Read\nid;text;answer\n1;a;b\n2;c;d"\n2,Why?', "Read\nid;text;answer\n1"),
        ("n,prompt,in,out\n1,Sing.,text,answer\n2,Why?,text,answer", "Sing."),
    ],
)
def test_a_row_that_holds_names_of_columns_is_no_header(data, prompt, tmp_path):
    first, second = read(tmp_path, "a.csv", data)
    assert (first[: len(prompt)], second) == (prompt, "Why?")


def test_a_column_with_no_name_is_listed_as_unused(tmp_path, caplog):
    assert read(tmp_path, "a.csv", "prompt,,\nWhy?,,a note") == ["Why?"]
    assert "a.csv: column_3" in caplog.text


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        ("id,riddle\n1,Why?", "no column named prompt.*id,riddle"),
        ("id,riddle,type\n1,Why?,text\n2,What?,image", "no column named prompt"),
        ("riddle,notes\nWhy?,\nHow?,\nWho?,hard\nWhat?,", "no column named prompt"),
        ("id,prompt,,\n1,Hello, world,,", "line 2 has more cells"),
        ("riddle,,\nWhy?,,", "no column named prompt"),
        ("1;Why?\n2;How?", "no column named prompt"),
        *(
            (f"{name}\nWhy?", "no column named prompt")
            for name in ("riddle", "Riddle:", "User-Prompt", "Вопрос", "问题")
        ),
        ('id,prompt\n1,"a\nb"\n2,Hello, world', "line 4 has more cells"),
        ('id,prompt\n1,a\n2,"b\n3,c\n', "line 3: a cell that begins with a double quote"),
        ("prompt,Prompt\na,b", "two columns named prompt"),
        ("id,prompt\n", "is empty"),
    ],
)
def test_an_ambiguous_table_is_refused(data, reason, tmp_path):
    with pytest.raises(RequestError, match=reason):
        read(tmp_path, "a.csv", data)


def test_skipped_records_keep_their_positions(tmp_path):
    def ids(name, data):
        return [record.id for record in records(tmp_path, name, data)]

    lines = '"a"\n\n{"prompt": ""}\n"b"\n{"id": 0.5, "prompt": "c"}\n{"id": null, "text": "d"}'
    assert ids("a.jsonl", lines) == [0, 2, 0.5, 4]
    assert ids("a.txt", "a\n\nb\n") == [0, 2]
    assert ids("a.csv", "prompt,topic\na,x\n,y\n,\nb,z") == [0, 2]


@pytest.mark.parametrize("as_prompts", [True, False])
@pytest.mark.parametrize("other", [{"conversation": "c17"}, {"conversation": 17}, {"messages": ""}])
def test_a_text_beside_a_label_that_is_named_as_a_conversation(other, as_prompts, tmp_path):
    [record] = records(tmp_path, "a.jsonl", [{"text": "Q", "answer": "A"} | other], as_prompts)
    assert (record.content, record.answer) == ("Q", None if as_prompts else "A")


def test_alpaca_records(tmp_path, caplog):
    row = {"instruction": "Add.", "input": "1 2", "output": "3"}
    data = [row, row | {"input": "", "system": "Be brief.", "history": [["Hi", "Ho"]]}]
    earlier = turns(("system", "Be brief."), ("user", "Hi"), ("assistant", "Ho"), ("user", "Add."))
    plain, talk = records(tmp_path, "a.jsonl", data, as_prompts=False)
    assert (plain.content, plain.answer) == ("Add.\n\n1 2", "3")
    assert talk.content == earlier + turns(("assistant", "3"))
    assert not caplog.text
    assert [r.content for r in records(tmp_path, "a.jsonl", data)] == ["Add.\n\n1 2", earlier]
    assert "a.jsonl: output" in caplog.text


def test_sharegpt_records(tmp_path):
    function = {"name": "add", "arguments": {"a": 1}}
    said = ("human", "Hi"), ("function_call", json.dumps(function)), ("observation", "2")
    row = {
        "id": "x",
        "conversations": [{"from": who, "value": text} for who, text in (*said, ("gpt", "Two"))],
        "system": "Be brief.",
        "tools": '[{"name": "add"}]',
    }
    [whole] = records(tmp_path, "a.jsonl", [row], as_prompts=False)
    call = {"id": "c00010000", "type": "function", "function": function}
    assert whole.content == [
        *turns(("system", "Be brief."), ("user", "Hi")),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": call["id"]},
        *turns(("assistant", "Two")),
    ]
    [asked] = records(tmp_path, "a.jsonl", [row])
    assert (asked.id, asked.content) == ("x", whole.content[:-1])
    assert asked.body == {"tools": [{"type": "function", "function": {"name": "add"}}]}


@pytest.mark.parametrize(
    ("row", "content", "answer"),
    [
        ({"prompt": "Q", "completion": "A"}, "Q", "A"),
        ({"Prompt": "Q", "Response": "A"}, "Q", "A"),
        ({"text": "Q", "answer": "A"}, "Q", "A"),
        ({"question": "Q", "context": "C", "answer": "A"}, "Q\n\nC", "A"),
        ({"instruction": "Q", "context": "C", "response": "A"}, "Q\n\nC", "A"),
        ({"instruction": "Q", "text": "C", "output": "A"}, "Q\n\nC", "A"),
        ({"instruction": "Q", "output": "A", "text": "# Q # A"}, "# Q # A", None),
        ({"messages": CHAT, "response": "A"}, CHAT + turns(("assistant", "A")), None),
        (
            {"prompt": CHAT, "completion": turns(("assistant", "A"))},
            CHAT + turns(("assistant", "A")),
            None,
        ),
    ],
)
def test_a_training_record_keeps_every_part(row, content, answer, tmp_path, caplog):
    [record] = records(tmp_path, "a.jsonl", [row], as_prompts=False)
    assert (record.content, record.answer) == (content, answer)
    assert not caplog.text


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (
            {"prompt": "Q", "solution": "A"},
            "line 1: prompt has no answer, unless it is in solution",
        ),
        ({"messages": CHAT, "functions": [{"name": "f"}]}, "functions is not supported"),
        ({"prompt": "Q", "output": "A", "history": ["x"]}, "history must be"),
        ({"custom_id": "a", "body": {"prompt": ["a", "b"]}}, "body.prompt must be one text"),
        ({"custom_id": "a", "url": "/v1/embeddings", "body": {"input": "a"}}, "url must be"),
        ({"custom_id": "a", "url": "/v1/chat/completions", "body": {}}, "body has no messages"),
    ],
)
def test_a_part_that_cannot_be_used_is_refused(row, reason, tmp_path):
    with pytest.raises(RequestError, match=reason):
        records(tmp_path, "a.jsonl", [row], as_prompts=False)
