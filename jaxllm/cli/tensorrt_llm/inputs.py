"""`run.py`'s prompts: token ids, with rows of a prompt table and adapters."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxllm.checks import Checks
from jaxllm.cli import csv_file
from jaxllm.cli.input_file import read_records
from jaxllm.cli.records import Record
from jaxllm.cli.tensorrt_llm.arguments import Script
from jaxllm.errors import RequestError

_log = logging.getLogger(__name__)
_check = Checks(RequestError)
_DEFAULT_TEXT = "Born in north-east France, Soyer trained as a"


def read_inputs(script: Script, prompts: list[str], file: Path | None) -> list[Record]:
    """Reads the prompts, as texts or token ids. `prompts` and `file` come from our own flags."""
    texts = [given for given in (prompts, script.get("input_text")) if given]
    files = [Path(given) for given in (file, script.get("input_file")) if given is not None]
    if len(texts) + len(files) > 1:
        raise RequestError("give the prompts in one way: as arguments, --input_text or one file")
    if not files:
        return [
            Record(f"text {i}", t) for i, t in enumerate(texts[0] if texts else [_DEFAULT_TEXT])
        ]
    [path] = files
    if path.suffix.lower() == ".npy":
        rows = _load(path)
        if rows.dtype.kind not in "iu" or rows.ndim not in (1, 2) or not rows.size:
            raise RequestError(f"{path} must hold rows of token ids, not {rows.dtype} {rows.shape}")
        return [Record(f"{path}, row {i}", r.tolist()) for i, r in enumerate(np.atleast_2d(rows))]
    if path.suffix.lower() in csv_file.SUFFIXES:
        return [Record(where, ids) for where, ids in csv_file.read_token_ids(path)]
    records = read_records(path, as_prompts=True)
    for record in records:
        if record.is_conversation or record.body:
            kind = "is a conversation" if record.is_conversation else "has settings of its own"
            raise RequestError(f"{record.where} {kind}: drop run.py's flags to answer it")
    return records


def for_each(script: Script, name: str, count: int, default: Any) -> Sequence[Any]:
    """Returns a flag's value for each prompt. It may give one for each, or one for all."""
    values = script.get(name, [default])
    if len(values) not in (1, count):
        raise RequestError(f"--{name} has {len(values)} entries for {count} prompts")
    return values * (count // len(values))


def read_extras(script: Script, count: int, adapter: str | None) -> list[dict[str, Any]]:
    """Returns each prompt's table and adapter."""
    tables, adapters = [None] * count, [adapter] * count
    if "prompt_table_path" in script:
        tables = _tables(script, count)
    if "lora_dir" in script:
        if adapter is not None:
            raise RequestError("--adapter and --lora_dir exclude each other")
        folders, uids = script["lora_dir"], for_each(script, "lora_task_uids", count, None)
        uids = [_check.integer("--lora_task_uids", uid, -1, len(folders) - 1) for uid in uids]
        adapters = [None if uid == -1 else folders[uid] for uid in uids]
    return [{"prompt_table": t, "adapter": a} for t, a in zip(tables, adapters, strict=True)]


def token_ids(
    script: Script, records: list[Record], tokenizer: Any, vocab_size: int
) -> list[list[int]]:
    """Returns each input's virtual tokens, then its last `--max_input_length` tokens."""
    limit = _check.integer("--max_input_length", script.get("max_input_length", 923), 1)
    pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    is_padded = records[0].where.lower().endswith(".npy, row 0")
    tokenizer.truncation_side = "left"
    settings = {"add_special_tokens": "no_add_special_tokens" not in script, "truncation": True}
    leads, found = for_each(script, "num_prepend_vtokens", len(records), 0), []
    for record, lead in zip(records, leads, strict=True):
        where, content = record.where, record.content
        if isinstance(content, str):
            text = _check.text(where, content)
            ids, longer = (tokenizer.encode(text, max_length=limit + n, **settings) for n in (0, 1))
        else:
            longer = [i for i in content if not is_padded or i != pad_id]
            ids = longer[-limit:]
        if len(longer) > limit:
            _log.warning("%s is cut to its last %d tokens by --max_input_length", where, limit)
        lead = _check.integer("--num_prepend_vtokens", lead, 0, 2**20)
        found.append([*range(vocab_size, vocab_size + lead), *ids])
    return found


def _tables(script: Script, count: int) -> list[Any]:
    table = _load(path := Path(script["prompt_table_path"]))
    if table.dtype == np.dtype("V2"):  # how NumPy saves bfloat16
        table = table.view(ml_dtypes.bfloat16)
    if table.ndim not in (2, 3) or not table.size:
        raise RequestError(f"{path} must have the shape (tasks, rows, hidden), not {table.shape}")
    by_task = list(table) if table.ndim == 3 else [table]
    listed = script.get("prompt_tasks", "0").split(",")
    tasks = {"prompt_tasks": csv_file.token_ids("--prompt_tasks", listed)}
    return [
        by_task[_check.integer("--prompt_tasks", task, 0, len(by_task) - 1)]
        for task in for_each(tasks, "prompt_tasks", count, 0)
    ]


def _load(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file)
    except (OSError, ValueError) as error:
        raise RequestError(f"{path} is not readable as a .npy file: {error}") from error
