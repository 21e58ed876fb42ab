"""Reads a checkpoint's JSON files."""

import json
from pathlib import Path
from typing import Any

from jaxllm.types.errors import CheckpointError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, a byte-order mark is understood
    except FileNotFoundError:
        raise CheckpointError(f"{path.parent} has no {path.name}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not readable as JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content
