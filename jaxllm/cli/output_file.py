"""The results of `generate --output-file`: a JSON line for each record that has ended.

The file alone says what is done. Each line carries a fingerprint of the model, the settings and its
record, and a file with any line that this job would not have written is refused and left as it is.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from jaxllm.cli.files import check_writable, locked, writing
from jaxllm.cli.fingerprint import Fingerprint
from jaxllm.cli.records import Record
from jaxllm.errors import ConfigError, RequestError

_OPENING = '{"id": '
# These depend on what else ran, and a resumed job is to write what an unbroken one would.
_LEFT_OUT = ("request_id", "num_cached_tokens")


def as_json_line(fields: dict[str, Any]) -> str:
    return json.dumps(fields, default=lambda array: array.tolist())


@contextmanager
def open_output(
    path: Path, input_file: Path | None, records: list[Record], job: Fingerprint
) -> Iterator["OutputFile"]:
    by_id = _by_id(records)
    with writing(path):
        if not path.exists():
            check_writable(path)
        elif not path.is_file():
            raise ConfigError(f"--output-file {path} must be a regular file, to resume from")
        elif input_file and path.samefile(input_file):
            raise ConfigError(f"--output-file {path} is the input file; give another")
        elif _is_also_printed_to(path):
            raise ConfigError(f"--output-file {path} is also where this command's printing goes")
    with locked(path, os.O_RDWR | os.O_CREAT | os.O_APPEND) as descriptor:
        yield OutputFile(path, descriptor, by_id, job)
        with writing(path):
            os.fsync(descriptor)


class OutputFile:
    def __init__(
        self, path: Path, descriptor: int, by_id: dict[str, Record], job: Fingerprint
    ) -> None:
        self._path, self._descriptor, self._by_id, self._job = path, descriptor, by_id, job
        with writing(path):
            done = set(self._read())
        self.remaining = [record for key, record in by_id.items() if key not in done]

    def append(self, record: Record, fields: dict[str, Any]) -> str:
        """Returns the line once the system has it, so that no kill can lose it."""
        kept = {name: value for name, value in fields.items() if name not in _LEFT_OUT}
        line = as_json_line({"id": record.id, **kept, "fingerprint": self._job.of_record(record)})
        data = f"{line}\n".encode()
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            raise ConfigError(
                f"{self._path} cannot be written: {error.strerror}. Its whole lines are kept, and "
                "the same command resumes"
            ) from error
        return line

    def _read(self) -> Iterator[str]:
        """Yields the ids that are done, and then mends a last line that was cut short."""
        line, size = b"\n", 0
        with open(self._descriptor, "rb", closefd=False) as file:
            for number, line in enumerate(file, 1):
                if _is_cut_short(line):
                    os.ftruncate(self._descriptor, size)
                    return
                if line.strip():
                    yield self._checked_id(number, line)
                size += len(line)
        if not line.endswith(b"\n"):
            os.write(self._descriptor, b"\n")

    def _checked_id(self, number: int, line: bytes) -> str:
        try:
            fields = json.loads(line)
            key, (model, settings, _) = str(fields["id"]), fields["fingerprint"].split("-")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            self._refuse(number, "is not a result of `jaxllm generate --output-file`")
        if model != self._job.model:
            self._refuse(number, "was written with another model, adapter or tokenizer")
        if settings != self._job.settings:
            self._refuse(number, "was written with other settings; repeat its flags to resume")
        if (record := self._by_id.get(key)) is None:
            self._refuse(number, f"has the id {key:.80}, which the input does not have")
        if fields["fingerprint"] != self._job.of_record(record):
            self._refuse(number, f"answers the id {key:.80}, whose input changed ({record.where})")
        return key

    def _refuse(self, number: int, reason: str) -> NoReturn:
        raise ConfigError(
            f"{self._path}, line {number} {reason}. The file is left as it is; another "
            "--output-file starts afresh"
        )


def _by_id(records: list[Record]) -> dict[str, Record]:
    by_id: dict[str, Record] = {}
    for record in records:
        if (first := by_id.setdefault(str(record.id), record)) is not record:
            raise RequestError(
                f"{first.where} and {record.where} have the same id, {record.id!s:.80}, so their "
                "results could not be told apart. A record with no id has its position as one"
            )
    return by_id


def _is_also_printed_to(path: Path) -> bool:
    for stream in sys.stdout, sys.stderr:
        with suppress(OSError, ValueError):  # the stream may have no descriptor
            if os.path.samestat(os.fstat(stream.fileno()), path.stat()):
                return True
    return False


def _is_cut_short(line: bytes) -> bool:
    """Whether this is a last line, and the mere start of one of ours."""
    if line.endswith(b"\n"):
        return False
    text = line.decode(errors="replace")
    with suppress(ValueError, RecursionError):
        json.JSONDecoder().raw_decode(text)
        return False
    return _OPENING.startswith(text[: len(_OPENING)])
