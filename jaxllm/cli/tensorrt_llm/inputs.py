"""`run.py`'s prompts: token ids, with rows of a prompt table and adapters."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxllm.cli.input_file import Record, read_records
from jaxllm.cli.tensorrt_llm.arguments import Script
from jaxllm.types.checks import Checks
from jaxllm.types.errors import RequestError

_log = logging.getLogger(__name__)
_check = Checks(RequestError)
_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?([eE]\+?[0-9]+)?")  # `np.savetxt` writes ids as floats
_DEFAULT_TEXT = "Born in north-east France, Soyer trained as a"


def read_inputs(script: Script, prompts: list[str], file: Path | None) -> list[Record]:
    """Each is a text or token ids. `prompts` and `file` were given in our own way."""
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
    records = read_records(path, as_prompts=True)
    if path.suffix.lower() == ".csv":
        lines = (Record(where, _ids(where, str(line))) for where, line in records)
        return [record for record in lines if record.content] or _check.refuse(str(path), "ids", "")
    for record in records:
        if record.is_conversation:
            raise RequestError(
                f"{record.where} is a conversation: drop run.py's flags to answer it"
            )
    return records


def for_each(script: Script, name: str, count: int, default: Any) -> Sequence[Any]:
    """A flag's values: one for each prompt, or one for all."""
    values = script.get(name, [default])
    if len(values) not in (1, count):
        raise RequestError(f"--{name} has {len(values)} entries for {count} prompts")
    return values * (count // len(values))


def read_extras(script: Script, count: int, adapter: str | None) -> list[dict[str, Any]]:
    """Each prompt's table and adapter."""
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
    """The end of each input, after its virtual tokens."""
    limit = _check.integer("--max_input_length", script.get("max_input_length", 923), 1)
    pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    is_padded = records[0].where.lower().endswith(".npy, row 0")
    tokenizer.truncation_side = "left"
    settings = {"add_special_tokens": "no_add_special_tokens" not in script, "truncation": True}
    leads, found = for_each(script, "num_prepend_vtokens", len(records), 0), []
    for (where, content), lead in zip(records, leads, strict=True):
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


def _ids(where: str, line: str) -> list[int]:
    """Spreadsheets quote cells, fill short rows with empty ones, and may use another separator."""
    cells = [cell.strip(' "') for cell in re.split("[,;\t]", line)]
    while cells and not cells[-1]:
        cells.pop()
    for cell in cells:
        if not _NUMBER.fullmatch(cell) or not float(cell).is_integer():
            _check.refuse(f"{where}: each cell", "a token id (text goes in a .txt file)", cell)
    return [int(float(cell)) for cell in cells]


def _tables(script: Script, count: int) -> list[Any]:
    table = _load(path := Path(script["prompt_table_path"]))
    if table.dtype == np.dtype("V2"):  # how NumPy saves bfloat16
        table = table.view(ml_dtypes.bfloat16)
    if table.ndim not in (2, 3) or not table.size:
        raise RequestError(f"{path} must have the shape (tasks, rows, hidden), not {table.shape}")
    by_task = list(table) if table.ndim == 3 else [table]
    tasks = {"prompt_tasks": _ids("--prompt_tasks", script.get("prompt_tasks", "0"))}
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
