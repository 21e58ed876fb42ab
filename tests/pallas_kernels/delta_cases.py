"""Batches for the gated delta rule, and the recurrence in float64, one token at a time."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.delta_rule import Commits, DeltaInputs, StatePlan, Updates, commit, delta_rule

TREE = [0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4]  # each node's path
ACCEPTED, NUM_STATES, NUM_LOGGED = TREE[4], 12, 8
_TOLERANCES = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 1e-2}


def step(state, q, k, v, log_decay, beta):
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    state = state * np.exp(log_decay)[..., None, None]
    delta = beta[..., None] * (v - np.einsum("hk,hgkv->hgv", k, state))
    state = state + np.einsum("hk,hgv->hgkv", k, delta)
    return state, np.einsum("hk,hgkv->hgv", q, state) / q.shape[-1] ** 0.5


@dataclass(frozen=True)
class Delta:
    """Token 0 is a decode, and tokens 1 to 5 a tree. Then come a chunk that starts a sequence, one
    that starts from a snapshot in mid-page, and padding. All that must not be read is NaN."""

    key: int = 16
    value: int = 16
    heads: int = 2
    group: int = 2
    page_size: int = 16
    length: int = 37  # of the second chunk
    dtype: str = "float32"
    repeats_keys: bool = False

    def inputs(self, count):
        rng, dtype = np.random.default_rng(0), jnp.dtype(self.dtype)
        q, k = rng.standard_normal((2, count, self.heads, self.key))
        k = k[:1] + 0.01 * k if self.repeats_keys else k
        v = rng.standard_normal((count, self.heads, self.group, self.value))
        rates = np.logspace(-4, 1, self.heads * self.group).reshape(self.heads, -1)
        log_decay, beta = rng.uniform(0.5, 1, (2, *v.shape[:-1])).astype(np.float32)
        return DeltaInputs(
            *(x.astype(dtype) for x in (q, k, v)), np.float32(-rates * log_decay), beta
        )

    def arguments(self):
        rng, used = np.random.default_rng(1), 7 + self.length
        inputs = self.inputs(used + 3)
        for array in inputs:
            array[used:] = np.nan
        states = np.full((2, NUM_STATES, self.heads, self.group, self.key, self.value), np.nan, "f")
        states[1, 1:4] = rng.standard_normal(states[1, 1:4].shape) / 4
        source = [1] + [2] * 5 + [0] + [3] * self.length + [0] * 3
        destinations = np.zeros((2, len(source)), np.int32)
        destinations[0, [0, 6, used - 1]] = 1, 4, 5
        destinations[1, [0, 7 + self.page_size - 4]] = 6, 7
        paths = [[0], *([1 + node for node in path] for path in TREE), [], []]
        paths = [path + [-1] * (3 - len(path)) for path in paths]
        rows = [[0, 1, 6, 7, used], [1, 5, 1, self.length, 0], [15, 9, 0, self.page_size + 3, 0]]
        plan = StatePlan(
            *map(np.int32, (source, destinations, paths, [6], rows, [2, 4])), self.page_size
        )
        shapes = (x.shape[1:] for x in (inputs.k, inputs.v, inputs.beta))
        log = Updates(*(np.full((2, NUM_LOGGED, *shape), np.nan, "f") for shape in shapes))
        commits = [0, 2], [[-1] * 3, [1 + node for node in ACCEPTED]], [[0] * 3, [0, 8, 0]]
        return inputs, states, log, plan, Commits(*map(np.int32, commits))

    def function(self, target):
        def run(inputs, states, log, plan, commits):
            out, states, log = delta_rule(inputs, states, log, jnp.int32(1), plan, target)
            states = commit(states, log, commits, target)
            return jnp.concatenate([out.ravel().astype(jnp.float32), states[1, 1:].ravel()])

        return jax.jit(run)

    def run(self, target):
        return np.asarray(self.function(target)(*self.arguments()))

    def check(self, result):
        inputs, pool, _, plan, _ = self.arguments()
        pool, out, after = pool[1].astype(float), np.zeros(inputs.v.shape), {}
        pool[0] = 0
        parents = {1 + path[-1]: 1 + path[-2] for path in TREE[1:]}
        parents |= {token: token - 1 for token in range(8, 7 + self.length)}
        for token in range(7 + self.length):
            state = after[parents[token]] if token in parents else pool[plan.source[token]]
            after[token], out[token] = step(state, *(x[token].astype(float) for x in inputs))
        for row, token in zip(*np.nonzero(plan.destinations), strict=True):
            pool[plan.destinations[row, token]] = after[token]
        pool[8], pool[2] = (after[1 + node] for node in ACCEPTED[1:])
        expected = np.concatenate([out.ravel(), pool[1:].ravel()])
        np.testing.assert_allclose(result, expected, atol=_TOLERANCES[self.dtype])


DELTA_CASES = {
    "small": Delta(),
    "odd sizes": Delta(12, 40, 1, 3, page_size=5, length=12),
    "long tiles, keys that repeat": Delta(
        page_size=128, length=200, dtype="float16", repeats_keys=True
    ),
}
QWEN = Delta(128, 128, 4, 3, page_size=64, length=300, dtype="bfloat16")
