"""Seeded adapters in PEFT's format. NumPy only: the recording script imports this too."""

import json
import re
import zlib

import numpy as np
from safetensors.numpy import save_file

from tests.support.tiny_models import BASE, tensor_shapes

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LORA = {
    "peft_type": "LORA",
    "task_type": "CAUSAL_LM",
    "r": 4,
    "lora_alpha": 8,
    "target_modules": PROJECTIONS,
}


def noise(name, seed, shape):
    rng = np.random.RandomState([zlib.crc32(name.encode()), seed])
    return rng.standard_normal(shape).astype(np.float32)


def make_lora(config=BASE, seed=0, **changes):
    """Tensors for what a list of `target_modules`, `layers_to_transform` and the ranks call for.
    They are large enough to change greedy tokens."""
    settings, tensors = LORA | changes, {}
    layers = settings.get("layers_to_transform")
    layers = [layers] if isinstance(layers, int) else layers
    for name, shape in tensor_shapes(config).items():
        module = name.removesuffix(".weight")
        if len(shape) != 2 or not module.endswith(
            tuple(f".{end}" for end in settings["target_modules"])
        ):
            continue
        if layers and int(module.split(".")[2]) not in layers:
            continue
        patterns = settings.get("rank_pattern", {}).items()
        ranks = (rank for key, rank in patterns if re.search(rf"(^|\.)({key})$", module))
        rank, (outputs, inputs) = next(ranks, settings["r"]), shape
        a, b = (f"base_model.model.{module}.lora_{factor}.weight" for factor in "AB")
        tensors[a] = noise(a, seed, (rank, inputs)) / inputs**0.5
        tensors[b] = noise(b, seed, (outputs, rank)) * 0.15
    return tensors


def seeded_factors(shapes):
    return {name: noise(name, 0, shape) * 0.12 for name, shape in shapes.items()}


def write_adapter(folder, settings, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    return folder


def write_lora(folder, config=BASE, seed=0, **changes):
    return write_adapter(folder, LORA | changes, make_lora(config, seed, **changes))


def write_soft_prompt(folder, config=BASE, seed=0, num_virtual_tokens=6):
    hidden = config["hidden_size"]
    settings = {
        "peft_type": "PROMPT_TUNING",
        "task_type": "CAUSAL_LM",
        "num_virtual_tokens": num_virtual_tokens,
        "token_dim": hidden,
        "num_transformer_submodules": 1,
        "num_attention_heads": config["num_attention_heads"],
        "num_layers": config["num_hidden_layers"],
    }
    embeddings = noise("prompt", seed, (num_virtual_tokens, hidden)) * (1.5 / hidden**0.5)
    return write_adapter(folder, settings, {"prompt_embeddings": embeddings})
