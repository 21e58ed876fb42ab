"""What a trainable model remembers of the checkpoint that it was loaded from, to be saved alike."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from jaxllm.models.config import ModelConfig
from jaxllm.models.model import Model
from jaxllm.models.multimodal import with_plain_lm_head
from jaxllm.weights.source import POOLING_FILES, SMALL_FILES, TREE_FILE, Source
from jaxllm.weights.tensors import Tensor

_ATTRIBUTE = "jaxllm_origin"  # a user's model may have taken any plainer name
_LEFT_OUT_FILES = ("config.json", "hf_quant_config.json", "quantize_config.json", TREE_FILE)
_FILES = [*(f for f in SMALL_FILES if f not in _LEFT_OUT_FILES), "video_preprocessor_config.json"]
_FILES += POOLING_FILES
# These settings describe the old files, or things that a saved folder does not have.
_LEFT_OUT_SETTINGS = (
    *("_name_or_path", "transformers_version", "auto_map", "quantization_config"),
    *("medusa_num_heads", "medusa_num_layers"),
)
DTYPE_KEYS = ("dtype", "torch_dtype")


class Stored(NamedTuple):
    """How a checkpoint holds one of the decoder's tensors."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True, repr=False)
class Origin:
    """A static part of the model's pytree.

    A jitted function returns the static parts of the first model that it saw among equal ones. So
    two origins are equal exactly if either would serve to save the model: they compare by their
    contents, and not by where those lay.
    """

    digest: bytes
    name: str | None = field(compare=False)  # the hub id or the folder; None after a merge
    folder: Path = field(compare=False)
    settings: Mapping[str, Any] = field(compare=False)  # of `config.json`
    files: Mapping[str, bytes | None] = field(compare=False)  # None if it could not be read
    layout: Mapping[str, Stored] = field(compare=False)  # by the weight map's names
    # Tensors that the model does not hold, such as a vision tower's. Their files stay open, so they
    # outlive the folder. A pickle has only their names.
    others: Mapping[str, Tensor | None] = field(compare=False)

    @classmethod
    def of(cls, source: Source, config: ModelConfig, *, has_weights: bool) -> Self:
        tensors = source.tensors if has_weights else {}
        used = config.without_unused({name: name for name in tensors})
        layout = {
            with_plain_lm_head(ours): Stored(name, tensors[name].shape)
            for ours, name in used.items()
            if not (config.vision and config.vision.owns(name))
        }
        of_decoder = {stored.name for stored in layout.values()}
        others = {name: tensor for name, tensor in tensors.items() if name not in of_decoder}
        settings = {k: v for k, v in source.config.raw.items() if k not in _LEFT_OUT_SETTINGS}
        files, folder = read_small_files(source.folder), source.folder.resolve()

        compared = {key: value for key, value in settings.items() if key not in DTYPE_KEYS}
        digest = hashlib.sha256(json.dumps(compared, sort_keys=True).encode())
        for name, content in sorted(files.items()):
            digest.update(name.encode() + hashlib.sha256(content or b"").digest())
        if others:  # they are too large to hash, so their files' stamps stand for them
            digest.update(repr(sorted(source.version.stamps.values())).encode())
        return cls(
            digest=digest.digest(),
            name=source.repo_id or str(folder),
            folder=folder,
            settings=settings,
            files=files,
            layout=layout,
            others=others,
        )

    def __repr__(self) -> str:
        return f"Origin({self.name!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self, others=dict.fromkeys(self.others)))


def set_origin(model: Model, origin: Origin) -> None:
    setattr(model, _ATTRIBUTE, origin)


def origin_of(model: Model) -> Origin | None:
    return getattr(model, _ATTRIBUTE, None)


def read_small_files(folder: Path) -> dict[str, bytes | None]:
    """Reads the tokenizer, chat templates, and the settings for generating and for images."""

    def read(path: Path) -> bytes | None:
        try:
            return path.read_bytes()
        except OSError:  # the model can be loaded and trained without it
            return None

    paths = (path for pattern in _FILES for path in folder.glob(pattern))
    return {str(path.relative_to(folder)): read(path) for path in paths}
