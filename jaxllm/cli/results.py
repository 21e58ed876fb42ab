"""Stores and prints a batch's results as they come."""

import logging
import sys
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict

from tqdm import tqdm

from jaxllm.cli.batch import Batch, in_order
from jaxllm.cli.log import pace
from jaxllm.cli.output_file import OutputFile, as_json_line
from jaxllm.cli.records import Record
from jaxllm.errors import EngineError

_log = logging.getLogger(__name__)


def deliver(batch: Batch, records: list[Record], file: OutputFile | None, as_json: bool) -> None:
    """The file gets each result as it ends, and standard output gets them in the records' order.

    A failed record stays out of the file, so that the next run tries it again.
    """
    failures: list[str] = []

    def texts() -> Generator[tuple[int, str]]:
        with closing(batch.run()) as outcomes:
            ended = tqdm(outcomes, total=len(records), unit="record", **pace(stays=False))
            for index, outcome in ended:
                record = records[index]
                if isinstance(outcome, str):
                    failures.append(record.where)
                    _log.error("%s failed: %s", record.where, outcome)
                    line, text = as_json_line({"id": record.id, "error": outcome}), ""
                else:
                    text = "\n\n".join(output.text for output in outcome.outputs)
                    if file:
                        line = file.append(record, asdict(outcome))
                    elif as_json:
                        line = as_json_line({"id": record.id, **asdict(outcome)})
                yield index, line if as_json else "\n" * bool(index) + text

    with closing(texts()) as unordered:
        for text in in_order(unordered):
            if sys.stdout.isatty():
                tqdm.write(text)  # above the progress bar
            else:
                print(text, flush=True)
    if failures:
        retry = "; the same command tries those again" if file else ""
        raise EngineError(
            f"{len(failures)} of {len(records)} records failed, first {failures[0]}{retry}"
        )
