import jax
import jax.numpy as jnp
import pytest

from jaxllm.cache.layout import CacheLayout
from jaxllm.cache.paged import pool_shape
from jaxllm.layers.layer_kv import LayerKV
from jaxllm.layers.sharding import make_mesh
from pallas_kernels.kv_pool import CacheLayer, read_kv, write_kv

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


@pytest.mark.parametrize("other", [GLOBAL, LayerKV(None, 3, 96), LayerKV(None, 4, 256)])
def test_keys_that_one_layer_leaves_in_a_page_are_no_values_of_another(other):
    """Overflow leaves NaN keys, and kernels that read whole pages need finite values."""
    layout = CacheLayout.of((LOCAL, other), 1)
    pool = jnp.zeros(pool_shape(layout, 2, "float32", make_mesh(jax.devices()[:1])).shape)
    first, entries = CacheLayer(jnp.int32(0), jnp.int32(0)), jnp.arange(2)
    for writer, reader in (LOCAL, other), (other, LOCAL):
        kv = jnp.ones((2, writer.num_heads, 2, writer.head_dim)).at[:, :, 0].set(jnp.nan)
        used = write_kv(pool, first, entries, kv)
        found = read_kv(used, first, entries, reader.num_heads, reader.head_dim)
        assert jnp.isnan(found[:, :, 0]).any() and jnp.isfinite(found[:, :, 1]).all()
