"""Matches an adapter's tensors with a model's experts, whether PEFT saw those fused or separate."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from jaxllm.lora.config import PREFIX, LoraSettings, Pair, peft_name
from jaxllm.weights.assembly import Part
from jaxllm.weights.weight_map import MappedParam


class ExpertPairs(NamedTuple):
    """The factors of one layer's gate and up, or of its down: fused, or for some experts."""

    weight: MappedParam
    fused: Pair | None
    separate: list[tuple[Pair, Part, int]]  # the last is 1 for up, and otherwise 0

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        if pair := self.fused:
            count, outputs, inputs = self.weight.parts[0].shape
            return {pair.a: (count * pair.rank, inputs), pair.b: (outputs, pair.rank * count)}
        return {
            name: shape
            for pair, part, _ in self.separate
            for name, shape in (
                (pair.a, (pair.rank, part.shape[1])),
                (pair.b, (part.shape[0], pair.rank)),
            )
        }

    @property
    def rank(self) -> int:
        """The rank for each projection. PEFT doubles it when it fuses gate and up."""
        if self.fused:
            return -(-self.fused.rank // (len(self.weight.param.shape) - 2))
        return max(pair.rank for pair, *_ in self.separate)

    def read(self, read: Callable[[str, float], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Returns A and B as `Lora.factors` has them. `read` takes a name and a scale."""
        count, *outputs, inputs = self.weight.param.shape
        if pair := self.fused:
            b = np.moveaxis(read(pair.b, pair.scale).reshape(*outputs, pair.rank, count), -1, 0)
            return read(pair.a, 1).reshape(count, pair.rank, inputs), np.ascontiguousarray(b)
        rank, dtype = self.rank, read(self.separate[0][0].a, 1).dtype
        a = np.zeros((count, len(outputs) * rank, inputs), dtype)
        b = np.zeros((count, *outputs, len(outputs) * rank), dtype)
        for pair, part, half in self.separate:
            own = slice(half * rank, half * rank + pair.rank)
            a[part.place[0], own] = read(pair.a, 1)
            b[*part.place, own] = read(pair.b, pair.scale).reshape(*part.view[:-1], pair.rank)
        return a, b


def pair_experts(
    gate_up: MappedParam,
    down: MappedParam,
    settings: LoraSettings,
    given_names: Mapping[str, str],
) -> list[ExpertPairs]:
    """Finds one layer's factors. `given_names` has the adapter's tensors."""
    assert gate_up.separate and down.separate
    parts = gate_up.separate(), down.separate()
    module = parts[0][0].name.rsplit(".", 3)[0]
    target, found = peft_name(module, given_names), []
    # PEFT wraps the module once for each parameter, and the last wrapper is the outermost.
    for weight, name, own in (down, "down_proj", parts[1]), (gate_up, "gate_up_proj", parts[0]):
        if settings.targets.selects_parameter(f"{target}.{name}"):
            found.append(ExpertPairs(weight, settings.pair(module, f"{target}.{name}"), []))
            module += ".base_layer"
        elif separate := _separate(own, 1 + (weight is gate_up), settings, given_names):
            found.append(ExpertPairs(weight, None, separate))
    return found


def _separate(
    parts: list[Part], per_expert: int, settings: LoraSettings, given_names: Mapping[str, str]
) -> list[tuple[Pair, Part, int]]:
    """A trainer may adapt only some experts."""
    modules = (part.name.removesuffix(".weight") for part in parts)
    return [
        (settings.pair(module, peft_name(module, given_names)), parts[at], at % per_expert)
        for at, module in enumerate(modules)
        if f"{PREFIX}{module}.lora_A.weight" in given_names
    ]
