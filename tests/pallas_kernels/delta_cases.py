"""Batches for Gated DeltaNet's kernels, and what they compute in float64, one token at a time."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.causal_conv import Conv, ConvCache, causal_conv
from pallas_kernels.delta_rule import Commits, DeltaInputs, StatePlan, Updates, commit, delta_rule
from pallas_kernels.epilogue import Norm
from pallas_kernels.gated_norm import gated_norm
from pallas_kernels.matmul import SplitKOutput
from tests.pallas_kernels.expert_cases import sigmoid

TREE = [0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4]  # each node's path
ACCEPTED, NUM_STATES, NUM_LOGGED = TREE[4], 12, 8
_TOLERANCES = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 1e-2}


def unit(x):
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def step(state, q, k, v, log_decay, beta):
    state = state * np.exp(log_decay)[..., None, None]
    delta = beta[..., None] * (v - np.einsum("hk,hgvk->hgv", k, state))
    state = state + np.einsum("hk,hgv->hgvk", k, delta)
    return state, np.einsum("hk,hgvk->hgv", q, state)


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

    @property
    def parents(self):
        """Of the tokens that are not the first in their rows."""
        in_tree = {1 + path[-1]: 1 + path[-2] for path in TREE[1:]}
        return in_tree | {token: token - 1 for token in range(8, 7 + self.length)}

    def inputs(self, count):
        rng, dtype = np.random.default_rng(0), jnp.dtype(self.dtype)
        q, k = rng.standard_normal((2, count, self.heads, self.key))
        q, k = unit(q) / self.key**0.5, unit(k[:1] + 0.01 * k if self.repeats_keys else k)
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
        states = np.full((2, NUM_STATES, self.heads, self.group, self.value, self.key), np.nan, "f")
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
            return jnp.concatenate([out[:-3].ravel().astype(jnp.float32), states[1, 1:].ravel()])

        return jax.jit(run)

    def run(self, target):
        return np.asarray(self.function(target)(*self.arguments()))

    def check(self, result):
        inputs, pool, _, plan, commits = self.arguments()
        pool, out, after = pool[1].astype(float), np.zeros(inputs.v.shape), {}
        pool[0] = 0
        parents = self.parents
        for token in range(7 + self.length):
            state = after[parents[token]] if token in parents else pool[plan.source[token]]
            after[token], out[token] = step(state, *(x[token].astype(float) for x in inputs))
        for row, token in zip(*np.nonzero(plan.destinations), strict=True):
            pool[plan.destinations[row, token]] = after[token]
        for row, level in np.argwhere(commits.tokens >= 0):
            places = [commits.state[row], commits.snapshots[row, level]]
            pool[places] = after[commits.tokens[row, level]]
        expected = np.concatenate([out[:-3].ravel(), pool[1:].ravel()])
        np.testing.assert_allclose(result, expected, atol=_TOLERANCES[self.dtype])


class OnlyDecodes(Delta):
    """Rows of one token, and padding. The first stores a snapshot too, and token 5 is deferred."""

    @property
    def parents(self):
        return {}

    def arguments(self):
        inputs, states, log, _, _ = super().arguments()
        used, token = 7 + self.length, np.arange(len(inputs.v))
        source, destinations = 0 * token, np.zeros((2, len(token)))
        source[[0, 5, used - 1]] = 1, 2, 3
        destinations[0, [0, used - 1]], destinations[1, 0] = (1, 3), 6
        paths = np.where(token < used, token, -1)[:, None]
        rows = np.minimum(token, used), token < used, 0 * token + 15
        fields = source, destinations, paths, [used], rows, [used, used]
        plan = StatePlan(*map(np.int32, fields), self.page_size, only_decodes=True)
        log = Updates(*(np.full((2, len(token), *x.shape[2:]), np.nan, "f") for x in log))
        return inputs, states, log, plan, Commits(*map(np.int32, ([2], [[5]], [[8]])))


class LoneChunk(Delta):
    """A step whose only token is a prompt's."""

    def arguments(self):
        inputs, states, log, _, _ = super().arguments()
        fields = [3], [[5], [0]], [[-1]], [0], [[0], [1], [19]], [0, 1]
        plan = StatePlan(*map(np.int32, fields), self.page_size)
        return jax.tree.map(lambda x: x[:1], inputs), states, log, plan

    def function(self, target):
        def run(inputs, states, log, plan):
            out, states, _ = delta_rule(inputs, states, log, jnp.int32(1), plan, target)
            return jnp.concatenate([states[1, 5].ravel(), out.ravel()])

        return jax.jit(run)

    def check(self, result):
        inputs, states, _, _ = self.arguments()
        expected = step(states[1, 3], *(x[0].astype(float) for x in inputs))
        np.testing.assert_allclose(result, np.concatenate(expected, axis=None), atol=1e-5)


class LargeTree(Delta):
    """One row of `length` nodes, of which the first twelve are a chain. Four leaves have
    overflowed, each in another input."""

    @property
    def paths(self):
        rng, paths = np.random.default_rng(0), [[0]]
        for node in range(1, self.length):
            paths.append([*paths[node - 1 if node < 12 else rng.integers(node)], node])
        return paths

    def inputs(self, count):
        inputs = super().inputs(count)
        if count == self.length:
            leaves = sorted(set(range(count)) - {node for p in self.paths for node in p[:-1]})
            for array, leaf in zip(inputs[1:], leaves[:4], strict=True):
                array[leaf] = np.nan
        return inputs

    def arguments(self):
        count, levels, states = self.length, max(map(len, self.paths)), super().arguments()[1]
        inputs, paths = self.inputs(count), [p + [-1] * (levels - len(p)) for p in self.paths]
        fields = [2] * count, np.zeros((2, count)), paths, [count], [[0], [count], [9]], [1, 1]
        shapes = (x.shape for x in (inputs.k, inputs.v, inputs.beta))
        log = Updates(*(np.full((2, *shape), np.nan, "f") for shape in shapes))
        commits = Commits(*map(np.int32, ([2], paths[-1:], [[0] * levels])))
        return inputs, states, log, StatePlan(*map(np.int32, fields), self.page_size), commits

    def check(self, result):
        inputs, pool, *_ = self.arguments()
        after, out = {}, np.zeros(inputs.v.shape)
        for node, path in enumerate(self.paths):
            state = after[path[-2]] if node else pool[1, 2]
            after[node], out[node] = step(state, *(x[node].astype(float) for x in inputs))
        pool[1, 2] = after[self.length - 1]
        expected = np.concatenate([out[:-3], pool[1, 1:]], axis=None)
        np.testing.assert_allclose(result, expected, atol=_TOLERANCES[self.dtype])


@dataclass(frozen=True)
class ConvAndNorm:
    """The steps before and after the recurrence, for the batch of a `Delta`. The device has the
    second half of the heads, and its second chunk replaces the tail that it starts from."""

    batch: Delta
    taps: int = 4
    splits: int = 1

    def arguments(self):
        batch, rng, dtype = self.batch, np.random.default_rng(2), jnp.dtype(self.batch.dtype)
        heads, group, plan = batch.heads, batch.group, batch.arguments()[3]
        count, channels = len(plan.source), 2 * batch.key + group * batch.value
        plan.destinations[0, count - 4] = 3

        def normal(*shape, dtype=dtype):
            return rng.standard_normal(shape).astype(dtype)

        def sums(*shape):
            parts = normal(self.splits, count, heads, *shape, dtype="f") / self.splits
            parts[:, -3:] = np.nan
            return SplitKOutput(dtype, parts.astype(dtype) if self.splits == 1 else parts)

        rates, biases = normal(2, heads * group, dtype="f")
        weight = normal(2 * heads * channels, 1, self.taps)
        conv = Conv(weight, np.int32([heads]), rates, 5 * biases - 5, batch.key, batch.value, group)
        tails = np.full((2, NUM_STATES, heads, self.taps - 1, channels), np.nan, dtype)
        tails[1, 1:4] = normal(*tails[1, 1:4].shape)
        cache = ConvCache(tails, np.full((2, len(plan.paths), heads, channels), np.nan, dtype))
        earlier, parents = [], batch.parents
        for token in range(count):
            before = earlier[parents[token]] + [parents[token]] if token in parents else []
            earlier.append([*range(1 - self.taps, 0), *before][1 - self.taps :])
        qkvz, gates = sums(channels + group * batch.value), sums(2, group)
        return qkvz, gates, conv, cache, plan, np.int32(earlier), Norm(normal(batch.value), 0.01)

    def function(self, target):
        def run(qkvz, gates, conv, cache, plan, earlier, norm):
            inputs, (tails, logged) = causal_conv(
                qkvz, gates, conv, cache, jnp.int32(1), plan, earlier, target
            )
            is_real = jnp.int32(jnp.arange(len(earlier)) < len(earlier) - 3)
            normed = gated_norm(inputs.v, qkvz, norm, is_real, target)
            inputs = inputs._replace(log_decay=jnp.log(-inputs.log_decay))
            results = *(x[:-3] for x in inputs), normed, tails[1], logged[1, :6]
            return jnp.concatenate([x.ravel().astype(jnp.float32) for x in results])

        return jax.jit(run)

    def run(self, target):
        return np.asarray(self.function(target)(*self.arguments()))

    def check(self, result):
        qkvz, gates, conv, cache, plan, earlier, norm = self.arguments()
        batch, heads, key = self.batch, self.batch.heads, self.batch.key
        qkvz, gates = (x.parts.astype(float).sum(0)[:-3] for x in (qkvz, gates))
        x, z = np.split(qkvz, [conv.num_channels], axis=-1)
        parts = np.split(conv.weight.astype(float), [2 * heads * key, 4 * heads * key])
        taps = np.hstack([part.reshape(2 * heads, -1, self.taps) for part in parts])[heads:]
        old, tails = np.nan_to_num(cache.tails[1].astype(float)), cache.tails[1].astype(float)
        mixed = np.zeros(x.shape)
        for token, source in enumerate(plan.source[:-3]):
            before = (x[i] if i >= 0 else old[source, :, i] for i in earlier[token])
            window = np.stack([*before, x[token]], axis=1)
            mixed[token] = np.einsum("htc,hct->hc", window, taps)
            for place in set(plan.destinations[:, token]) - {0}:
                tails[place] = window[:, 1:]
        q, k, v = np.split(mixed * sigmoid(mixed), [key, 2 * key], axis=-1)
        log_rate, bias = (p.reshape(heads, -1) for p in (conv.log_rate, conv.step_bias))
        speed = log_rate + np.log(np.logaddexp(0, gates[:, :, 1] + bias))
        y = v.reshape(len(v), -1, batch.value)
        y = y / np.sqrt((y * y).mean(-1, keepdims=True) + norm.eps) * norm.gain.astype(float)
        normed = np.pad(y.reshape(z.shape) * z * sigmoid(z), [(0, 3), (0, 0), (0, 0)])
        results = unit(q) / key**0.5, unit(k), v, speed, sigmoid(gates[:, :, 0]), normed
        tolerance = 2 * _TOLERANCES[batch.dtype]
        expected = np.concatenate([*results, tails, x[:6]], axis=None)
        np.testing.assert_allclose(result, expected, tolerance, tolerance / 4)


DELTA_CASES = {
    "small": Delta(),
    "one token of a prompt": LoneChunk(),
    "a large tree": LargeTree(),
    "only decodes": OnlyDecodes(length=11),
    "convolution, only decodes in two blocks": ConvAndNorm(OnlyDecodes(length=11)),
    "convolution": ConvAndNorm(Delta(), splits=2),
    "convolution, one block": ConvAndNorm(Delta(12, 40, 1, 3, 5, 5, "float16"), taps=6),
    "pages of a tile and a half": Delta(page_size=96, length=200, dtype="float16"),
    "odd sizes": Delta(12, 40, 1, 3, page_size=5, length=12),
    "long tiles, keys that repeat": Delta(
        page_size=128, length=200, dtype="float16", repeats_keys=True
    ),
}
QWEN = Delta(128, 128, 4, 3, page_size=64, length=300, dtype="bfloat16")
QWEN_CASES = {"Qwen": QWEN, "Qwen's convolution": ConvAndNorm(QWEN)}
QWEN_CASES["Qwen's tree"] = LargeTree(128, 128, 4, 3, length=70, dtype="bfloat16")
