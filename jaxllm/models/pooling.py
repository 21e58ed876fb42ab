"""Reads how an embedding model or a classifier turns its hidden states into a result."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from jaxllm.errors import CheckpointError
from jaxllm.models.model import LM_HEAD
from jaxllm.models.multimodal import with_plain_lm_head
from jaxllm.weights.formats.json_file import ConfigSection, parse_json, read_json
from jaxllm.weights.source import MODULES_FILE, POOLING_FILES, Source

# The architectures of `transformers` that have no LM head. The stem names the family.
HEADLESS = re.compile(r"(?P<stem>\w+?)(Text)?(Model|(?P<classifier>ForSequenceClassification))")
# Where `model.` is missing from a tensor's name, in a bare decoder or in its adapter.
_BARE = re.compile(r"^(base_model\.model\.)?+(?!(model|language_model|lm_head)\.)")
_MAX_LABELS = 2**16
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class PoolerConfig:
    """Describes an embedding model or a classifier. It pools one token, the last."""

    activation: Literal["normalize", "softmax", "sigmoid"] | None
    labels: tuple[str, ...] = ()  # a classifier has one for each row of `score`
    pad_token_id: int | None = None  # a classifier skips these at the end of a prompt
    text_is_message: bool = False  # a text goes through the chat template, as a user's message
    has_lm_head: bool = False  # it generates too, as GritLM does
    refusal: str | None = None  # why such a model cannot embed here


def is_of_bare_decoder(names: Iterable[str]) -> bool:
    return any(name.removeprefix("base_model.model.").startswith("layers.") for name in names)


def with_model_prefix(name: str) -> str:
    return _BARE.sub(r"\1model.", name)


def read_classifier(hf: ConfigSection) -> PoolerConfig:
    """The activation is the one that the `text-classification` pipeline applies."""
    names = hf.section("id2label")
    count = len(names.raw) or hf.get("num_labels", 2)
    indices = range(hf.check.integer("num_labels", count, 1, _MAX_LABELS))
    kinds = "regression", "single_label_classification", "multi_label_classification"
    problem = hf.among("problem_type", *kinds, None)
    is_independent = count == 1 or problem == "multi_label_classification"
    text = hf.section("text_config") if hf.get("text_config") else hf
    pad = text.get("pad_token_id")
    return PoolerConfig(
        activation=None if problem == "regression" else "sigmoid" if is_independent else "softmax",
        labels=tuple(str(names.get(str(i), f"LABEL_{i}")) for i in indices),
        pad_token_id=None if pad is None else text.check.integer("pad_token_id", pad, -1),
    )


def read_embedder(source: Source, *, is_bare: bool, is_tied: bool) -> PoolerConfig | None:
    """Reads the files of sentence-transformers. A model whose architecture has an LM head is an
    embedding model only if they name a pooling. If its weights have that head, it still generates,
    even where its pooling is not supported."""
    try:
        pooler = _read_pooler(source.folder, source.config, is_bare)
    except CheckpointError as error:
        if is_bare or not _has_lm_head(source, is_tied):
            raise
        refusal = str(error).replace(f"{source.folder}/", "")  # a server's clients will see it
        return PoolerConfig(activation=None, has_lm_head=True, refusal=refusal)
    return pooler and replace(pooler, has_lm_head=not is_bare and _has_lm_head(source, is_tied))


def _has_lm_head(source: Source, is_tied: bool) -> bool:
    """The architecture is no proof: Qwen3-Embedding names one, and stores a bare decoder."""
    names = set(map(with_plain_lm_head, source.tensor_names()))
    return bool(names) and not is_of_bare_decoder(names) and (is_tied or LM_HEAD in names)


def _read_pooler(folder: Path, hf: ConfigSection, is_bare: bool) -> PoolerConfig | None:
    modules = _module_kinds(folder / MODULES_FILE)
    if not is_bare and "Pooling" not in modules:
        return None
    if "AutoModel" in hf.section("auto_map").raw and hf.get("is_causal") is not True:
        raise CheckpointError(
            f"{hf.prefix}auto_map names code of the checkpoint's own, which is never run and may "
            'attend in both directions; if it does not, set "is_causal": true'
        )
    return _read_modules(folder, modules) if modules else PoolerConfig(activation="normalize")


def _module_kinds(path: Path) -> list[str]:
    listed = parse_json(path) if path.is_file() else []
    if not isinstance(listed, list) or not all(isinstance(module, dict) for module in listed):
        raise CheckpointError(f"{path} must hold a list of objects")
    return [str(module.get("type")).rpartition(".")[2] for module in listed]


def _read_modules(folder: Path, modules: list[str]) -> PoolerConfig:
    if modules not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise CheckpointError(
            f"{folder / MODULES_FILE}: the modules {', '.join(modules):.200} are not supported; "
            "they must be Transformer, Pooling and, optionally, Normalize"
        )
    pooling, text, prompts = (folder / name for name in POOLING_FILES[1:])
    if (mode := _pooling_mode(_section(pooling))) != "lasttoken":
        raise CheckpointError(
            f"{pooling}: the pooling mode {mode:.100} is not supported; only lasttoken is"
        )
    transformer = _section(text) if text.is_file() else ConfigSection({}, "")
    transformer.forbid("do_lower_case", "processing_kwargs")
    if prompts.is_file():
        settings = _section(prompts)
        if default := settings.section("prompts").get(str(settings.get("default_prompt_name"))):
            _log.warning("Begin each text with this model's default prompt, %.500r", default)
    return PoolerConfig(
        activation="normalize" if "Normalize" in modules else None,
        text_is_message="message" in transformer.section("modality_config").raw,
    )


def _pooling_mode(settings: ConfigSection) -> str:
    """Newer files name one mode or list several. Older ones have a switch for each."""
    start = "pooling_mode_"
    switched = [
        n.removeprefix(start) for n, on in settings.raw.items() if on and n.startswith(start)
    ]
    modes = settings.get("pooling_mode", switched or "mean")
    return " and ".join(map(str, modes if isinstance(modes, list) else [modes]))


def _section(path: Path) -> ConfigSection:
    return ConfigSection(read_json(path), f"{path}: ")
