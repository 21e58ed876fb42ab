"""The weight map says which of a checkpoint's tensors make up each of a model's parameters.

Loading, converting, quantising, LoRA and weight updates all read it.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxllm.errors import ConfigError
from jaxllm.jax_settings import UNTUNED
from jaxllm.layers.linear import Linear
from jaxllm.layers.stages import Stage
from jaxllm.weights.assembly import Part
from jaxllm.weights.tensors import ArrayTensor, Shaped, Tensor, some

type ModulePath = tuple[str | int, ...]
# From a module's path, with `{}` for a layer's number, to its name in Hugging Face checkpoints.
# A fused linear layer has a name for each projection, or one if checkpoints hold them one after
# another in a single tensor. A bare parameter is stored as a `weight`. A module with no entry is
# stored under its own path. Experts have the name of the tensor that holds them all, and then a
# name for each projection of separate experts, with `*` for the expert's number.
type WeightNames = Mapping[str, str | tuple[str, ...]]


# Flax's names for what PyTorch calls `weight`. If a module has several, the first counts.
_WEIGHTS = ("weight", "kernel", "scale", "embedding")


class InputsFirst(str):
    """Names a linear layer whose weight is stored as `[inputs, outputs]`, as in GPT-2's files."""


class Buffer(str):
    """Names a bare parameter whose tensor has just this name, with no `.weight` after it."""


class InputsFirstBuffer(InputsFirst, Buffer):
    """Both at once, as for gpt-oss's experts."""


class EitherWayBuffer(Buffer):
    """Names fused experts that checkpoints store either way round, which their shape shows."""


class MappedParam(NamedTuple):
    path: ModulePath
    param: nnx.Param[Any]
    parts: list[Part]  # as they are stored unquantised
    linear: Linear | None  # whose weight it is
    transposed: frozenset[str]  # the tensors whose last two axes are stored the other way round
    # If it holds experts, this lists its parts in a checkpoint that stores each expert separately.
    separate: Callable[[], list[Part]] | None = None
    is_either_way: bool = False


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
            suffix, bare_suffix = (".bias", "_bias") if kind == "bias" else (".weight", "")
            stored = [n + (bare_suffix if isinstance(n, Buffer) else suffix) for n in modules]
            is_matrix = kind in ("weight", "kernel") and (
                isinstance(owner, Linear) or param.ndim == 2
            )
            transposed = frozenset(
                name
                for name, module in zip(stored, modules, strict=True)
                if is_matrix and isinstance(module, InputsFirst) != (kind == "kernel")
            )
            separate = None
            if shape := odd_shapes.get(dotted(path)):
                view = shape[0], *param.shape[1:]
                parts = [Part(stored[0], shape, view, (slice(shape[0]),))]
            elif isinstance(owner, Linear) and owner.has_experts:
                count, *outputs = owner.output_shape
                inputs = (owner.num_inputs,) if kind == "weight" else ()
                view = count, *outputs, *inputs
                parts = [Part(stored[0], (count, math.prod(outputs), *inputs), view, ())]
                separate = partial(_separate_parts, stored[1:], owner.output_axes, view)
            elif isinstance(owner, Linear):
                parts = _parts_of(owner, stored, (owner.num_inputs,) if kind == "weight" else ())
            else:
                parts = [Part(stored[0], param.shape, param.shape, ())]
            linear = owner if isinstance(owner, Linear) and kind == "weight" else None
            is_either_way = isinstance(modules[0], EitherWayBuffer)
            params.append(
                MappedParam(path, param, parts, linear, transposed, separate, is_either_way)
            )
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
            name: _swapped(shape) if name in mapped.transposed else shape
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
        """The linear layers and their weights' parts. These are what is adapted."""
        return {m.path[:-1]: (m.linear, m.parts) for m in self if m.linear is not None}

    @property
    def quantizable(self) -> dict[ModulePath, tuple[Linear, list[Part]]]:
        return {path: pair for path, pair in self.linears.items() if pair[0].is_quantizable}

    def in_layout_of(self, names: Mapping[str, Shaped]) -> "WeightMap":
        """Returns the map with separate experts wherever these tensors have those."""

        # One tensor of a layer's experts may be square, and then lies as the other does.
        swapped = {
            mapped.path[:-2]
            for mapped in self
            for name, shape, *_ in mapped.parts
            if mapped.is_either_way
            and name in names
            and names[name].shape == _swapped(shape) != shape
        }

        def chosen(mapped: MappedParam) -> MappedParam:
            name = mapped.parts[0].name
            if mapped.is_either_way and name in names and mapped.path[:-2] in swapped:
                return mapped._replace(transposed=frozenset([name]))
            if mapped.separate is None or name in names:
                return mapped
            parts = mapped.separate()
            return mapped._replace(parts=parts) if any(p.name in names for p in parts) else mapped

        return WeightMap(list(map(chosen, self)))

    def in_stage(self, stage: Stage | None) -> "WeightMap":
        return WeightMap([m for m in self if not stage or stage.holds(m.path, m.param)])

    def only(self, names: Mapping[str, Tensor]) -> "WeightMap":
        """Returns the map of just these tensors."""
        params = self.in_layout_of(names)
        kept = (m._replace(parts=[part for part in m.parts if part.name in names]) for m in params)
        return WeightMap([mapped for mapped in kept if mapped.parts])


def with_prefix(names: WeightNames, old: str, new: str) -> WeightNames:
    """Replaces the start of those stored names that have it."""
    return {
        path: tuple(
            type(name)(new + name.removeprefix(old)) if name.startswith(old) else name
            for name in ([stored] if isinstance(stored, str) else stored)
        )
        for path, stored in names.items()
    }


def stored_shapes(parts: list[Part]) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the tensors that hold these parts."""
    return {
        p.name: (p.first_row + p.shape[0], *p.shape[1:]) if p.first_row else p.shape for p in parts
    }


def parameters(model: nnx.Module, stage: Stage | None = None) -> list[tuple[Any, nnx.Param[Any]]]:
    found = ((path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param))
    return [(path, param) for path, param in found if not stage or stage.holds(path, param)]


def dotted(path: ModulePath) -> str:
    return ".".join(map(str, path))


def _transposed(tensor: Tensor) -> ArrayTensor:
    def read() -> Any:
        array = tensor.read()
        return (_transpose_on_device if isinstance(array, jax.Array) else _transpose)(array)

    return ArrayTensor(_swapped(tensor.shape), tensor.dtype, read)


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-2], *reversed(shape[-2:])


def _transpose(array: Any) -> Any:
    return array.swapaxes(-1, -2)


_transpose_on_device = jax.jit(_transpose, compiler_options=UNTUNED)


def _separate_parts(names: list[str], axes: tuple[str, ...], shape: tuple[int, ...]) -> list[Part]:
    """`axes` name the outputs of a parameter of this shape, whose first axis is the expert."""
    view = 1, *(1 if axis == "gate_up" else n for axis, n in zip(axes[1:], shape[1:], strict=False))
    inputs, parts = shape[len(axes) :], []
    for expert, (half, name) in product(range(shape[0]), enumerate(names)):
        place = {axes[0]: slice(expert, expert + 1), "gate_up": slice(half, half + 1)}
        index = tuple(place.get(axis, slice(None)) for axis in axes)
        stored = math.prod(view), *inputs
        parts.append(Part(name.replace("*", str(expert)), stored, (*view, *inputs), index))
    return parts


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
