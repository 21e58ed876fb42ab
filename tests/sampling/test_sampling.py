import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.sampling import sampler
from jaxllm.sampling.sampler import Settings
from pallas_kernels.target import Target
from pallas_kernels.topk_topp import topk_topp_threshold


def threshold(*arguments):
    return topk_topp_threshold(*arguments, Target.of(jax.devices()[0]))


def sample(*arguments):
    return sampler.sample(*arguments, threshold)


def settings(rows, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    columns = zip((temperature, top_k, top_p, min_p), ("f4", "i4", "f4", "f4"), strict=True)
    keys = np.arange(2 * rows, dtype=np.uint32).reshape(rows, 2)
    return Settings(*(np.full(rows, value, dtype) for value, dtype in columns), keys)


def by_sorting(logits, temperature, top_k, top_p, min_p):
    """The distribution that these settings ask for."""
    p = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    order = np.argsort(-p)
    p[order[top_k or len(p) :]] = 0
    before = np.cumsum(p[order]) - p[order]
    p[order[before >= top_p * p.sum()]] = 0
    p[p < min_p * p.max()] = 0
    return p / p.sum()


def check_filters(vocab):
    rng, rows = np.random.default_rng(0), 200
    logits = (rng.standard_normal((rows, vocab)) * 4 + rng.normal(size=(rows, 1)) * 30).astype("f4")
    logits[:, -3:] = -np.inf
    values = [[0.8, 1, 3], [0, 1, 2, 40, vocab - 1], [1, 1, 0.9, 0.3, 1e-9], [0, 0, 0.1, 1]]
    columns = [rng.choice(choices, rows) for choices in values]
    given = settings(rows, *columns)
    scaled = (logits - logits.max(-1, keepdims=True)) / given.temperature[:, None]
    kept = np.asarray(
        jax.jit(sampler.kept_tokens, static_argnums=3)(logits, scaled, given, threshold)
    )
    kept = kept & np.isfinite(logits)
    for row, (t, k, p, min_p) in enumerate(zip(*columns, strict=True)):
        expected = by_sorting(logits[row], t, k, p if p < 1 else 2, min_p) > 0
        np.testing.assert_array_equal(kept[row], expected)


def test_filters_equal_sorting_row_by_row():
    check_filters(vocab=300)


@pytest.mark.gpu
def test_filters_on_gpu():
    check_filters(vocab=1000)


@pytest.mark.parametrize(
    "values", [(1, 0, 1, 0), (0.5, 0, 1, 0), (2, 4, 1, 0), (1, 0, 0.7, 0), (1.5, 6, 0.9, 0.2)]
)
@pytest.mark.parametrize("varying", ["key", "position"])
def test_draws_follow_the_distribution(values, varying):
    rows, logits = 20000, np.array([0.3, 2, -1, 1.2, 0, -4, 1.9, 0.8], np.float32)
    given, position = settings(rows, *values), np.zeros(rows, np.int32)
    if varying == "position":
        given, position = given._replace(noise_key=0 * given.noise_key), np.arange(rows)
    drawn = jax.jit(sample)(np.tile(logits, (rows, 1)), position, given)
    expected = by_sorting(logits, *values)
    error = np.abs(np.bincount(drawn, minlength=8) / rows - expected)
    assert (error <= 4 * np.sqrt(expected * (1 - expected) / rows)).all()


def test_the_best_token_survives_any_top_p():
    logits = jnp.array([[0.0, 5.0, 1.0]])
    assert sample(logits, jnp.zeros(1, int), settings(1, 100, top_p=1e-44)) == 1
