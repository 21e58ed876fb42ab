"""Turns a trainable model's adapter into the contents of a PEFT folder."""

import json
from functools import partial

import numpy as np

from jaxllm.errors import CheckpointError
from jaxllm.layers.lora import factors_of
from jaxllm.lora.config import PREFIX
from jaxllm.lora.load import CONFIG_FILE
from jaxllm.lora.training import peft_modules
from jaxllm.models.model import Model
from jaxllm.weights import live
from jaxllm.weights.saved_folder import Contents
from jaxllm.weights.tensors import ArrayTensor, check_complete


def adapter_contents(model: Model, dtype: str) -> Contents:
    """Checks the adapter, and reads none of it yet. The model's own weights play no part."""
    found = {(path, own.projections): own for path, own in factors_of(model)}
    first, modules = next(iter(found.values())), list(peft_modules(model))
    if any(own.alpha != first.alpha for own in found.values()):
        raise CheckpointError("the adapter's modules have different alphas")
    adapted = [m for m in modules if (m.path, m.projections) in found]
    tensors, shapes = {}, dict[str, tuple[int, ...]]()
    for module in adapted:
        own, (outputs, inputs) = found[module.path, module.projections], module.shape
        for letter, param, shape in (
            ("A", own.a, (first.rank, inputs)),
            ("B", own.b, (outputs, first.rank)),
        ):
            name = f"{PREFIX}{module.name}.lora_{letter}.weight"
            array = live.checked_array("the adapter", name, param.get_value())
            stored = np.dtype(array.dtype if dtype == "auto" else dtype)
            tensors[name] = ArrayTensor(array.shape, stored, partial(live.to_host, array))
            shapes[name] = shape
    check_complete("the adapter", tensors, shapes, "its model")

    # Short names serve only if they select nothing else, here or in a tower.
    ends = {module.name.rpartition(".")[2] for module in adapted}
    selected = [module for module in modules if module.name.rpartition(".")[2] in ends]
    has_towers = model.config.vision or model.config.has_unused_towers
    are_short = len(selected) == len(adapted) and not has_towers
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": first.base_model,
        "r": first.rank,
        "lora_alpha": int(first.alpha) if first.alpha.is_integer() else first.alpha,
        "target_modules": sorted(ends) if are_short else [module.name for module in adapted],
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    files = {CONFIG_FILE: f"{json.dumps(settings, indent=2)}\n".encode()}
    return Contents("adapter_model", tensors, files)
