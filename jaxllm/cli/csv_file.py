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

from jaxllm.checks import Checks
from jaxllm.cli.files import read_text
from jaxllm.cli.records import KNOWN_KEYS, PROMPT_KEYS, fold
from jaxllm.errors import RequestError

SUFFIXES = (".csv", ".tsv")

_log = logging.getLogger(__name__)
_SEPARATORS = "\t;,"
_ONE_COLUMN = "\N{INFORMATION SEPARATOR ONE}"  # a separator that splits no text
_HEADER_WITHIN_ROWS = 30
_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?([eE]\+?[0-9]+)?")  # `np.savetxt` writes ids as floats
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}\.[0-9]{3}")  # 12.000 may be twelve or twelve thousand
# A column's name is a word or two. Chinese and Japanese have no spaces, so there it is a short one.
_NAME = re.compile(r"(\w{1,4}|([^\W\u3000-\uffff]{1,20}\b[ -]?){1,2}):?")


class _Row(NamedTuple):
    line: int  # where the row begins
    cells: list[str]

    @property
    def num_filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def num_known(self) -> int:
        return len(set(map(fold, self.cells)).intersection(KNOWN_KEYS))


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
    names = [fold(cell or f"column {at}") for at, cell in enumerate(header.cells, 1)]
    width = max(at for at, cell in enumerate(header.cells, 1) if cell)
    if twice := [name for name in KNOWN_KEYS if names.count(name) > 1]:
        raise RequestError(f"{path}, line {header.line} has two columns named {twice[0]}")
    rows = _rows(path, text, separator)
    if next(rows) != header:
        _log.info("%s: the table begins with the header in line %d", path, header.line)
    for line, cells in rows:
        if line <= header.line or cells == header.cells:  # joined files repeat it
            continue
        if len(cells) > len(names) and any(cells[width:]):
            raise RequestError(
                f"{path}, line {line} has more cells than the header's {len(names)}; put a text "
                f"that holds {separator!r} in double quotes"
            )
        cells += [""] * (len(names) - len(cells))
        yield f"{path}, line {line}", dict(zip(names, cells, strict=False))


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

    A title such as "Text" loses to a row of several names. Of two separators, the one with the
    earlier header wins, since a prompt may hold a table of its own.
    """
    found = []
    for separator in separators:
        rows: list[_Row] = []
        with suppress(RequestError):  # quotes seem misplaced if the separator is wrong
            for row in islice(_rows(path, text[: 2**16], separator), _HEADER_WITHIN_ROWS):
                rows.append(row)
        if headers := [row for at, row in enumerate(rows) if _may_be_header(rows, at)]:
            found.append((separator, max(headers, key=lambda row: row.num_known)))
    return max(
        found, key=lambda f: (f[1].num_filled > 1, -f[1].line, len(f[1].cells)), default=None
    )


def _may_be_header(rows: list[_Row], at: int) -> bool:
    """Whether a row can be the header. A cell of data may read "text" too, so below the first row a
    header must begin a table, and what stands above it must look like a title."""
    row = rows[at]
    if set(map(fold, row.cells)).isdisjoint(PROMPT_KEYS):
        return False
    if at == 0 or row.num_known == row.num_filled > 1:
        return True
    above = rows[at - 1]
    is_after_gap = row.line > above.line + "".join(above.cells).count("\n") + 1
    is_after_title = all(each.num_filled < max(row.num_filled, 2) for each in rows[:at])
    return (is_after_gap or is_after_title) and (row.num_filled == 1 or _is_table(rows[at + 1 :]))


def _is_table(rows: list[_Row]) -> bool:
    return 2 * sum(len(row.cells) > 1 for row in rows) > len(rows)


def _single_column(path: Path, text: str, separators: str) -> Iterator[tuple[str, object]]:
    """Reads a file with no header. Only a single column of sentences leaves no doubt there."""
    rows = []
    for separator in separators:
        with suppress(RequestError):
            if _is_table(split := list(_rows(path, text, separator))):
                rows = split
    rows = rows or list(_rows(path, text, _ONE_COLUMN))
    columns = {at for row in rows for at, cell in enumerate(row.cells) if cell}
    if len(columns) > 1 or (rows and _NAME.fullmatch("".join(rows[0].cells))):
        first = text.strip().partition("\n")[0][:60]
        raise RequestError(
            f"{path} has no column named {', '.join(PROMPT_KEYS)}: it begins with {first!r}. Name "
            "the prompts' column prompt, or rename the file to .txt if each line is a prompt"
        )
    _log.info("%s has no header, so its first row is a record too", path)
    for line, cells in rows:
        yield f"{path}, line {line}", "".join(cells)
