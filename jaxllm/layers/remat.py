"""Rematerialisation (gradient checkpointing) of a layer that may change its own state."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx


def call_with_remat(function: Callable[..., Any], layer: Any, *arguments: Any) -> Any:
    """Calls `function(layer, *arguments)` under `jax.checkpoint`, and traces it anew.

    Variables that the call sets, such as the counter of dropout's random stream, are written back
    to `layer`. No others are, since the layer may belong to an outer trace, where Flax forbids it.
    """
    if not isinstance(layer, nnx.Module):
        return jax.checkpoint(lambda: function(layer, *arguments))()

    def run() -> tuple[Any, Any]:
        copy = nnx.clone(layer)
        before = {path: jax.tree.leaves(variable) for path, variable in _variables(copy)}
        result = function(copy, *arguments)
        changed = {
            path: variable
            for path, variable in _variables(copy)
            if path not in before or not _are_same(before[path], jax.tree.leaves(variable))
        }
        return result, nnx.from_flat_state(changed)

    result, changed = jax.checkpoint(run)()
    nnx.update(layer, changed)
    return result


def _variables(layer: nnx.Module) -> Any:
    return nnx.to_flat_state(nnx.state(layer))


def _are_same(old: list[Any], new: list[Any]) -> bool:
    return list(map(id, old)) == list(map(id, new))
