"""Loads a checkpoint's tokenizer and chat template."""

import codecs
import importlib
import logging
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from jaxllm.errors import CheckpointError
from jaxllm.tokenizer.sentencepiece_file import read_sentencepiece
from jaxllm.weights.formats.git_lfs import refuse_pointer
from jaxllm.weights.formats.json_file import read_json
from jaxllm.weights.source import SMALL_FILES, VOCABULARY_FILES

# These do not say which tokens surround a text. Their models expect a start token, as Llama does.
_NATIVE_FILES = ("tokenizer.model", "tekken.json")
_TEKKEN_SIZE = 131072
_END_OF_TEXT = "<|endoftext|>"
# The special tokens that each class of `transformers` assumes if a checkpoint names none.
_USUAL_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT),
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT),
}
_USUAL_CLASSES = dict.fromkeys(("llama", "mistral", "ministral"), "LlamaTokenizer")
_USUAL_CLASSES |= {"gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}


def load_pretrained(folder: Path) -> Any:
    """Loads a `transformers` tokenizer, or returns `None` if the folder has no vocabulary."""
    file = next((name for name in VOCABULARY_FILES if (folder / name).is_file()), None)
    if file is None:
        return None
    settings, template = (
        _optional_json(folder / "tokenizer_config.json"),
        _processor_template(folder),
    )
    declared = _declared_class(folder, file, settings)
    try:
        pretrained = _from_pretrained(folder, file, settings)
        pretrained.backend_tokenizer.no_truncation()
        pretrained.backend_tokenizer.no_padding()
        _name_usual_tokens(pretrained, declared)
        if declared == "LlamaTokenizer":
            _match_added_tokens_as_written(pretrained.backend_tokenizer)
        if file in _NATIVE_FILES:
            settings = {"add_bos_token": True, "add_eos_token": False} | settings
        _add_start_and_end(pretrained, settings, declared)
    except Exception as error:  # `tokenizers` raises plain `Exception`
        _refuse_unreadable_files(folder)
        raise CheckpointError(f"the tokenizer in {folder} cannot be loaded: {error}") from error
    pretrained.chat_template = _without_mark(template or pretrained.chat_template)
    return pretrained


def _from_pretrained(folder: Path, file: str, settings: dict[str, Any]) -> Any:
    """Loads the tokenizer as its vocabulary file defines it. The classes that `AutoTokenizer`
    would choose split text by rules of their own, which are wrong for many checkpoints."""
    if file == "vocab.json":  # this format holds no such rules
        auto = import_from_transformers("AutoTokenizer")
        return auto.from_pretrained(folder, trust_remote_code=False)
    load = import_from_transformers("TokenizersBackend").from_pretrained
    if file == "tokenizer.json":
        # Some of Mistral's were published with another pattern than their `tekken.json` has.
        # `transformers` mends that only if asked to, and 5.17 would do it to other families too.
        config = _optional_json(folder / "config.json")
        is_mistral = config.get("model_type") in ("mistral", "ministral")
        is_tekken = is_mistral and config.get("vocab_size") == _TEKKEN_SIZE
        return load(folder, fix_mistral_regex=is_tekken)
    if file == "tekken.json":
        if tuple(map(int, version("transformers").split(".")[:2])) < (5, 17):  # they misread it
            raise ValueError("a tekken.json with no tokenizer.json needs transformers 5.17")
        return load(folder, vocab_file=str(folder / file), fix_mistral_regex=False)
    return load(folder, tokenizer_object=read_sentencepiece(folder / file, settings), vocab_file="")


def _match_added_tokens_as_written(backend: Any) -> None:
    """Turns off the normalising of added tokens that old Llama configs ask for. That adds a
    leading space, so `</s>` would be plain text wherever it follows a word."""
    added = backend.get_added_tokens_decoder().values()
    backend.add_tokens([AddedToken(**t.__getstate__() | {"normalized": False}) for t in added])
    backend.normalizer = backend.normalizer  # or they would still be decoded with that space


def _declared_class(folder: Path, file: str, settings: dict[str, Any]) -> str:
    if file in _NATIVE_FILES:
        return "LlamaTokenizer"
    if declared := settings.get("tokenizer_class"):
        return str(declared).removesuffix("Fast")
    return _USUAL_CLASSES.get(str(_optional_json(folder / "config.json").get("model_type")), "")


def _name_usual_tokens(pretrained: Any, declared: str) -> None:
    for name, text in _USUAL_TOKENS.get(declared, {}).items():
        is_known = pretrained.backend_tokenizer.token_to_id(text) is not None
        if is_known and name not in pretrained.init_kwargs:
            pretrained.add_special_tokens({name: text})


def _add_start_and_end(pretrained: Any, settings: dict[str, Any], declared: str) -> None:
    """Applies `add_bos_token` and `add_eos_token`, which `transformers` 5 ignores beside a
    `tokenizer.json`. Llama's class was the only one that obeyed them in every case, so in another's
    config they can only add a start token that is missing."""
    ids = pretrained.backend_tokenizer.encode("a").ids
    present = ids[:1] == [pretrained.bos_token_id], ids[-1:] == [pretrained.eos_token_id]
    start, end = settings.get("add_bos_token"), settings.get("add_eos_token")
    if declared != "LlamaTokenizer":
        start, end = start or None, None
    wanted = present[0] if start is None else bool(start), present[1] if end is None else bool(end)
    if wanted != present and pretrained.bos_token:
        pretrained.add_bos_token, pretrained.add_eos_token = wanted


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _refuse_unreadable_files(folder: Path) -> None:
    """Names the file that `transformers` could not read, which its own errors do not."""
    for path in (path for pattern in SMALL_FILES for path in folder.glob(pattern)):
        refuse_pointer(path)
        with suppress(OSError), path.open("rb") as file:
            marks = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
            if file.read(3).startswith(marks):
                raise CheckpointError(f"{path} has a byte-order mark; save it as plain UTF-8")
        if path.suffix == ".json":
            read_json(path)


def _without_mark(template: Any) -> Any:
    """Strips an editor's byte-order mark, which would begin every prompt."""
    if isinstance(template, dict):
        return {name: _without_mark(each) for name, each in template.items()}
    return template.removeprefix("\ufeff") if isinstance(template, str) else template


def _processor_template(folder: Path) -> Any:
    """Reads `chat_template.json`, where older vision models keep their template. The one in
    their `tokenizer_config.json` may know nothing of images."""
    path = folder / "chat_template.json"
    is_newest = path.is_file() and not path.with_suffix(".jinja").is_file()
    return read_json(path).get("chat_template") if is_newest else None


def import_from_transformers(name: str, module: str = "transformers") -> Any:
    """Imports a name without the library's warning that PyTorch is missing."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        return getattr(importlib.import_module(module), name)
    finally:
        logger.removeFilter(is_relevant)
