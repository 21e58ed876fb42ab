"""Divides a model's layers among page tables, so that all pages have one size and share one pool.

Layers with the same window and KV shape form a *cache group*. A page holds some tokens' KV for
several layers of one group, so a group needs one page table or more. Gemma 4 31B has 10 full layers
and 50 windowed ones of twice their width. That makes one table for the former, and ten for the
latter.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from jaxllm.layers.layer_kv import LayerKV, kv_owners

_MOST_PADDING = 0.1  # of a group's pages. Smaller pages have less, but need more tables


@dataclass(frozen=True)
class CacheLayout:
    """The pool's sizes on one device, and what lies where. See `pallas_kernels/kv_pool`."""

    num_planes: int
    width: int  # of an entry, keys and values together
    run_size: int
    windows: tuple[int | None, ...]  # for each table. None comes first, then the widest
    # For each layer, its table and its number within a page, or else among the recurrent layers.
    places: tuple[tuple[int, int], ...]

    @classmethod
    @lru_cache
    def of(cls, layers: tuple[LayerKV | None, ...], num_shards: int) -> Self:
        groups = defaultdict(list)
        for index, layer in enumerate(layers):
            if layer and layer.source is None:
                groups[layer.window, layer.width(num_shards)].append(index)
        width = max(own for _, own in groups)
        needs = [-(-len(members) // (width // own)) for (_, own), members in groups.items()]
        num_planes = next(
            count
            for count in range(min(needs), 0, -1)
            if all(-need % count <= _MOST_PADDING * need for need in needs)
        )

        windows: list[int | None] = []
        recurrent = (index for index, layer in enumerate(layers) if layer is None)
        places = {index: (0, number) for number, index in enumerate(recurrent)}
        for window, own in sorted(groups, key=lambda group: -(group[0] or float("inf"))):
            members, per_page = groups[window, own], num_planes * (width // own)
            for number, index in enumerate(members):
                places[index] = len(windows) + number // per_page, number % per_page
            windows += [window] * -(-len(members) // per_page)
        owners = kv_owners(layers)
        head_dim, *others = {layer.head_dim for layer in layers if layer}
        run_size = width // 2 if others else head_dim
        return cls(num_planes, width, run_size, tuple(windows), tuple(places[i] for i in owners))
