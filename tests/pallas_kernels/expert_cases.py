"""Routers and experts, and what they compute in float64, one token at a time."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.epilogue import Fp8Quant
from pallas_kernels.experts import ExpertMatmul, Glu, run_experts
from pallas_kernels.float8 import FP8
from pallas_kernels.lora import Lora
from pallas_kernels.matmul import MatmulWeight, SplitKOutput
from pallas_kernels.matmul.operands import pack_mxfp4
from pallas_kernels.routing import Choice, Router, RoutingRule, route
from tests.pallas_kernels.matmul_cases import Matmul

_TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GPT_OSS = Glu(is_interleaved=True, limit=1.5, alpha=1.702)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


@dataclass(frozen=True)
class Routing:
    """Token 0 has equal logits, 1 has many ties, 2 has NaN, and 3 is padding."""

    experts: int
    rule: RoutingRule
    splits: int = 1
    is_scaled: bool = False

    def arguments(self):
        rng, count = np.random.default_rng(0), self.experts
        parts = rng.standard_normal((self.splits, 9, count), np.float32)
        parts[:, 0], parts[:, 1], parts[:, 2] = 0, parts[:, 1].round(), np.nan
        parts[0, 4] -= 40  # every sigmoid is tiny, but their ratios hold
        bias = np.tile(np.float32([0, 0.25]), count // 2) if self.rule.is_sigmoid else None
        scale = rng.uniform(0.5, 2, count).astype(np.float32) if self.is_scaled else None
        is_real = np.int32(np.arange(9) != 3)
        return SplitKOutput(jnp.float32, parts), Router(self.rule, bias, scale), is_real

    def function(self, target):
        return jax.jit(lambda *arguments: jnp.stack(route(*arguments, target)))

    def run(self, target):
        return np.asarray(self.function(target)(*self.arguments()))

    def check(self, result):
        (experts, weights), (logits, router, _), rule = result, self.arguments(), self.rule
        assert len(set(experts[2]) & set(range(self.experts))) == rule.top_k
        assert np.isnan(weights[2]).all() and (experts[3] == -1).all()
        for token in 0, 1, *range(4, 9):
            row = logits.parts[:, token].sum(0).astype(float)
            scores = 1 / (1 + np.exp(-row)) if rule.is_sigmoid else np.exp(row) / np.exp(row).sum()
            ranking = np.float32(scores) + (router.choice_bias if rule.is_sigmoid else 0)
            groups = ranking.reshape(rule.num_groups, -1)
            merit = np.sort(groups)[:, -1 - rule.is_sigmoid :].sum(1)
            groups[np.argsort(-merit, stable=True)[rule.top_groups :]] = -np.inf
            chosen = np.argsort(-ranking, stable=True)[: rule.top_k]
            own = scores[chosen] / (scores[chosen].sum() + 1e-20 if rule.renormalizes else 1)
            own *= rule.scale * (router.expert_scale[chosen] if self.is_scaled else 1)
            np.testing.assert_array_equal(experts[token], chosen)
            np.testing.assert_allclose(weights[token], own, rtol=3e-5)


@dataclass(frozen=True)
class Experts:
    """Low experts are chosen far more often. The last is never chosen, and its weights are NaN
    where they can be. Some pairs have an expert that is not here, and token 1 has none."""

    kind: str = "plain"
    tokens: int = 5
    hidden: int = 96
    width: int = 64
    group: int = 0
    dtype: str = "float32"
    experts: int = 5
    top_k: int = 2
    glu: Glu = field(default_factory=Glu)
    has_bias: bool = False
    has_lora: bool = False
    input_scale: float | None = None  # of FP8 inputs

    def _matmul(self, rng, outputs, inputs, slot):
        """Returns the operands, and the weight that they stand for."""
        count, dtype = self.experts, jnp.dtype(self.dtype)
        rows = count * int(np.prod(outputs))
        if self.kind == "mxfp4":
            nibbles = rng.integers(16, size=(rows, inputs), dtype=np.uint8)
            exponents = rng.integers(119, 123, (rows, inputs // 32), np.uint8)
            published = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).reshape(rows, -1, 16)
            weight = MatmulWeight(pack_mxfp4(published), exponents)
            exact = _FP4[nibbles] * (2.0 ** (exponents - 127.0)).repeat(32, 1)
        elif self.kind == "plain":
            values = (rng.standard_normal((rows, inputs), np.float32) / inputs**0.5).astype(dtype)
            values[-rows // count :] = np.nan
            weight, exact = MatmulWeight(values), values.astype(float)
        else:
            _, weight, exact = Matmul(self.kind, 1, rows, inputs, self.group).arguments
            factor = 2.0 ** -np.rint(np.log2(exact.std() * inputs**0.5))
            weight, exact = weight._replace(scale=np.float32(factor) * weight.scale), factor * exact
        weight = jax.tree.map(lambda array: array.reshape(count, *outputs, -1), weight)
        bias = rng.standard_normal((count, *outputs)).astype(dtype) if self.has_bias else None
        quant = Fp8Quant(self.input_scale and np.float32([self.input_scale]))
        a = (rng.standard_normal((2, 3, count, 16, inputs)) / inputs**0.5).astype(dtype)
        b = (rng.standard_normal((2, 3, count, *outputs, 16)) / 4).astype(dtype)
        lora = Lora(None, a, b, np.int32(1), slot) if self.has_lora else None
        operands = ExpertMatmul(weight, bias, quant if self.kind == "fp8 both" else None, lora)
        return operands, exact.reshape(count, -1, inputs)

    @cached_property
    def _made(self):
        rng, shape = np.random.default_rng(0), (self.tokens, self.top_k)
        x = rng.standard_normal((self.tokens, self.hidden)).astype(jnp.dtype(self.dtype))
        if self.kind == "fp8 both":  # a scale of 1/64 is exact, so every path rounds `x` alike
            x[:, 0] = 7
        merit = rng.gumbel(size=(self.tokens, self.experts)) - np.log1p(np.arange(self.experts))
        experts = np.argsort(-merit)[:, : self.top_k].astype(np.int32)
        experts = np.pad(experts, [(0, 0), (self.top_k - experts.shape[1], 0)], constant_values=-2)
        experts[experts == self.experts - 1], experts[1:2] = self.experts + 3, -1
        choice = Choice(experts, rng.uniform(0.2, 1, shape).astype(np.float32))
        slot = (np.arange(self.tokens, dtype=np.int32) + 3) % 4 - 1
        halves = (self.width, 2) if self.glu.is_interleaved else (2, self.width)
        gate_up = self._matmul(rng, halves, self.hidden, slot)
        return x, choice, gate_up, self._matmul(rng, (self.hidden,), self.width, slot)

    def arguments(self):
        x, choice, (gate_up, _), (down, _) = self._made
        return x, choice, gate_up, down

    def function(self, target):
        def run(x, choice, gate_up, down):
            return run_experts(x, choice, gate_up, self.glu, down, target).total()

        return jax.jit(run)

    def run(self, target):
        result = self.function(target)(*self.arguments())
        assert result.dtype == self.dtype
        return np.asarray(result, float)

    def _apply(self, x, tokens, expert, operands, weight):
        given = x
        if operands.quant is not None:
            scale = self.input_scale or abs(x).max(-1, keepdims=True) / 448
            x = (x / scale).clip(-448, 448).astype(FP8).astype(float) * scale
        y = x @ weight[expert].T
        if operands.bias is not None:
            y += operands.bias[expert].ravel().astype(float)
        if lora := operands.lora:
            for row, slot in enumerate(lora.slot[tokens]):
                a, b = (factor[1, slot, expert].astype(float) for factor in (lora.a, lora.b))
                y[row] += (b @ (a @ given[row])).ravel() * (slot >= 0)
        return y

    def check(self, result):
        (x, choice, gate_up, down), glu = self._made, self.glu
        expected = np.zeros(x.shape)
        for expert in set(choice.experts.ravel()) & set(range(self.experts)):
            tokens, k = np.nonzero(choice.experts == expert)
            y = self._apply(x[tokens].astype(float), tokens, expert, *gate_up)
            gate, up = (y[:, ::2], y[:, 1::2]) if glu.is_interleaved else np.split(y, 2, axis=1)
            if glu.limit:
                gate, up = np.minimum(gate, glu.limit), up.clip(-glu.limit, glu.limit) + 1
            cubic = (8 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)
            y = up * gate * sigmoid(glu.alpha * gate if glu.activation == "silu" else cubic)
            y = self._apply(y.astype(x.dtype).astype(float), tokens, expert, *down)
            expected[tokens] += y * choice.weights[tokens, k, None]
        # A value near the middle of two FP8 numbers may round either way.
        tolerance = 0.05 if self.kind == "fp8 both" else _TOLERANCES[self.dtype]
        error, size = (np.linalg.norm(y, axis=1) for y in (result - expected, expected))
        assert size[0] > 0 and (error <= tolerance * size).all(), max(error / (size + 1e-9))


ROUTING_CASES = {
    "softmax of the chosen": Routing(6, RoutingRule(2)),
    "softmax of all": Routing(60, RoutingRule(6, renormalizes=False), splits=3),
    "scaled experts": Routing(128, RoutingRule(8), is_scaled=True),
    "groups by their best": Routing(24, RoutingRule(3, False, False, 16.0, 6, 2)),
    "sigmoid": Routing(10, RoutingRule(4, True, False, 1.8)),
    "groups by their best two": Routing(256, RoutingRule(8, True, True, 2.5, 8, 4)),
}
_HALF = {"dtype": "float16"}
EXPERT_CASES = ROUTING_CASES | {
    "float32": Experts(hidden=40, width=24, tokens=40),
    "one token": Experts(tokens=1, top_k=3, **_HALF),
    "one token, an expert that is elsewhere": Experts(tokens=1, top_k=5, has_bias=True, **_HALF),
    "one token, more choices than experts here": Experts(tokens=1, experts=2, top_k=6, **_HALF),
    "GELU, odd sizes": Experts(hidden=70, width=21, tokens=17, glu=Glu("gelu_tanh"), **_HALF),
    "many tiles": Experts(tokens=300, has_bias=True, **_HALF),
    "int8": Experts("int8", 9, **_HALF),
    "int4": Experts("int4", 40, group=32, **_HALF),
    "fp8": Experts("fp8", 3, **_HALF),
    "fp8 blocks, one token": Experts("fp8 type", 1, 256, 128, 128, **_HALF),
    "mxfp4": Experts("mxfp4", 20, glu=GPT_OSS, has_bias=True, **_HALF),
    "mxfp4, one token": Experts("mxfp4", 1, glu=GPT_OSS, has_bias=True),
    "LoRA": Experts(tokens=12, has_lora=True, glu=GPT_OSS, **_HALF),
    "LoRA, int8, one token": Experts("int8", 1, has_lora=True, **_HALF),
}
# The interpreter has neither bfloat16 nor a GPU's rounding to FP8.
FP8_CASES = {
    "fp8 inputs": Experts("fp8 both", 6, dtype="bfloat16"),
    "fp8 inputs, a stored scale": Experts("fp8 both", 70, input_scale=0.05, **_HALF),
    "fp8 blocks, float32": Experts("fp8 both", 20, group=32),
}
_TUNED = Experts(hidden=1024, width=384, dtype="bfloat16", experts=8)
TUNED_CASES = {
    f"{name}, {tokens} tokens": replace(_TUNED, tokens=tokens, **changes)
    for name, changes in {
        "bfloat16": {},
        "fp8 blocks": {"kind": "fp8 both", "group": 128},
        "fp8 rows": {"kind": "fp8 both"},
        "int8": {"kind": "int8"},
        "int4": {"kind": "int4", "group": 64},
        "mxfp4": {"kind": "mxfp4", "hidden": 1120, "glu": GPT_OSS, "has_bias": True},
    }.items()
    for tokens in (1, 8, 32, 64, 128, 1500)
}
TUNED_CASES["fp8 long rows"] = replace(TUNED_CASES["fp8 rows, 1500 tokens"], hidden=3200)
TUNED_CASES["fp8 longer rows"] = replace(TUNED_CASES["fp8 rows, 8 tokens"], hidden=8320, width=128)
TUNED_CASES["mxfp4, few pairs"] = replace(TUNED_CASES["mxfp4, 32 tokens"], experts=32, width=128)
_MIXTRAL = Experts(tokens=1203, hidden=384, width=7168, dtype="bfloat16", experts=4)
MOSAIC_CASES = {
    "Mosaic, bfloat16": _MIXTRAL,
    "Mosaic, GELU": replace(_MIXTRAL, width=7232, glu=Glu("gelu_tanh"), **_HALF),
    "Mosaic, fp8": replace(_MIXTRAL, kind="fp8 both"),
    "Mosaic, fp8, a stored scale": replace(_MIXTRAL, kind="fp8 both", input_scale=0.05, **_HALF),
}
TO_COMPILE = {
    name: (EXPERT_CASES | TUNED_CASES)[name]
    for name in ["groups by their best two", "LoRA", "mxfp4, 8 tokens", "fp8 long rows"]
    + [f"{kind}, 1500 tokens" for kind in ("bfloat16", "fp8 blocks", "mxfp4")]
}
