"""Loads a checkpoint's tokenizer and chat template."""

import codecs
import importlib
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxllm.checkpoint.git_lfs import refuse_pointer
from jaxllm.checkpoint.json_file import read_json
from jaxllm.checkpoint.source import SMALL_FILES
from jaxllm.types.errors import CheckpointError

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# The classes that `AutoTokenizer` takes as a checkpoint declares them, for these model types.
_TRUSTED_CLASSES = {
    "PreTrainedTokenizerFast": ("llama", "idefics3", None),
    "TokenizersBackend": ("llama", "idefics3", None),
    "GPT2Tokenizer": ("llama", "idefics3", None),
    "Qwen2Tokenizer": ("qwen2", "qwen3", None),
}


def load_pretrained(folder: Path) -> Any:
    """A `transformers` tokenizer, or `None` if the folder has no vocabulary."""
    if not any((folder / name).is_file() for name in _VOCABULARY_FILES):
        return None
    tokenizer_class = import_from_transformers(_class_name(folder))
    template = _processor_template(folder)
    try:
        pretrained = tokenizer_class.from_pretrained(folder, trust_remote_code=False)
        pretrained.backend_tokenizer.no_truncation()
        pretrained.backend_tokenizer.no_padding()
    except Exception as error:  # `tokenizers` raises plain `Exception`
        _refuse_unreadable_files(folder)
        raise CheckpointError(f"the tokenizer in {folder} cannot be loaded: {error}") from error
    pretrained.chat_template = _without_mark(template or pretrained.chat_template)
    return pretrained


def _refuse_unreadable_files(folder: Path) -> None:
    """`transformers` reads only plain UTF-8, and its errors do not say which file was not."""
    for path in (path for pattern in SMALL_FILES for path in folder.glob(pattern)):
        refuse_pointer(path)
        with suppress(OSError), path.open("rb") as file:
            marks = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
            if file.read(3).startswith(marks):
                raise CheckpointError(f"{path} has a byte-order mark; save it as plain UTF-8")
        if path.suffix == ".json":
            read_json(path)


def _without_mark(template: Any) -> Any:
    """An editor's byte-order mark would begin every prompt."""
    if isinstance(template, dict):
        return {name: _without_mark(each) for name, each in template.items()}
    return template.removeprefix("\ufeff") if isinstance(template, str) else template


def _processor_template(folder: Path) -> Any:
    """Before `chat_template.jinja`, models that read images kept theirs in a file that only a
    processor reads. The one in their `tokenizer_config.json` may know nothing of images."""
    path = folder / "chat_template.json"
    is_newest = path.is_file() and not path.with_suffix(".jinja").is_file()
    return read_json(path).get("chat_template") if is_newest else None


def _class_name(folder: Path) -> str:
    """Avoid `AutoTokenizer` where its answer is known: it imports PyTorch if that is installed,
    which can take longer than all the rest of the start."""

    def field(file: str, name: str) -> Any:
        return read_json(folder / file).get(name) if (folder / file).is_file() else None

    declared = str(field("tokenizer_config.json", "tokenizer_class"))
    if declared.startswith("Llama") and "ByteLevel" in str(field("tokenizer.json", "decoder")):
        return "TokenizersBackend"  # a common mislabel; the Llama class would drop every space
    is_trusted = field("config.json", "model_type") in _TRUSTED_CLASSES.get(declared, ())
    return declared if is_trusted else "AutoTokenizer"


def import_from_transformers(name: str, module: str = "transformers") -> Any:
    """Without the library's warning that PyTorch is missing."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        return getattr(importlib.import_module(module), name)
    finally:
        logger.removeFilter(is_relevant)
