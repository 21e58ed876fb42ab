"""The host's tiling of shared prefixes, at the sizes of real steps."""

from collections import defaultdict

import numpy as np
import pytest

from pallas_kernels.paged_attention.shared import SharedTiling
from pallas_kernels.paged_attention.tiles import Tile
from pallas_kernels.target import Target
from tests.support.sharing import USUAL, sharing

H100, LLAMA_8B = Target(90, 132), (8, 4, 128)


@pytest.fixture(autouse=True)
def usual_thresholds():
    with sharing(USUAL):
        yield


def tiles_of(packed):
    return [tile for tile in map(Tile._make, packed.tiles.tolist()) if tile.num_tokens]


def nested(rng, slots, length=0):
    """Prefixes that nest up to a dozen deep, the shorter first."""
    while len(slots) >= 2:
        size = int(rng.integers(2, len(slots) + 1))
        group, slots = slots[:size], slots[size:]
        end = length + 64 * int(rng.choice([2, 3, 40, 700]))
        yield end, group
        yield from nested(rng, group[1:], end)


@pytest.mark.parametrize("seed", range(30))
def test_each_tokens_parts_cover_its_shared_keys_once(seed):
    rng = np.random.default_rng(seed)
    slots = rng.permutation(200)[: rng.integers(30, 200)].tolist()
    counts = {slot: int(rng.choice([1, 1, 1, 5, 40 * (seed % 2) + 1])) for slot in slots}
    heads = int(rng.choice([1, 8])), int(rng.choice([1, 4, 7, 16])), 128
    tiling = SharedTiling.of(H100, [heads], len(slots), sum(counts.values()))
    prefixes = list(nested(rng, rng.permutation(slots).tolist()))
    prefixes.insert(0, (0, slots))
    prefixes = [(end + 8192, group) for end, group in prefixes]
    if (packed := tiling.pack(prefixes, counts)) is None:
        assert sum(counts.values()) > len(slots) * tiling.tokens_per_tile / 2
        return

    owners, parts = np.repeat(slots, list(counts.values())), defaultdict(dict)
    for tile in tiles_of(packed):
        assert tile.num_tokens <= tiling.tokens_per_tile
        for token, part in packed.members[tile.first_token :][: tile.num_tokens].tolist():
            pair = {tile.slot, owners[token]}
            assert any(end >= tile.num_keys and pair <= set(group) for end, group in prefixes)
            assert part < len(packed.members) and part not in parts[token]
            parts[token][part] = tile.first_key, tile.num_keys
    token, used = 0, []
    for count, (length, first, num_parts) in zip(counts.values(), packed.rows, strict=True):
        for node in range(count):
            own = range(first + node * num_parts, first + (node + 1) * num_parts)
            assert sorted(parts[token]) == list(own)
            starts, ends = zip((length, 0), *parts[token].values(), strict=True)
            assert sorted(starts) == sorted(ends)
            token, used = token + 1, used + list(own)
    assert len(set(used)) == len(used)


def test_one_long_prefix_fills_the_gpu_once():
    tiling, slots = SharedTiling.of(H100, [LLAMA_8B], 1024, 1024), list(range(128))
    tiles = tiles_of(tiling.pack([(8192, slots)], dict.fromkeys(slots, 1)))
    assert [(t.num_tokens, t.num_keys - t.first_key) for t in tiles] == [(16, 2048)] * 32


def test_what_would_not_pay_is_not_shared():
    tiling, slots = SharedTiling.of(H100, [LLAMA_8B], 1024, 1024), list(range(8))
    assert tiling.pack([(512, slots)], dict.fromkeys(slots, 1)) is None  # too little for a launch
    assert tiling.pack([(8192, slots)], dict.fromkeys(slots, 16)) is None  # trees fill a tile each
    assert tiling.pack([(8192, slots)], dict.fromkeys(slots, 4)) is not None
    assert SharedTiling.of(H100, [], 8, 8) is SharedTiling.of(H100, [(4, 32, 512)], 8, 8) is None
