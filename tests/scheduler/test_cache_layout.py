import pytest

from jaxllm.cache.layout import CacheLayout
from jaxllm.layers.layer_kv import LayerKV

LOCAL, GLOBAL = LayerKV(1024, 16, 256), LayerKV(None, 4, 512)


@pytest.mark.parametrize(
    ("layers", "num_shards", "num_planes", "windows"),
    [
        ([GLOBAL] * 32, 1, 32, [None]),
        (([LOCAL] * 5 + [GLOBAL]) * 10, 1, 5, [None] + [1024] * 10),  # Gemma 4 31B
        (([LOCAL] * 5 + [GLOBAL]) * 10, 8, 10, [None] + [1024] * 5),  # its global heads repeat
        ([LOCAL] * 52 + [LayerKV(None, 16, 256)] * 10, 1, 5, [None] * 2 + [1024] * 11),
        ([LayerKV(8, 1, 48)] * 4 + [LayerKV(9, 1, 128)] * 2, 1, 2, [9, 8]),
    ],
)
def test_every_layer_has_a_place_of_its_own(layers, num_shards, num_planes, windows):
    layout = CacheLayout.of(tuple(layers), num_shards)
    assert (layout.num_planes, list(layout.windows)) == (num_planes, windows)
    assert len(set(layout.places)) == len(layers)
    for layer, (table, number) in zip(layers, layout.places, strict=True):
        assert layout.windows[table] == layer.window
        assert number < num_planes * (layout.width // layer.width(num_shards))


def test_a_layer_that_shares_kv_takes_no_room():
    layout = CacheLayout.of((GLOBAL, GLOBAL, LayerKV(None, 4, 512, source=1)), 1)
    assert (layout.num_planes, layout.places) == (2, ((0, 0), (0, 1), (0, 1)))
