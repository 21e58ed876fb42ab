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
    def of(
        cls, layers: tuple[LayerKV | None, ...], num_shards: int, own: range | None = None
    ) -> Self:
        """A pipeline's stage has the tables of the whole model, and room for its `own` layers."""
        groups = defaultdict(list)
        for index, layer in enumerate(layers):
            if layer and layer.source is None:
                groups[layer.window, layer.width(num_shards)].append(index)
        width = max(size for _, size in groups)
        needs = [-(-len(members) // (width // size)) for (_, size), members in groups.items()]
        num_planes = next(
            count
            for count in range(min(needs), 0, -1)
            if all(-need % count <= _MOST_PADDING * need for need in needs)
        )

        num_tables = {g: -(-need // num_planes) for g, need in zip(groups, needs, strict=True)}
        held = own or range(len(layers))
        if own:
            groups.update({group: [i for i in groups[group] if i in own] for group in groups})
            per_plane = {group: count * (width // group[1]) for group, count in num_tables.items()}
            num_planes = max(1, *(-(-len(groups[group]) // per_plane[group]) for group in groups))

        windows: list[int | None] = []
        recurrent = (index for index in held if layers[index] is None)
        places = defaultdict(lambda: (0, 0), {i: (0, n) for n, i in enumerate(recurrent)})
        for window, size in sorted(groups, key=lambda group: -(group[0] or float("inf"))):
            per_page = num_planes * (width // size)
            for number, index in enumerate(groups[window, size]):
                places[index] = len(windows) + number // per_page, number % per_page
            windows += [window] * num_tables[window, size]
        owners = kv_owners(layers)
        head_dim, *others = {layer.head_dim for layer in layers if layer}
        run_size = width // 2 if others else head_dim
        return cls(num_planes, width, run_size, tuple(windows), tuple(places[i] for i in owners))
