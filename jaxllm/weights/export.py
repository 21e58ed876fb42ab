"""Turns a trainable model into the tensors and small files of a Hugging Face folder."""

import json
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import lru_cache, partial
from typing import Any

import numpy as np

from jaxllm.errors import CheckpointError, ConfigError
from jaxllm.layers.sharding import Placement, abstract_mesh
from jaxllm.models.config import ModelConfig
from jaxllm.models.model import Model
from jaxllm.models.multimodal import decoder_prefix
from jaxllm.models.registry import architecture_of
from jaxllm.weights import live
from jaxllm.weights.assembly import Part
from jaxllm.weights.formats.json_file import ConfigSection
from jaxllm.weights.formats.stored_tensor import StoredTensor
from jaxllm.weights.origin import DTYPE_KEYS, Origin, origin_of, read_small_files
from jaxllm.weights.saved_folder import Contents
from jaxllm.weights.source import POOLING_FILES, VOCABULARY_FILES, Source
from jaxllm.weights.tensors import ArrayTensor, Tensor, some
from jaxllm.weights.weight_map import dotted

_GENERATION_CONFIG = "generation_config.json"
_NOT_OF_TOKENIZER = re.compile(
    "|".join([r".*processor_config\.json", *map(re.escape, (_GENERATION_CONFIG, *POOLING_FILES))])
)
_TIED = "tie_word_embeddings"
_log = logging.getLogger(__name__)


def model_contents(
    model: Model, dtype: str, tokenizer: str | None, settings: Mapping[str, Any]
) -> Contents:
    """Checks the model, and reads no weight yet. The other arguments are `save_model`'s."""
    arrays, origin = live.checked_parameters(model, "the model"), origin_of(model)
    tensors = _decoder_tensors(model, arrays, origin, dtype) | _other_tensors(model.config, origin)
    files = dict(origin.files) if origin else {}
    base = origin.settings if origin else _usual_settings(model.config)
    if tokenizer is not None:
        source = Source.find(tokenizer)
        files = _with_tokenizer(files, source)
        if not origin and (source.folder / "config.json").is_file():
            base = {**base, "eos_token_id": source.config.get("eos_token_id")}
    if unread := [name for name, content in files.items() if content is None]:
        raise CheckpointError(f"{some(unread)} could not be read; give another tokenizer")

    stored_dtype = str(arrays["embedding"].dtype) if dtype == "auto" else dtype
    text = json.dumps(_describing(base, model.config, stored_dtype) | dict(settings), indent=2)
    if settings or not origin:
        _check_settings(json.loads(text), model.config)
    small = {name: content or b"" for name, content in files.items()}
    return Contents("model", tensors, small | {"config.json": f"{text}\n".encode()})


def _decoder_tensors(
    model: Model, arrays: Mapping[str, Any], origin: Origin | None, dtype: str
) -> dict[str, Tensor]:
    """Names and lays out the parameters as the checkpoint did that they came from."""
    layout = origin.layout if origin else {}
    # Some parameters are float32 in a model of any type, which an abstract model shows.
    placement = Placement(
        np.float32 if dtype == "auto" else dtype,
        abstract_mesh(model.num_shards),
        repeats_kv_heads=False,
    )
    weight_map = model.config.build(placement).weight_map(decoder_prefix(layout))

    @lru_cache(1)  # a parameter's tensors are written one after another
    def on_host(path: str) -> np.ndarray:
        return live.to_host(arrays[path])

    weight_map = weight_map.in_layout_of(layout)
    shapes, tensors = weight_map.shapes, dict[str, Tensor]()
    for mapped in weight_map:
        path, by_name = dotted(mapped.path), dict[str, list[Part]]()
        own = np.dtype((arrays[path] if dtype == "auto" else mapped.param).dtype)
        for part in mapped.parts:
            by_name.setdefault(part.name, []).append(part)
        for name, parts in by_name.items():
            read = partial(_read, partial(on_host, path), parts, name in mapped.transposed)
            spelled = layout[name].name if name in layout else name
            tensors[spelled] = ArrayTensor(shapes[name], own, read)
    return tensors


def _read(param: Callable[[], np.ndarray], parts: list[Part], is_transposed: bool) -> np.ndarray:
    rows = [param()[part.place].reshape(part.shape) for part in parts]
    tensor = rows[0] if len(rows) == 1 else np.concatenate(rows)
    return tensor.swapaxes(-1, -2) if is_transposed else tensor


def _other_tensors(config: ModelConfig, origin: Origin | None) -> dict[str, Tensor]:
    """Returns what the checkpoint had beside the decoder."""
    if (config.vision or config.has_unused_towers) and not (origin and origin.layout):
        raise CheckpointError(
            "the model is the decoder of a multimodal model, and was not loaded with weights, so "
            "there is no vision tower to save beside it"
        )
    if origin is None:
        return {}
    kept = {name: tensor for name, tensor in origin.others.items() if tensor}  # none, if pickled
    if any(isinstance(each, StoredTensor) and each.file.has_changed for each in kept.values()):
        _log.warning(
            "%s has changed, so %s are saved as it has them now", origin.folder, some(kept)
        )
    elif len(kept) == len(origin.others):
        return kept
    found = Source(origin.folder).tensors
    if missing := origin.others.keys() - found.keys():
        raise CheckpointError(f"{origin.folder} no longer has {some(missing)}")
    return {name: found[name] for name in origin.others}


def _with_tokenizer(files: Mapping[str, bytes | None], source: Source) -> dict[str, bytes | None]:
    """Replaces the tokenizer and its templates. End tokens belong to it, so its generation config
    wins too."""
    new = read_small_files(source.folder)
    if new.keys().isdisjoint(VOCABULARY_FILES):
        raise CheckpointError(f"tokenizer: {source.where} has no tokenizer files")
    kept = {name: content for name, content in files.items() if _NOT_OF_TOKENIZER.fullmatch(name)}
    return kept | {
        name: content
        for name, content in new.items()
        if name == _GENERATION_CONFIG or not _NOT_OF_TOKENIZER.fullmatch(name)
    }


def _usual_settings(config: ModelConfig) -> dict[str, Any]:
    """Describes a model from `init_model` under the names that most families use."""
    family = config.family
    return {
        "architectures": [architecture_of(family)],
        **({"model_type": family.model_types[0]} if family.model_types else {}),
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.ffn_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.max_positions,
        "rms_norm_eps": config.norm_eps,
        _TIED: config.tied_embeddings,
    }


def _describing(settings: Mapping[str, Any], config: ModelConfig, dtype: str) -> dict[str, Any]:
    """Corrects the type, and unties embeddings that the checkpoint only claimed to tie."""

    def corrected(section: Mapping[str, Any]) -> dict[str, Any]:
        changes: dict[str, Any] = {key: dtype for key in DTYPE_KEYS if key in section}
        return {**section, **changes, **({} if config.tied_embeddings else {_TIED: False})}

    result = corrected(settings) | {"dtype": dtype}
    if isinstance(text := settings.get("text_config"), dict):
        result["text_config"] = corrected(text)
    return result


def _check_settings(settings: dict[str, Any], config: ModelConfig) -> None:
    """Refuses a `config.json` from which the family would not build this model."""
    advice = "give what config.json should say as save_model(..., config={...})"
    name = config.family.__name__
    if "text_config" in settings:
        raise ConfigError("config cannot change the settings of a multimodal checkpoint")
    try:
        read = config.family.read_config(ConfigSection(settings, "config.json: "))
        read = read.with_pooler(config.pooler)
    except (CheckpointError, ConfigError) as error:
        if config.family.read_config.__func__ is Model.read_config.__func__:  # type: ignore[attr-defined]
            raise ConfigError(f"{error}, nor be saved as one") from None
        raise ConfigError(f"{name} could not load the saved folder: {error}; {advice}") from error
    for field in (field.name for field in fields(config) if field.name != "stored_dtype"):
        if (found := getattr(read, field, None)) != getattr(config, field):
            raise ConfigError(
                f"{name} would load the saved folder with {field}={found!s:.200}, and the model "
                f"has {getattr(config, field)!s:.200}; {advice}"
            )
