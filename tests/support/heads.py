"""Seeded Medusa heads in each known layout. NumPy only: the recording script imports this too."""

import json

import numpy as np
from safetensors.numpy import save_file


def make_heads(num_heads=3, num_blocks=1, hidden=64, vocab=320):
    """In the layout of `medusa_lm_head.pt`."""
    rng, tensors = np.random.RandomState(0), {}
    for i in range(num_heads):
        for j in range(num_blocks):
            tensors[f"{i}.{j}.linear.weight"] = rng.randn(hidden, hidden) / hidden**0.5
            tensors[f"{i}.{j}.linear.bias"] = rng.randn(hidden)
        tensors[f"{i}.{num_blocks}.weight"] = rng.randn(vocab, hidden) / hidden**0.5
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def without_projections(tensors):
    return {name: tensor for name, tensor in tensors.items() if "linear" in name}


def in_vllm_layout(tensors):
    def rename(head, block, *rest):
        if "linear" in rest:
            return f"blocks.{head}.layers.{block}.{rest[-1]}"
        return f"lm_heads.{head}.weight"

    return {rename(*name.split(".")): tensor for name, tensor in tensors.items()}


def head_logits(tensors, hidden, head, projection=None, rounding=np.asarray):
    """What the format says that a head computes, with `rounding` of each matmul's input."""
    x, block = hidden.astype(np.float64), 0
    while f"{head}.{block}.linear.weight" in tensors:
        y = rounding(x) @ tensors[f"{head}.{block}.linear.weight"].T
        y = y + tensors.get(f"{head}.{block}.linear.bias", 0)
        x, block = x + y / (1 + np.exp(-y)), block + 1
    projection = tensors[f"{head}.{block}.weight"] if projection is None else projection
    return rounding(x) @ projection.T


def write_heads(folder, tensors, file="medusa_lm_head.safetensors", **config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / file)
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder
