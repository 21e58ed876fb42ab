"""Reads prompts and texts from files as people save them."""

import codecs
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from jaxllm.types.checks import Checks
from jaxllm.types.errors import RequestError

_log = logging.getLogger(__name__)
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


class Record(NamedTuple):
    where: str  # for error messages
    content: str | list[Any]  # a text, a conversation or token ids

    @property
    def is_conversation(self) -> bool:
        return isinstance(self.content, list) and not isinstance(self.content[0], int)


def read_records(path: Path, *, as_prompts: bool) -> list[Record]:
    """The file's name decides whether it is JSON, so a line of text can look like anything.

    Any other file is one record, or with `as_prompts` one for each line. Blank ones are skipped.
    """
    text = _decode(path)
    keys = ("prompt", "messages", "text") if as_prompts else ("text", "messages", "prompt")
    lines = [(f"{path}, line {n}", s) for n, s in enumerate(text.split("\n"), 1) if s.strip()]
    if path.suffix.lower() not in _JSON_SUFFIXES:
        records = [Record(*line) for line in lines] if as_prompts else [Record(str(path), text)]
    elif _is_one_value(path, [line for _, line in lines]):
        whole = _parse(str(path), text)
        items = enumerate(whole if isinstance(whole, list) else [whole], 1)
        records = [_record(f"{path}, item {number}", item, keys) for number, item in items]
    else:
        records = [_record(where, _parse(where, line), keys) for where, line in lines]
    blank = {r.where: r for r in records if isinstance(r.content, str) and not r.content.strip()}
    if len(blank) == len(records):
        raise RequestError(f"{path} is empty")
    if blank:
        _log.warning(
            "Skipping %d record(s) with no text; the first is %s", len(blank), next(iter(blank))
        )
    return [record for record in records if record.where not in blank]


@contextmanager
def naming(record: Record) -> Iterator[None]:
    """If the engine refuses the record, say where it came from."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{record.where}: {error}") from None


def _is_one_value(path: Path, lines: list[str]) -> bool:
    """No record is a bracket alone, so such a first line shows an indented file of any name."""
    first = lines[0].strip() if lines else ""
    return first in ("[", "{") or (path.suffix.lower() == ".json" and first.startswith("["))


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise RequestError(f"{path} cannot be read: {error.strerror}") from error
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{path}, line {line} is not UTF-8; save the file as that") from error
    if "\0" in text:
        raise RequestError(f"{path} is not UTF-8 text: it holds a zero byte")
    return re.sub("\r\n?", "\n", text)


def _parse(where: str, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        rest = text[error.pos :].partition("\n")[0][:40]
        raise RequestError(
            f"{where} is not JSON: {error.msg} ({line}column {error.colno}, at {rest!r})"
        ) from error
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{where} is not JSON: {error}") from error


def _record(where: str, value: object, keys: tuple[str, ...]) -> Record:
    """Of an object, the first of `keys` that it has is taken."""
    check = Checks(RequestError, f"{where}: ")
    content = value
    if isinstance(value, dict):
        content = next((value[key] for key in keys if key in value), None)
    if isinstance(content, str):
        return Record(where, content and check.text("the text", content))
    if isinstance(content, list) and content:
        return Record(where, content)
    wanted = 'a string, or an object with "prompt", "text" or "messages"'
    return check.refuse("a record", wanted, value)
