"""Tiles the prefixes that rows share, so that each is read once for many (cascade attention).

This runs on the host, in NumPy, and only when the batch has changed.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, batched, pairwise
from typing import Self

import numpy as np

from pallas_kernels.paged_attention.reference import TOKENS_PER_TILE
from pallas_kernels.paged_attention.tiles import (
    SharedPrefixes,
    Tile,
    tiles_at_once,
    wide_tile_tokens,
)
from pallas_kernels.target import Target

# A length in tokens, and the slots of the rows that have the same KV up to there.
type Prefix = tuple[int, Sequence[int]]
# What a prefix adds to the shorter ones of its rows: the first key, the end, and the slots.
type Span = tuple[int, int, Sequence[int]]

_PARTS_PER_TOKEN = 3  # there is room for prefixes that nest this deep on average
_MOST_PIECES, _FEWEST_KEYS_A_PIECE = 32, 256
_KEY_BLOCK = 64  # pieces meet at multiples of this, so that the kernel needs no mask
# These two are estimates.
_TILE_COST = 1.5  # a shared tile takes as long as this many rows that read its keys alone
_LAUNCH_KEYS = 2**16  # a GPU reads this many keys of one KV head in the time of one more launch


@dataclass(frozen=True)
class SharedTiling:
    """The sizes of the shared pass, which are the same for every step of an engine."""

    tokens_per_tile: int
    tiles_at_once: int  # that fill the device
    launch_cost: int  # in keys
    max_rows: int
    max_tokens: int  # of the rows that share

    @classmethod
    def of(
        cls, target: Target, heads: Sequence[tuple[int, int, int]], max_rows: int, max_tokens: int
    ) -> Self | None:
        """Takes `(kv_heads, group, head_dim)` of each kind of layer that has no window. Returns
        None if there is none, or if a tile has too few tokens to gain anything."""
        if not heads:
            return None
        if not target.uses_triton:
            return cls(TOKENS_PER_TILE, 1, 0, max_rows, max_tokens)
        kv_heads = max(count for count, _, _ in heads)
        tokens = min(wide_tile_tokens(group, head_dim) for _, group, head_dim in heads)
        at_once, launch_cost = tiles_at_once(target, kv_heads), _LAUNCH_KEYS // kv_heads
        return cls(tokens, at_once, launch_cost, max_rows, max_tokens) if tokens > 1 else None

    def empty(self) -> SharedPrefixes[np.ndarray]:
        """Cutting spans into pieces adds at most `tiles_at_once` tiles to what `_worthwhile`
        lets through."""
        parts = _PARTS_PER_TOKEN * self.max_tokens + self.tiles_at_once * self.tokens_per_tile
        shapes = (self.max_rows + self.tiles_at_once, len(Tile._fields)), (parts, 2)
        return SharedPrefixes(*(np.zeros(s, np.int32) for s in (*shapes, (self.max_rows, 3))))

    def pack(
        self, prefixes: Iterable[Prefix], num_tokens: Mapping[int, int]
    ) -> SharedPrefixes[np.ndarray] | None:
        """Returns the shared pass of a batch, or None if it would not pay.

        Args:
            prefixes: they nest, and each comes before the longer ones among its rows.
            num_tokens: each row's new tokens, by slot and in the order of the batch.
        """
        if not (chosen := self._worthwhile(prefixes, num_tokens)):
            return None
        pieces = self._pieces(chosen)
        lengths, num_parts = dict.fromkeys(num_tokens, 0), dict.fromkeys(num_tokens, 0)
        for _, end, slots in pieces:
            for slot in slots:
                lengths[slot] = end
                num_parts[slot] += 1
        first_token = _offsets(num_tokens)
        first_part = _offsets({slot: n * num_parts[slot] for slot, n in num_tokens.items()})

        tiles: list[tuple[int, ...]] = []
        members: list[tuple[int, int]] = []
        next_part = dict(first_part)
        for first_key, end, slots in sorted(pieces, key=lambda p: p[0] - p[1]):  # longest first
            own = [
                (first_token[slot] + token, next_part[slot] + token * num_parts[slot])
                for slot in slots
                for token in range(num_tokens[slot])
            ]
            for some in batched(own, self.tokens_per_tile):
                tiles.append((slots[0], len(members), len(some), 0, end, end, 0, first_key, 0, 0))
                members += some
            for slot in slots:
                next_part[slot] += 1
        packed = self.empty()
        packed.tiles[: len(tiles)], packed.members[: len(members)] = tiles, members
        columns = lengths, first_part, num_parts
        packed.rows.T[:, : len(num_tokens)] = [list(column.values()) for column in columns]
        return packed

    def _worthwhile(
        self, prefixes: Iterable[Prefix], num_tokens: Mapping[int, int]
    ) -> list[tuple[Span, int]]:
        """Returns the spans that save time and have room, each with its number of tiles."""
        chosen, saved, reached = [], 0.0, dict.fromkeys(num_tokens, 0)
        tiles_left, parts_left = self.max_rows, _PARTS_PER_TOKEN * self.max_tokens
        for end, slots in prefixes:
            parts = sum(map(num_tokens.__getitem__, slots))
            tiles = -(-parts // self.tokens_per_tile)
            gain = len(slots) - _TILE_COST * tiles
            if gain > 0 and tiles <= tiles_left and parts <= parts_left:
                first_key = reached[slots[0]]
                chosen.append(((first_key, end, slots), tiles))
                reached.update(dict.fromkeys(slots, end))
                saved += gain * (end - first_key)
                tiles_left, parts_left = tiles_left - tiles, parts_left - parts
        return chosen if saved > self.launch_cost else []

    def _pieces(self, spans: list[tuple[Span, int]]) -> list[Span]:
        """Cuts long spans, so that even a few tiles keep the whole device busy."""
        work = sum((end - first_key) * tiles for (first_key, end, _), tiles in spans)
        size = max(_FEWEST_KEYS_A_PIECE, -(-work // self.tiles_at_once))
        pieces: list[Span] = []
        for (first_key, end, slots), _ in spans:
            count = min(_MOST_PIECES, (end - first_key) // size)
            cuts = (first_key + (end - first_key) * i // count for i in range(1, count))
            ends = first_key, *(cut - cut % _KEY_BLOCK for cut in cuts), end
            pieces += ((low, high, slots) for low, high in pairwise(ends))
        return pieces


def _offsets(counts: Mapping[int, int]) -> dict[int, int]:
    return dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
