"""Rows for top-k, with the answer that a stable sort gives."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.top_k import top_k


@dataclass(frozen=True)
class TopK:
    vocab: int
    count: int

    def arguments(self):
        x = 4 * np.random.default_rng(0).standard_normal((7, self.vocab)).astype(np.float32)
        x[1], x[2] = np.sort(x[1]), x[2].round() + 0.5  # the best in one block; ties
        x[3, 3:], x[4, :-2] = -np.inf, -np.inf
        x[5, 7], x[6, ::9] = np.inf, np.nan
        return (x,)

    def function(self, target):
        return jax.jit(lambda x: jnp.hstack(top_k(x, self.count, target)))

    def run(self, target):
        return np.asarray(self.function(target)(*self.arguments()))

    def check(self, result):
        [x], (values, ids, normalizer) = self.arguments(), np.hsplit(result, [self.count, -1])
        best = np.argsort(-np.where(np.isnan(x), np.inf, x), kind="stable")[:, : self.count]
        np.testing.assert_array_equal(ids, best)
        np.testing.assert_array_equal(values, np.take_along_axis(x, best, 1))
        expected = np.logaddexp.reduce(x[:5].astype(float), axis=1, keepdims=True)
        np.testing.assert_allclose(normalizer[:5], expected, atol=1e-5)


TOP_K_CASES = {
    "the whole row": TopK(20, 20),
    "fewer blocks than ranks": TopK(130, 20),
    "the best alone": TopK(320, 1),
    "many blocks": TopK(5000, 12),
}
LARGE_CASES = {"a tree's level": TopK(151936, 12), "beams": TopK(128256, 128)}
