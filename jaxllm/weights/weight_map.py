"""The weight map says which of a checkpoint's tensors make up each of a model's parameters.

Loading, converting, quantising, LoRA and weight updates all read it.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.errors import ConfigError
from jaxllm.jax_settings import UNTUNED
from jaxllm.layers.linear import Linear
from jaxllm.weights.assembly import Part
from jaxllm.weights.tensors import ArrayTensor, Tensor, some

type ModulePath = tuple[str | int, ...]
# From a module's path, with `{}` for a layer's number, to its name in Hugging Face checkpoints.
# A fused linear layer has a name for each projection, or one if checkpoints hold them one after
# another in a single tensor. A bare parameter is stored as a `weight`. A module with no entry is
# stored under its own path.
type WeightNames = Mapping[str, str | tuple[str, ...]]


# Flax's names for what PyTorch calls `weight`. If a module has several, the first counts.
_WEIGHTS = ("weight", "kernel", "scale", "embedding")


class InputsFirst(str):
    """Names a linear layer whose weight is stored as `[inputs, outputs]`, as in GPT-2's files."""


class Buffer(str):
    """Names a bare parameter whose tensor has just this name, with no `.weight` after it."""


class MappedParam(NamedTuple):
    path: ModulePath
    param: nnx.Param[Any]
    parts: list[Part]  # as they are stored unquantised
    linear: Linear | None  # whose weight it is
    transposed: frozenset[str]  # the tensors whose axes are stored the other way round


@dataclass(frozen=True)
class WeightMap:
    params: list[MappedParam]

    @classmethod
    def of(
        cls, model: nnx.Module, names: WeightNames, odd_shapes: Mapping[str, tuple[int, ...]]
    ) -> "WeightMap":
        """Maps a model. `odd_shapes` has, by dotted path, stored shapes unlike a parameter's."""
        nodes: dict[Any, Any] = dict(nnx.iter_graph(model))
        params = []
        for path, param in nodes.items():
            if not isinstance(param, nnx.Param):
                continue
            owner, kind = nodes[path[:-1]], path[-1]
            if kind == "kv_scale" or (isinstance(owner, Linear) and kind not in ("weight", "bias")):
                continue  # quantisation has added it, and fills it too
            weight = next(
                (n for n in _WEIGHTS if isinstance(nodes.get((*path[:-1], n)), nnx.Param)), None
            )
            is_bare = len(path) == 1 or kind not in (weight, "bias")
            modules = _names_of(path if is_bare else path[:-1], names)
            suffix = ".bias" if kind == "bias" else ".weight"
            stored = [name + ("" if isinstance(name, Buffer) else suffix) for name in modules]
            is_matrix = kind in ("weight", "kernel") and (
                isinstance(owner, Linear) or param.ndim == 2
            )
            transposed = frozenset(
                name
                for name, module in zip(stored, modules, strict=True)
                if is_matrix and isinstance(module, InputsFirst) != (kind == "kernel")
            )
            if shape := odd_shapes.get(dotted(path)):
                view = shape[0], *param.shape[1:]
                parts = [Part(stored[0], shape, view, (slice(shape[0]),))]
            elif isinstance(owner, Linear):
                parts = _parts_of(owner, stored, (owner.num_inputs,) if kind == "weight" else ())
            else:
                parts = [Part(stored[0], param.shape, param.shape, ())]
            linear = owner if isinstance(owner, Linear) and kind == "weight" else None
            params.append(MappedParam(path, param, parts, linear, transposed))
        counts = Counter(name for mapped in params for name in {part.name for part in mapped.parts})
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise ConfigError(f"weight_names gives several parameters the name {some(repeated)}")
        return cls(params)

    def __iter__(self) -> Iterator[MappedParam]:
        return iter(self.params)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every tensor that a checkpoint must have, by name."""
        return {
            name: shape[::-1] if name in mapped.transposed else shape
            for mapped in self
            for name, shape in stored_shapes(mapped.parts).items()
        }

    def oriented(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Transposes the tensors that are stored the other way round, or transposes them back."""
        names = {name for mapped in self for name in mapped.transposed}
        return {name: _transposed(t) if name in names else t for name, t in tensors.items()}

    @property
    def embedding_name(self) -> str:
        return next(mapped.parts[0].name for mapped in self if mapped.path == ("embedding",))

    @property
    def linears(self) -> dict[ModulePath, tuple[Linear, list[Part]]]:
        """The linear layers and their weights' parts. These are what is quantised and adapted."""
        return {m.path[:-1]: (m.linear, m.parts) for m in self if m.linear is not None}

    def only(self, names: Mapping[str, object]) -> "WeightMap":
        """Returns the map of just these tensors."""
        kept = (m._replace(parts=[part for part in m.parts if part.name in names]) for m in self)
        return WeightMap([mapped for mapped in kept if mapped.parts])


def stored_shapes(parts: list[Part]) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the tensors that hold these parts."""
    return {
        p.name: (p.first_row + p.shape[0], *p.shape[1:]) if p.first_row else p.shape for p in parts
    }


def parameters(model: nnx.Module) -> list[tuple[Any, nnx.Param[Any]]]:
    return [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)]


def dotted(path: ModulePath) -> str:
    return ".".join(map(str, path))


def _transposed(tensor: Tensor) -> ArrayTensor:
    def read() -> Any:
        array = tensor.read()
        return _transpose_on_device(array) if isinstance(array, jax.Array) else array.T

    return ArrayTensor(tensor.shape[::-1], tensor.dtype, read)


_transpose_on_device = jax.jit(jnp.transpose, compiler_options=UNTUNED)


def _parts_of(linear: Linear, names: list[str], inputs: tuple[int, ...]) -> list[Part]:
    count = len(linear.projections)
    is_one_tensor, parts, row = len(names) < count, [], 0
    names = names * count if is_one_tensor else names[:count]  # a QKV layer may lack the last ones
    for name, projection in zip(names, linear.projections, strict=True):
        size, view = math.prod(projection.shape), (*projection.shape, *inputs)
        first_row, row = row if is_one_tensor else None, row + size
        parts.append(Part(name, (size, *inputs), view, projection.place, first_row))
    return parts


def _names_of(module: ModulePath, names: WeightNames) -> list[str]:
    pattern = ".".join("{}" if isinstance(key, int) else key for key in module)
    numbers, found = [key for key in module if isinstance(key, int)], names.get(pattern, pattern)
    return [type(n)(n.format(*numbers)) for n in ([found] if isinstance(found, str) else found)]
