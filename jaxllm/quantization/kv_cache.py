"""Tells from a model's weights whether an FP8 KV cache can hold its keys and values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxllm.weights.weight_map import is_of_vision

# FP8 rounds numbers above this to steps of 2 or more, which is as large as the part of a key or
# value that depends on the token. No scale helps, since it changes both parts alike.
_LARGEST_BIAS = 16


def fp8_kv_obstacle(tensors: Mapping[str, Any]) -> str | None:
    """Says why it cannot, if it cannot. `tensors` have their Hugging Face names."""
    for name in sorted(tensors):  # processes that share the arrays must read them in one order
        if name.endswith(("k_proj.bias", "v_proj.bias")) and not is_of_vision(name):
            size = np.abs(np.asarray(tensors[name].map(), np.float32)).max()
            if size > _LARGEST_BIAS:
                return (
                    f"{name} has a value of size {size:.4g}, and an FP8 KV cache has too few "
                    f"digits for a bias above {_LARGEST_BIAS}"
                )
    return None
