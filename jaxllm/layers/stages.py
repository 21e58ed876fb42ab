"""Pipeline parallelism: cuts a model's layers into *stages*, each on devices of its own."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from jaxllm.errors import ConfigError
from jaxllm.layers.layer_kv import LayerKV, kv_owners


@dataclass(frozen=True)
class Stage:
    """A run of layers. The last stage also samples, and runs any drafter."""

    layers: range
    is_last: bool

    def holds(self, path: tuple[object, ...], param: Any) -> bool:
        """Whether it has this parameter. Every stage has the embedding, and all mere vectors."""
        if path[0] == "layers":
            return path[1] in self.layers or param.ndim < 2
        return self.is_last or path[0] != "lm_head"


def samples(stage: Stage | None) -> bool:
    """Whether a stage is the one that samples. `None` stands for a whole model."""
    return stage is None or stage.is_last


def split_layers(kvs: tuple[LayerKV | None, ...], num_stages: int) -> list[Stage]:
    """Cuts as evenly as it can, but never between a layer and one that reads its KV."""
    owners, count = kv_owners(kvs), len(kvs)
    allowed = [cut for cut in range(1, count) if min(owners[cut:]) >= cut]
    if num_stages > len(allowed) + 1:
        reason = " that share their KV" if len(allowed) + 1 < count else ""
        raise ConfigError(
            f"pipeline_parallel_size={num_stages}, but this model's {count} layers{reason} make at "
            f"most {len(allowed) + 1} stages"
        )
    cuts = [0]
    for left in range(num_stages - 1, 0, -1):  # the stages after this one
        even = cuts[-1] + -(-(count - cuts[-1]) // (left + 1))  # the last has other work too
        choices = [cut for cut in allowed[: len(allowed) - left + 1] if cut > cuts[-1]]
        cuts.append(min((abs(cut - even), cut) for cut in choices)[1])
    return [Stage(range(start, end), end == count) for start, end in pairwise([*cuts, count])]
