"""Cases for the two operations that finish a matmul's output, with oracles in float64."""

from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.epilogue import Epilogue, Fp8Quant, Norm, fused_epilogue
from pallas_kernels.float8 import FP8
from pallas_kernels.kv_pool import CacheLayer
from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.rope_and_cache import QKNorm, Rotation, rope_and_cache

_TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.5e-2}
_FP8_STEP = 1 / 16  # the most that rounding changes a number by, unless it is tiny
_EPS = 1e-3


def random_sums(rng, dtype, splits, tokens, outputs, extras):
    """With its total. `extras` names the optional arrays that it has."""
    parts = rng.standard_normal((splits, tokens, *outputs)).astype(dtype if splits == 1 else "f4")
    scales = [rng.uniform(0.5, 2, shape).astype("f4") for shape in (tokens, outputs)]
    bias = rng.standard_normal(outputs).astype(dtype)
    total = parts.astype(float).sum(0)
    if "scales" in extras:
        total *= np.multiply.outer(*scales)
    total += bias.astype(float) * ("bias" in extras)
    lora = rng.standard_normal(total.shape).astype(dtype) if "lora" in extras else None
    total += 0 if lora is None else lora.astype(float)
    scales = scales if "scales" in extras else (None, None)
    return SplitKOutput(dtype, parts, *scales, lora, bias if "bias" in extras else None), total


def assert_rows_close(found, expected, tolerance):
    found, expected = (np.reshape(x, (len(x), -1)) for x in (found, expected))
    error, size = (np.linalg.norm(x, axis=1) for x in (found - expected, expected))
    assert (error <= tolerance * size).all()


@dataclass(frozen=True)
class EpilogueCase:
    steps: str
    tokens: int = 3
    width: int = 600
    splits: int = 1
    extras: str = ""
    dtype: str = "float32"
    factor: float = 1.0

    @property
    def has_residual(self):
        return "norm" in self.steps or "post" in self.steps

    @cached_property
    def inputs(self):
        rng, dtype, steps = np.random.default_rng(0), jnp.dtype(self.dtype), self.steps.split()
        outputs = (2, self.width) if "gate" in steps else (self.width,)
        sums, x = random_sums(rng, dtype, self.splits, self.tokens, outputs, self.extras)
        residual = rng.standard_normal((self.tokens, self.width)).astype(dtype)
        gain = rng.uniform(0.5, 2, self.width).astype(dtype)

        def normed(x, gain):
            unit = x / np.sqrt((x * x).mean(1, keepdims=True) + _EPS)
            return unit * (gain.astype(float) + ("one" in steps))

        if "gelu" in steps:
            gate, up = x[:, 0], x[:, 1]
            x = gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2 * up
        elif "gate" in steps:
            x = x[:, 0] / (1 + np.exp(-x[:, 0])) * x[:, 1]
        x = normed(x, gain[::-1]) if "post" in steps else x
        x = x * self.factor + residual.astype(float) * self.has_residual
        stream = x = x * (float(gain[0]) if "scalar" in steps else 1)
        x = normed(x, gain) if "norm" in steps else x
        scale = np.float32([0.005])  # so that some values saturate
        return (sums, residual, gain, scale), x, stream

    def arguments(self):
        return self.inputs[0]

    def function(self, target):
        steps = self.steps.split()

        def run(sums, residual, gain, scale):
            roundings = {"round": Fp8Quant(), "static": Fp8Quant(scale)}
            epilogue = Epilogue(
                gate="gelu_tanh" if "gelu" in steps else "silu" if "gate" in steps else None,
                post_norm=Norm(gain[::-1], _EPS, "one" in steps) if "post" in steps else None,
                factor=self.factor,
                residual=residual if self.has_residual else None,
                stream_scale=gain[:1] if "scalar" in steps else None,
                norm=Norm(gain, _EPS, "one" in steps) if "norm" in steps else None,
                quant=roundings.get(steps[-1]),
            )
            return fused_epilogue(sums, epilogue, target)

        return jax.jit(run)

    def run(self, target):
        """The rows, the stream and the scales, each as wide as the rows."""
        (values, scale), stream = self.function(target)(*self.arguments())
        assert values.dtype == (self.dtype if scale is None else FP8)
        assert (stream is not None) == self.has_residual
        scale = np.broadcast_to(1 if scale is None else np.asarray(scale)[:, None], values.shape)
        return np.array([values, values if stream is None else stream, scale], float)

    def check(self, result):
        (values, stream, scale), (given, x, new_stream) = result, self.inputs
        tolerance = _TOLERANCES[self.dtype]
        if self.has_residual:
            assert_rows_close(stream, new_stream, tolerance)
        if not self.steps.endswith(("round", "static")):
            assert_rows_close(values, x, tolerance)
            return
        own = np.abs(x).max(1) / 448
        np.testing.assert_allclose(scale[:, 0], own if "round" in self.steps else given[3][0], 0.02)
        expected = np.clip(x / scale, -448, 448)
        slack = tolerance * np.abs(expected).mean() + 2**-9
        np.testing.assert_allclose(values, expected, _FP8_STEP + 2 * tolerance, 2 * slack)


@dataclass(frozen=True)
class RopeAndCacheCase:
    tokens: int = 5
    kv_heads: int = 2
    group: int = 3
    head_dim: int = 64
    splits: int = 1
    extras: str = ""
    dtype: str = "float32"
    is_fp8: bool = False
    pairs: int | None = None  # that rotate
    query_factor: float = 1.0
    kv_projections: int = 2
    per_plane: int = 1  # layers that lie side by side in the pool

    @cached_property
    def inputs(self):
        """With plain values, the last token's first one has overflowed."""
        rng, dtype = np.random.default_rng(0), jnp.dtype(self.dtype)
        outputs = self.kv_heads, self.group + self.kv_projections, self.head_dim
        sums, total = random_sums(rng, dtype, self.splits, self.tokens, outputs, self.extras)
        total = np.concatenate([total, *[total[:, :, -1:]] * (2 - self.kv_projections)], axis=2)
        angles = rng.uniform(0, 7, (self.tokens, self.pairs or self.head_dim // 2))
        rotation = Rotation(np.cos(angles).astype("f4"), np.sin(angles).astype("f4"))
        growth = np.linspace(1, 2 if "growth" in self.extras else 1, self.tokens, dtype="f4")
        rotation = rotation._replace(query_factor=growth if "growth" in self.extras else None)
        adds_one = "one" in self.extras
        gains = rng.uniform(0.5, 2, (2, self.head_dim)).astype(dtype)
        qk_norm = (
            QKNorm(*(Norm(gain, _EPS, adds_one) for gain in gains), "values" in self.extras)
            if "norm" in self.extras
            else None
        )
        kv_scale = np.array([0.75, 3], dtype) if "kv_scale" in self.extras else None
        q, k, v = total[:, :, :-2], total[:, :, -2:-1], total[:, :, -1:]  # views
        for heads, gain in zip((q, k), gains, strict=True) if qk_norm else ():
            heads *= (gain.astype(float) + adds_one) / np.sqrt(
                (heads**2).mean(-1, keepdims=True) + _EPS
            )
        if "values" in self.extras:
            v /= np.sqrt((v**2).mean(-1, keepdims=True) + _EPS)
        for heads, factor in (
            ((q, 0.75), (k, 1 / 0.75), (v, 1 / 3)) if "kv_scale" in self.extras else ()
        ):
            heads *= factor
        q *= self.query_factor * growth[:, None, None, None]
        rotated = total[:, :, :-1, : 2 * angles.shape[1]]
        pairs = np.split(rotated, 2, axis=-1)
        turned = (pairs[0] + 1j * pairs[1]) * np.exp(1j * angles)[:, None, None]
        rotated[...] = np.concatenate([turned.real, turned.imag], axis=-1)
        if self.kv_projections == 2 and "values" not in self.extras:
            sums.parts[0, -1, 0, -1, 0], total[-1, 0, -2:, 0] = np.inf, (np.nan, 0)
        size = self.per_plane * self.kv_heads * self.head_dim
        run_size = self.head_dim if self.per_plane == 1 else size
        pool = np.full((2, 2 * self.tokens + 3, size // run_size, 2, run_size), 7, dtype)
        pool = pool.astype(FP8).view(np.uint8) if self.is_fp8 else pool
        entries = rng.permutation(pool.shape[1])[: 2 * self.tokens].astype(np.int32).reshape(2, -1)
        layer = CacheLayer(np.int32(1), np.int32(2 * self.per_plane - 1))
        return (sums, rotation, pool, layer, entries, qk_norm, kv_scale), total

    def arguments(self):
        return self.inputs[0]

    def function(self, target):
        return jax.jit(
            lambda *arguments: rope_and_cache(
                *arguments[:5], target, *arguments[5:], self.query_factor, self.kv_projections
            )
        )

    def run(self, target):
        q, pool = map(np.asarray, self.function(target)(*self.arguments()))
        assert q.dtype == self.dtype
        pool = pool.view(FP8) if self.is_fp8 else pool
        return np.concatenate([q.astype(float).ravel(), pool.astype(float).ravel()])

    def check(self, result):
        (_, _, before, _, (_, entries), *_), total = self.inputs
        q, pool = np.split(result, [-before.size])
        tolerance, pool = _TOLERANCES[self.dtype], pool.reshape(before.shape).swapaxes(2, 3)
        pool = np.moveaxis(pool.reshape(*pool.shape[:3], -1, self.kv_heads, self.head_dim), 2, 4)
        assert_rows_close(q.reshape(self.tokens, -1), total[:, :, :-2], tolerance)
        relative = tolerance + _FP8_STEP * self.is_fp8
        slack = 4 * tolerance + 2**-9 * self.is_fp8
        if self.kv_projections:
            np.testing.assert_allclose(pool[1, entries, -1], total[:, :, -2:], relative, slack)
            assert not pool[1, entries, -1][total[:, :, -2:] == 0].any()
            pool = pool.copy()
            pool[1, entries, -1] = 7
        assert (pool == 7).all()


EPILOGUE_CASES = {
    "norm": EpilogueCase("norm"),
    "norm, one token": EpilogueCase("norm", 1, 256, 4, "bias"),
    "norm, several pieces": EpilogueCase("norm", 2, 4500, 2, "scales bias", "float16"),
    "norm, many tokens": EpilogueCase("norm", 140, 2100),
    "gate": EpilogueCase("gate", 2, 1100, 3, "scales bias"),
    "gate, float16": EpilogueCase("gate", 1, 5, dtype="float16"),
    "gate, LoRA": EpilogueCase("gate", 3, 1100, 2, "scales lora bias"),
    "a rank's share before its all-reduce": EpilogueCase("plain", 5, 1100, 4, "lora"),
    "store, QK norm and LoRA": RopeAndCacheCase(3, 2, 3, 80, 2, "norm lora bias"),
    "store, QK norm and scales": RopeAndCacheCase(extras="norm kv_scale", dtype="float16"),
    "Gemma's norms": EpilogueCase("post one norm", 2, 4500, 2, "bias", "float16"),
    "a norm after a sublayer alone": EpilogueCase("post", 3, 600, 2, "lora"),
    "a layer's scalar": EpilogueCase("post scalar norm", 2, 1100, 2),
    "store, V from K": RopeAndCacheCase(extras="norm values", kv_projections=1, per_plane=2),
    "queries alone": RopeAndCacheCase(1, extras="norm values kv_scale", kv_projections=0),
    "a factor": EpilogueCase("norm", splits=2, factor=0.22),
    "GELU": EpilogueCase("gate gelu", 2, 1100, 2, "bias"),
    "store, Gemma's QK norm and scale": RopeAndCacheCase(extras="norm one", query_factor=0.8),
    "store, partial RoPE": RopeAndCacheCase(3, 2, 3, 80, 2, "norm bias growth", pairs=30),
    "store": RopeAndCacheCase(),
    "store, one token": RopeAndCacheCase(1, 3, 4, 128, 4, "bias"),
    "store, head 80": RopeAndCacheCase(3, 1, 7, 80, 2, "scales bias", "float16"),
    "store, ratio 1": RopeAndCacheCase(group=1, head_dim=16),
}
# Triton's interpreter rounds to FP8 in another way than a GPU does, and has no bfloat16.
GPU_EPILOGUE_CASES = {
    "round": EpilogueCase("round"),
    "gate, round": EpilogueCase("gate round", 2, 4500, 1, "scales bias", "float16"),
    "norm, static scale": EpilogueCase("norm static", 4, 700, 2),
    "gate, static scale": EpilogueCase("gate static", 4, 2100, 2, "scales"),
    "store, FP8": RopeAndCacheCase(is_fp8=True, extras="scales"),
    "Llama, norm": EpilogueCase("norm", 8, 4096, 4, "", "bfloat16"),
    "Llama, gate": EpilogueCase("gate", 300, 14336, 1, "", "bfloat16"),
    "Llama, norm, round": EpilogueCase("norm round", 300, 4096, 1, "scales", "bfloat16"),
    "Llama, gate, round": EpilogueCase("gate round", 300, 14336, 1, "scales", "bfloat16"),
    "Gemma, norms, round": EpilogueCase("post one norm round", 8, 5376, 4, "scales", "bfloat16"),
    "Gemma, gate": EpilogueCase("gate gelu", 300, 21504, 1, "", "bfloat16"),
    "Phi-4-mini, store": RopeAndCacheCase(8, 8, 3, 128, 2, "growth", "bfloat16", pairs=48),
    "Gemma 4, store": RopeAndCacheCase(
        1, 4, 8, 512, 1, "norm values", "bfloat16", kv_projections=1, per_plane=2
    ),
    "Qwen3, store": RopeAndCacheCase(1, 8, 4, 128, 1, "norm kv_scale lora", "bfloat16", True),
    "Llama, store": RopeAndCacheCase(8, 8, 4, 128, 2, "", "bfloat16"),
    "Llama, store, FP8": RopeAndCacheCase(300, 8, 4, 128, 1, "scales", "bfloat16", True),
}
