"""Reads a file of prompts or training texts, for every command that takes one."""

import logging
from collections.abc import Iterable
from pathlib import Path

from jaxllm.cli import csv_file
from jaxllm.cli.files import parse_json, read_text
from jaxllm.cli.records import Record, naming, to_record
from jaxllm.errors import RequestError

_log = logging.getLogger(__name__)
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MAX_NAMES_SHOWN = 20


def read_records(path: Path, *, as_prompts: bool) -> list[Record]:
    """Returns the records that have text. Those that have none still count as positions."""
    records: list[Record] = []
    blank: list[str] = []
    unused: dict[str, None] = {}
    for position, (where, value) in enumerate(_values(path, as_prompts)):
        with naming(where):
            record, names = to_record(where, position, value, as_prompts)
        unused |= dict.fromkeys(names)
        if not record.is_blank:
            records.append(record)
        elif path.suffix.lower() in _JSON_SUFFIXES + csv_file.SUFFIXES:
            blank.append(where)
    if not records:
        raise RequestError(f"{path} is empty: no record in it has text")
    if blank:
        _log.warning("Skipping %d record(s) with no text; the first is %s", len(blank), blank[0])
    if unused:
        _log.warning("Not used in %s: %s", path, ", ".join(list(unused)[:_MAX_NAMES_SHOWN]))
    return records


def _values(path: Path, as_prompts: bool) -> Iterable[tuple[str, object]]:
    """Gives each record with its place in the file.

    The file's name decides how it is read, so a line of a text file can look like anything.
    """
    suffix = path.suffix.lower()
    if suffix in csv_file.SUFFIXES:
        return csv_file.read_table(path)
    text = read_text(path)
    lines = ((f"{path}, line {n}", line) for n, line in enumerate(text.split("\n"), 1))
    if suffix not in _JSON_SUFFIXES:
        return lines if as_prompts else [(str(path), text)]
    # No record is a bracket alone, so such a first line shows an indented file of any name.
    first = text.lstrip().partition("\n")[0].strip()
    if first in ("[", "{") or (suffix == ".json" and first.startswith("[")):
        whole = parse_json(str(path), text)
        items = enumerate(whole if isinstance(whole, list) else [whole], 1)
        return ((f"{path}, item {number}", item) for number, item in items)
    return ((where, parse_json(where, line)) for where, line in lines if line.strip())
