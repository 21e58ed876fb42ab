"""Whatever a family does with a linear layer's result must give what an array would."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.layers.lazy import LazyArray
from pallas_kernels.matmul import SplitKOutput

USES = {
    "NumPy on the left": lambda x: np.sqrt(np.float32(4)) * x + (np.ones(4, np.float32) - x),
    "an array on the left": lambda x: jnp.ones((2, 2)) @ x + jnp.ones(4) / (1 + x * x),
    "comparisons": lambda x: jnp.where(x == 10, 1, 0) + 2 * (x != 12) + 4 * (x < 16),
    "operators": lambda x: abs(-x) + 2 ** (x / 9) + x**2,
    "jax.nn": lambda x: jax.nn.sigmoid(x) + jax.nn.softmax(x) + jax.nn.gelu(x),
    "jax.numpy": lambda x: jnp.concatenate([x, jnp.tanh(x)]) + jnp.einsum("ti,ti", x, x),
    "methods": lambda x: x.reshape(-1).astype(jnp.int32)[1:] + x.sum() + x.ndim,
    "iterating": lambda x: sum(x) + len(x),
    "vmap": jax.vmap(lambda row: row / row.sum()),
    "tree.map": lambda x: jax.tree.map(lambda v: v * v, x),
    "cond": lambda x: jax.lax.cond(True, jnp.sin, jnp.cos, x),
}


@pytest.fixture
def lazy():
    parts = jnp.arange(16.0).reshape(2, 2, 4)
    return LazyArray(SplitKOutput(jnp.dtype("float32"), parts, bias=jnp.full(4, 2.0)))


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_it_acts_as_its_value(use, lazy):
    expected = use(jnp.arange(10.0, 26, 2).reshape(2, 4))
    np.testing.assert_allclose(use(lazy), expected, rtol=1e-6, strict=True)


def test_asking_for_its_shape_evaluates_nothing(lazy):
    assert (lazy.shape, lazy.dtype, len(lazy)) == ((2, 4), "float32", 2)
    assert len(lazy.output.parts) == 2
