"""`save_model`, which writes a trainable model in the form that other programs load."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError, ConfigError
from jaxllm.jax_settings import own_settings
from jaxllm.layers.lora import factors_of
from jaxllm.lora.export import adapter_contents
from jaxllm.models.model import Model
from jaxllm.quantization.linear import quantized_linears
from jaxllm.weights.export import model_contents
from jaxllm.weights.live import is_traced
from jaxllm.weights.saved_folder import Contents, write_folder
from jaxllm.weights.tensors import ArrayTensor, Tensor

_check = Checks(ConfigError, "save_model: ")


def save_model(
    model: Model,
    folder: object,
    *,
    dtype: str = "auto",
    tokenizer: object = None,
    config: Mapping[str, Any] | None = None,
) -> None:
    """Writes a Hugging Face folder, or a PEFT folder if the model has an adapter from `add_lora`.
    The folder appears whole or not at all.

    `dtype` casts the weights. `tokenizer` is a folder or hub id, whose tokenizer replaces the one
    that the model was loaded with. `config` has settings to add to `config.json`.

    If the model's arrays span processes, all of them must call this, and process 0 writes.
    """
    if not isinstance(model, Model):
        _check.refuse("model", "a model from load_model or init_model", type(model))
    folder = _check.path("folder", folder)
    dtype = _check.choice("dtype", dtype, ("auto", "float32", "bfloat16", "float16"))
    tokenizer = None if tokenizer is None else _check.path("tokenizer", tokenizer)
    try:
        settings = json.loads(json.dumps({**({} if config is None else config)}))
    except (TypeError, ValueError):
        _check.refuse("config", "a dict that JSON can hold", config)
    if is_traced(model):
        raise CheckpointError("the model is being traced; call save_model outside jit")
    with own_settings():
        contents = _contents(model, dtype, tokenizer, settings)
        if all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(model)):
            write_folder(folder, contents)
        else:
            _write_together(folder, contents)


def _contents(
    model: Model, dtype: str, tokenizer: str | None, settings: Mapping[str, Any]
) -> Contents:
    if factors_of(model):
        if tokenizer or settings:
            raise ConfigError(
                "save_model: an adapter's folder has no tokenizer or config; merge_lora(model) "
                "gives a whole model"
            )
        return adapter_contents(model, dtype)
    if quantized_linears(model):
        raise CheckpointError(
            "the model is quantised, and cannot be saved; save it unquantised, and then run "
            "`jaxllm convert --quantization`"
        )
    return model_contents(model, dtype, tokenizer, settings)


def _write_together(folder: str, contents: Contents) -> None:
    """Reading a parameter is collective, so every process reads them all, even after a failure."""
    unread = dict(contents.tensors)

    def tracked(name: str, tensor: Tensor) -> ArrayTensor:
        return ArrayTensor(tensor.shape, tensor.dtype, lambda: unread.pop(name).read())

    has_failed = True
    try:
        if jax.process_index() == 0:
            tensors = {name: tracked(name, tensor) for name, tensor in unread.items()}
            write_folder(folder, contents._replace(tensors=tensors))
        has_failed = False
    finally:
        for tensor in unread.values():
            if isinstance(tensor, ArrayTensor):  # the others lie in files
                tensor.read()
        has_failed = multihost_utils.process_allgather(np.array(has_failed)).any()
    if has_failed:
        raise ConfigError(f"{folder} was not written; process 0 has the reason")
