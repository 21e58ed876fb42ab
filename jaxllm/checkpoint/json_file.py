"""Reads a checkpoint's JSON files."""

import json
import reprlib
from pathlib import Path
from typing import Any

from jaxllm.checkpoint.git_lfs import refuse_pointer
from jaxllm.types.errors import CheckpointError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, a byte-order mark is understood
    except FileNotFoundError:
        raise CheckpointError(f"{path.parent} has no {path.name}") from None
    except json.JSONDecodeError as error:
        refuse_pointer(path)
        rest = error.doc[error.pos :].partition("\n")[0]
        found = f"at {rest[:40]!r}" if error.doc.strip() else "it is empty"
        raise CheckpointError(
            f"{path} is not readable as JSON: {error.msg} (line {error.lineno}, {found})"
        ) from error
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not readable as JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not {reprlib.repr(content)}")
    return content
