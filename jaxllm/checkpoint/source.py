"""Finds a model's files, in a folder or on the Hugging Face hub."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from jaxllm.checkpoint import hub
from jaxllm.checkpoint.json_file import read_json
from jaxllm.checkpoint.manifest import MANIFEST, WEIGHTS, read_manifest, refuse_damaged
from jaxllm.types.errors import CheckpointError

_log = logging.getLogger(__name__)
_DOWNLOADING = "Downloading the weights of %s"  # the hub's bar shows only on a terminal
_SHAPES = Path(__file__).parent / "shapes"
# In order of preference.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
HEADS_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")
TREE_FILE = "medusa_tree.json"
UNFINISHED = "jaxllm-unfinished"  # a subfolder, while heads are being trained
# Patterns of all that a model has but its weights.
SMALL_FILES = [
    *("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", TREE_FILE),
    *("preprocessor_config.json", "processor_config.json", "chat_template.json"),
    *("hf_quant_config.json", "quantize_config.json", "additional_chat_templates/*.jinja"),
]
_INDEXES = [MANIFEST, *(f"{name}.index.json" for name in WEIGHT_FILES)]


@dataclass(frozen=True)
class Source:
    """A folder with a model's small files. From the hub, weights come only when asked for."""

    folder: Path
    repo_id: str | None = None

    @classmethod
    def find(cls, name: str, revision: str | None = None, *, dummy: bool = False) -> "Source":
        try:
            path = Path(name).expanduser()
            if path.is_dir():
                if revision:
                    raise CheckpointError(
                        f"revision {revision} applies only to a hub id, and {name} is a folder"
                    )
                return cls(path)._checked()
        except (OSError, RuntimeError) as error:
            raise CheckpointError(f"{name:.80} is not a usable path: {error!s:.80}") from error
        if name.lower() in (shape.name for shape in _SHAPES.iterdir()):
            if not dummy:
                raise CheckpointError(f"{name} is a shape with no weights: use load_format dummy")
            return cls(_SHAPES / name.lower())
        if path.exists():
            raise CheckpointError(f"{name} is a file; give the folder that holds the model")
        if name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise CheckpointError(f"the folder {name} does not exist")
        return cls(hub.fetch_folder(name, revision, SMALL_FILES + _INDEXES), name)._checked()

    def weight_files(self, names: tuple[str, ...] = WEIGHT_FILES) -> dict[Path, set[str] | None]:
        """The files to read, each with the tensors that an index promises in it."""
        if WEIGHT_FILES[0] in names and self._is_here(MANIFEST):
            if self.repo_id:
                self._fetch_converted(self.repo_id)
            return {self.folder / MANIFEST: None}
        # What is already here is better than a download of the preferred format.
        for is_present in self._is_here, self._fetch:
            if self.repo_id and is_present == self._fetch:
                _log.info(_DOWNLOADING, self.repo_id)
            for layout in self._layouts(names):
                if all(map(is_present, layout)):
                    return {self.folder / file: tensors for file, tensors in layout.items()}
        where = self.repo_id or self.folder
        for layout in self._layouts(names):
            if any(layout.values()):
                missing = sorted(file for file in layout if not self._is_here(file))
                raise CheckpointError(
                    f"{where}: its index names missing shards: {', '.join(missing)}"
                )
        if WEIGHT_FILES[0] in names and (self.folder / UNFINISHED).is_dir():
            raise CheckpointError(
                f"the training in {where} is unfinished; run `jaxllm medusa train` again to resume"
            )
        if WEIGHT_FILES[0] in names and (self.folder / WEIGHTS).is_dir():
            refuse_damaged(self.folder, f"it has {WEIGHTS}/ but no {MANIFEST}")
        raise CheckpointError(
            f"{where} has neither {' nor '.join(names)}, nor an index of their shards"
        )

    def _checked(self) -> "Source":
        """Before its config is read, which in these formats may mean something else."""
        if self._is_here(MANIFEST):
            read_manifest(self.folder)
        elif self._is_here("rank0.engine") or self._is_here("rank0.safetensors"):
            raise CheckpointError(
                f"{self.folder} was made by TensorRT-LLM; give the Hugging Face model that it came "
                "from, or a folder from `jaxllm convert`"
            )
        return self

    def _layouts(self, names: tuple[str, ...]) -> Iterator[Mapping[str, set[str] | None]]:
        """Each format's single file, then its shards. An index is read only when it is reached."""
        for name in names:
            yield {name: None}
            if self._is_here(index := f"{name}.index.json"):
                yield _read_index(self.folder / index)

    def _is_here(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def _fetch_converted(self, repo_id: str) -> None:
        if is_new := not (self.folder / WEIGHTS).is_dir():
            _log.info(_DOWNLOADING, repo_id)
        hub.fetch_folder(repo_id, self.folder.name, [f"{WEIGHTS}/*"], are_large=is_new)

    def _fetch(self, file: str) -> bool:
        if self.repo_id and not self._is_here(file):
            # The folder is named after its commit, so the weights match the config read from it.
            hub.fetch_file(self.repo_id, self.folder.name, file)
        return self._is_here(file)


def _read_index(index: Path) -> dict[str, set[str]]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{index} has no weight_map")
    shards: dict[str, set[str]] = {}
    for tensor, file in weight_map.items():
        if not isinstance(file, str) or Path(file).name != file:
            raise CheckpointError(f"{index} puts {tensor} in {file!r}: no file name")
        shards.setdefault(file, set()).add(tensor)
    return shards
