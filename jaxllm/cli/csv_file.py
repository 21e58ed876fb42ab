"""Reads tables of prompts or token ids as spreadsheets save them."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from jaxllm.cli.files import read_text
from jaxllm.cli.records import KNOWN_KEYS, PROMPT_KEYS, fold
from jaxllm.types.checks import Checks
from jaxllm.types.errors import RequestError

SUFFIXES = (".csv", ".tsv")

_log = logging.getLogger(__name__)
_SEPARATORS = "\t;,"
_ONE_COLUMN = "\N{INFORMATION SEPARATOR ONE}"  # a separator that splits no text
_HEADER_WITHIN_ROWS = 30
_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?([eE]\+?[0-9]+)?")  # `np.savetxt` writes ids as floats
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")  # 12.000 may be twelve or twelve thousand


class _Row(NamedTuple):
    line: int  # where the row begins
    cells: list[str]


def read_table(path: Path) -> Iterator[tuple[str, object]]:
    """Yields each row's place in the file, and its cells by column name."""
    text, stated = _read(path)
    # In a file of one column, a spreadsheet leaves other countries' separators unquoted.
    separators = stated or _ONE_COLUMN + _SEPARATORS
    found = _find_header(path, text, separators)
    if found is None:
        yield from _single_column(path, text, separators)
        return
    separator, header = found
    names = [fold(cell) for cell in header.cells]
    if twice := [name for name in KNOWN_KEYS if names.count(name) > 1]:
        raise RequestError(f"{path}, line {header.line} has two columns named {twice[0]}")
    rows = _rows(path, text, separator)
    if next(rows) != header:
        _log.info("%s: the table begins with the header in line %d", path, header.line)
    for line, cells in rows:
        if line <= header.line:
            continue
        if any(cells[len(names) :]):
            raise RequestError(
                f"{path}, line {line} has more cells than the header's {len(names)}; put a text "
                f"that holds {separator!r} in double quotes"
            )
        cells += [""] * (len(names) - len(cells))
        yield f"{path}, line {line}", {n: cell for n, cell in zip(names, cells, strict=False) if n}


def read_token_ids(path: Path) -> Iterator[tuple[str, list[int]]]:
    """Yields each row's place in the file and its ids. Rows of text above them are a title."""
    text, stated = _read(path)
    numbers = "".join(row.strip() for row in re.findall(r'(?m)^[0-9.,; \t"eE+]+$', text))
    separator = stated or next((each for each in _SEPARATORS if each in numbers), ",")
    has_begun = False
    for line, cells in _rows(path, text, separator):
        if has_begun or any(map(_is_numeric, cells)) or "id" in map(fold, cells):
            has_begun = True
            yield f"{path}, line {line}", token_ids(f"{path}, line {line}", cells)
    if not has_begun:
        raise RequestError(f"{path} holds no token ids; drop run.py's flags for a table of text")


def token_ids(where: str, cells: list[str]) -> list[int]:
    """A spreadsheet fills short rows with empty cells, which are dropped."""
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    for cell in cells:
        if not _NUMBER.fullmatch(cell) or _THOUSANDS.fullmatch(cell) or float(cell) % 1:
            wanted = "a token id in plain digits (text goes in a .txt file)"
            Checks(RequestError).refuse(f"{where}: each cell", wanted, cell)
    return [int(float(cell)) for cell in cells]


def _is_numeric(cell: str) -> bool:
    """Whether a cell is meant as ids, even if badly spelled. A date in a title is not."""
    return bool(_NUMBER.fullmatch(cell) or re.fullmatch(r"-?\d[\d\s.,;]*", cell))


def _read(path: Path) -> tuple[str, str]:
    """Returns the text, and the separator if Excel's `sep=` line states one.

    That line and a Markdown fence around the table are blanked, so line numbers stay right.
    """
    text = re.sub(r"(?s)\A```\w*(\n.*\n)```\s*\Z", r"\1", read_text(path))
    if stated := re.match(r'(?i)"?sep=([^"\n ])[",;\t]*(?=\n)', text):
        return text[stated.end() :], stated[1]
    return text, ""


def _rows(path: Path, text: str, separator: str) -> Iterator[_Row]:
    """Yields the rows that are not empty. Cells of one line lose the spaces around them."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield _Row(line, [cell if "\n" in cell else cell.strip() for cell in cells])
            line = reader.line_num + 1
    except csv.Error as error:
        raise RequestError(
            f"{path}, line {line}: a cell that begins with a double quote must end with one, and "
            'write each one within it as ""'
        ) from error


def _find_header(path: Path, text: str, separators: str) -> tuple[str, _Row] | None:
    """Finds the separator and the row that name a prompt's column.

    The row with most known names wins, so that a title such as "Text" is not taken for the header.
    """
    candidates = []
    for separator in separators:
        with suppress(RequestError):  # quotes seem misplaced if the separator is wrong
            for row in islice(_rows(path, text[: 2**16], separator), _HEADER_WITHIN_ROWS):
                if not (names := set(map(fold, row.cells))).isdisjoint(PROMPT_KEYS):
                    rank = len(names.intersection(KNOWN_KEYS)), -row.line, len(row.cells)
                    candidates.append((rank, (separator, row)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _single_column(path: Path, text: str, separators: str) -> Iterator[tuple[str, object]]:
    """Without a header, only one column of sentences leaves no doubt about what the prompts are."""
    has_columns = False
    for separator in separators:
        with suppress(RequestError):
            widths = [sum(map(bool, row.cells)) for row in _rows(path, text, separator)]
            has_columns |= 2 * sum(width > 1 for width in widths) > len(widths)
    rows = [] if has_columns else list(_rows(path, text, _ONE_COLUMN))
    if has_columns or (rows and re.fullmatch(r"\w+( \w+)?", rows[0].cells[0], re.ASCII)):
        first = text.strip().partition("\n")[0][:60]
        raise RequestError(
            f"{path} has no column named {', '.join(PROMPT_KEYS)}: it begins with {first!r}. Name "
            "the prompts' column prompt, or rename the file to .txt if each line is a prompt"
        )
    for line, cells in rows:
        yield f"{path}, line {line}", _ONE_COLUMN.join(cells)
