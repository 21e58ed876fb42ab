"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxllm.types.errors import CheckpointError

_SHAPES = Path(__file__).parent / "shapes"
_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt"]
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference


@dataclass(frozen=True)
class Source:
    """A folder with a model's small files. From the hub, weights come only when asked for."""

    folder: Path
    repo_id: str | None = None
    revision: str | None = None

    @classmethod
    def find(cls, name: str, revision: str | None = None, *, dummy: bool = False) -> "Source":
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(path)
        if name.lower() in (shape.name for shape in _SHAPES.iterdir()):
            if not dummy:
                raise CheckpointError(f"{name} is a shape with no weights: use load_format dummy")
            return cls(_SHAPES / name.lower())
        if path.exists():
            raise CheckpointError(f"{name} is a file; give the folder that holds the model")
        if name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise CheckpointError(f"the folder {name} does not exist")
        return cls(_download(name, revision, _SMALL_FILES), name, revision)

    def weight_files(self) -> dict[Path, set[str] | None]:
        """The files to read, each with the tensors that an index promises in it."""
        for name in _WEIGHT_FILES:
            index = self.folder / f"{name}.index.json"
            if index.is_file() and not (self.folder / name).is_file():
                return self._shards(index)
            self._fetch([name])
            if (self.folder / name).is_file():
                return {self.folder / name: None}
        raise CheckpointError(
            f"{self.repo_id or self.folder} has neither {' nor '.join(_WEIGHT_FILES)}, "
            "nor an index of their shards"
        )

    def _shards(self, index: Path) -> dict[Path, set[str] | None]:
        weight_map = read_json(index).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise CheckpointError(f"{index} has no weight_map")
        shards: dict[str, set[str]] = {}
        for tensor, file in weight_map.items():
            if not isinstance(file, str) or Path(file).name != file:
                raise CheckpointError(f"{index} puts {tensor} in {file!r}, which is no file name")
            shards.setdefault(file, set()).add(tensor)
        self._fetch(list(shards))
        if missing := [file for file in shards if not (self.folder / file).is_file()]:
            raise CheckpointError(f"{index} names missing shards: {', '.join(sorted(missing))}")
        return {self.folder / file: tensors for file, tensors in shards.items()}

    def _fetch(self, names: list[str]) -> None:
        if self.repo_id and not all((self.folder / name).is_file() for name in names):
            # The folder is named after its commit, so the weights match the config read from it.
            _download(self.repo_id, self.folder.name, names)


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


def _download(repo_id: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            repo_id, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"
        )
    except Exception as error:  # the hub's client raises those of its HTTP library too
        reason = " ".join(str(error).split())
        raise CheckpointError(
            f"{repo_id} is not a folder, and cannot be had from the Hugging Face hub: {reason}"
        ) from error
    return Path(folder)
