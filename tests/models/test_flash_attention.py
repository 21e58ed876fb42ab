"""The trainable model's attention, in blocks of 8 tokens, against a dense oracle."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxllm.layers import flash_attention
from jaxllm.layers.flash_attention import Scoring, causal_attention
from jaxllm.layers.packing import text_lengths, text_starts
from tests.support.engines import distance
from tests.support.marks import slow_but_for

LENGTH = 29
TEXTS = np.array([np.repeat(range(4), sizes) for sizes in ([3, 14, 1, 11], [8, 8, 9, 4])])
EVERYTHING = {"window": 11, "texts": TEXTS, "softcap": 2.0, "has_sinks": True}
CASES = {
    "plain": ((2,), {}),
    "everything": ((2,), EVERYTHING),
    "no batch axis": ((), {"texts": TEXTS[0]}),
    "two batch axes": ((3, 2), {"texts": np.stack([TEXTS] * 3), "has_sinks": True}),
    "a window of one": ((2,), {"window": 1, "has_sinks": True}),
    "a window of one block": ((2,), {"window": 8}),
    "a window of a block and a token": ((2,), {"window": 9}),
    "a window of a block and two tokens": ((2,), {"window": 10}),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(flash_attention, "BLOCK_SIZE", 8)


def operands(batch=(2,), seed=0):
    """Values are smaller than keys, as in latent attention."""
    shapes = [(*batch, LENGTH, *own) for own in ((2, 3, 8), (2, 8), (2, 4))] + [(6,)]
    rng = np.random.default_rng(seed)
    return tuple(rng.normal(size=shape).astype(np.float32) for shape in shapes)


def flash(arrays, window=None, texts=None, softcap=None, has_sinks=False):
    *qkv, sinks = arrays
    starts, sinks = None if texts is None else text_starts(texts), sinks if has_sinks else None
    scoring = Scoring(0.6, softcap)
    return causal_attention(*qkv, scoring, window=window, text_starts=starts, sinks=sinks)


def oracle(arrays, window=LENGTH, texts=None, softcap=None, has_sinks=False):
    q, k, v, sinks = arrays
    scores = 0.6 * jnp.einsum("...qhgd,...khd->...hgqk", q, k)
    scores = softcap * jnp.tanh(scores / softcap) if softcap else scores
    sees = np.tri(LENGTH, dtype=bool) & ~np.tri(LENGTH, k=-window, dtype=bool)
    if texts is not None:
        sees = (sees & (texts[..., None] == texts[..., None, :]))[..., None, None, :, :]
    sink = sinks.reshape(2, 3, 1, 1) if has_sinks else -jnp.inf
    columns = jnp.where(sees, scores, -jnp.inf), jnp.broadcast_to(sink, scores[..., :1].shape)
    weights = jax.nn.softmax(jnp.concatenate(columns, -1))[..., :-1]
    return jnp.einsum("...hgqk,...khd->...qhgd", weights, v)


def with_gradient(attend, arrays):
    out, pull_back = jax.vjp(attend, arrays)
    return out, pull_back(np.cos(np.arange(out.size)).reshape(out.shape).astype(out.dtype))


def assert_close(found, wanted):
    jax.tree.map(partial(np.testing.assert_allclose, atol=2e-5, rtol=1e-4), found, wanted)


def run(transform, attend, arrays, **options):
    return jax.jit(partial(transform, partial(attend, **options)))(arrays)


@pytest.mark.parametrize("name", slow_but_for(["plain", "everything"], CASES))
def test_values_and_gradients(name):
    batch, options = CASES[name]
    assert_close(*(run(with_gradient, f, operands(batch), **options) for f in (flash, oracle)))


@pytest.mark.slow
def test_a_row_of_one_block(monkeypatch):
    monkeypatch.setattr(flash_attention, "BLOCK_SIZE", LENGTH)
    assert "scan" not in str(jax.make_jaxpr(partial(flash, **EVERYTHING))(operands()))
    assert_close(*(run(with_gradient, f, operands(), **EVERYTHING) for f in (flash, oracle)))


def gradient_of(attend):
    return jax.grad(lambda arrays: jnp.sin(attend(arrays)).sum())


TRANSFORMS = {
    "jvp": lambda f, x: jax.jvp(f, (x,), (operands(seed=1),)),
    "jvp of grad": lambda f, x: jax.jvp(gradient_of(f), (x,), (operands(seed=1),)),
    "grad of grad": lambda f, x: gradient_of(lambda x: gradient_of(f)(x)[1])(x),
}


@pytest.mark.parametrize("name", slow_but_for(["jvp"], TRANSFORMS))
def test_other_derivatives(name):
    assert_close(*(run(TRANSFORMS[name], f, operands(), **EVERYTHING) for f in (flash, oracle)))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["vmap", "shard_map"])
def test_rows_can_be_mapped(how):
    def rows(q, k, v, sinks, texts):
        return flash((q, k, v, sinks), **EVERYTHING | {"texts": texts})

    if how == "vmap":
        mapped = jax.vmap(rows, (0, 0, 0, None, 0))
    else:
        mesh, row = jax.make_mesh((2,), ("data",), (AxisType.Auto,)), P("data")
        mapped = jax.shard_map(rows, mesh=mesh, in_specs=(row, row, row, P(), row), out_specs=row)
    found = run(with_gradient, lambda arrays: mapped(*arrays, TEXTS), operands())
    assert_close(found, run(with_gradient, oracle, operands(), **EVERYTHING))


@pytest.mark.parametrize("options", [{"window": 9}, {"texts": np.arange(LENGTH) // 8}])
@pytest.mark.slow
def test_blocks_that_are_masked_are_not_read(options):
    """Even a weight of zero would pass a NaN on. The third block sees neither of those two."""
    q, k, v, sinks = operands(())
    v[:8] = v[24:] = np.nan
    out, [(d_q, *_)] = run(with_gradient, flash, (q, k, v, sinks), **options)
    assert np.isfinite(out[16:24]).all() and np.isfinite(d_q[16:24]).all()
    assert np.isnan(out[:8]).all()


def matmul_types(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield from (operand.aval.dtype.name for operand in equation.invars)
        for inner in jaxprs_in_params(equation.params):
            yield from matmul_types(inner)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.01), ("float16", 0.002)])
def test_16_bit_operands_stay_so_in_both_passes(dtype, tolerance):
    narrow = tuple(jnp.asarray(array, dtype) for array in operands())
    both_passes = jax.jit(partial(with_gradient, partial(flash, **EVERYTHING)))
    assert list(matmul_types(both_passes.trace(narrow).jaxpr.jaxpr)) == [dtype] * 2 * (2 + 5)
    wanted = run(with_gradient, oracle, tuple(map(np.float32, narrow)), **EVERYTHING)
    for found, exact in zip(*map(jax.tree.leaves, (both_passes(narrow), wanted)), strict=True):
        assert found.dtype == dtype and distance(np.float32(found), exact) < tolerance


def test_a_text_is_a_run_of_equal_ids():
    ids = np.array([[7, 7, -1, 7, 7, 7], [0, 0, 0, 0, 0, 0]])
    assert text_starts(ids).tolist() == [[0, 0, 2, 3, 3, 3], [0] * 6]
    assert text_lengths(ids).tolist() == [[2, 2, 1, 3, 3, 3], [6] * 6]
