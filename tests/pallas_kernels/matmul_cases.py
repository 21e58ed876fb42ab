"""Plain and quantised weights, and their matmul in float64."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.float8 import FP8
from pallas_kernels.lora import Lora
from pallas_kernels.matmul import MatmulInput, MatmulWeight, matmul, matmul_to_float32, pack_nibbles

_TOLERANCES = {"float32": 2e-6, "float16": 1e-3, "bfloat16": 6e-3}


@dataclass(frozen=True)
class Matmul:
    kind: str
    tokens: int = 3
    outputs: int = 72
    inputs: int = 384
    group: int = 0
    dtype: str = "float32"
    capability: int = 90  # under the interpreter
    adapter: int | None = None  # the slot of every token's LoRA; -1 is none

    @property
    def arguments(self):
        """Every bit pattern occurs, but for FP8's NaNs."""
        rng, shape = np.random.default_rng(0), (self.outputs, self.inputs)
        group = self.group or self.inputs
        stored = rng.integers(16 if self.kind == "int4" else 256, size=shape, dtype=np.uint8)
        scale = rng.uniform(0.001, 0.01, (self.outputs, self.inputs // group)).astype(np.float32)
        x = rng.standard_normal((self.tokens, self.inputs)).astype(jnp.dtype(self.dtype))
        zero = None
        if self.kind == "int4":
            zero = rng.integers(16, size=scale.shape, dtype=np.uint8)
            values, stored = (
                stored - zero.repeat(group, 1).astype(float),
                pack_nibbles(stored, group),
            )
        elif self.kind == "plain":
            values = rng.standard_normal(shape).astype(jnp.dtype(self.dtype))
            return x, MatmulWeight(values), values.astype(float)
        elif self.kind == "int8":
            values = stored = stored.view(np.int8)
        else:
            stored[stored & 127 == 127] = 0
            values = stored.view(FP8)
            stored = stored if self.kind == "fp8" else values  # the others have the type itself
            x = x.astype(FP8) if self.kind == "fp8 both" else x
        return x, MatmulWeight(stored, scale, zero), values.astype(float) * scale.repeat(group, 1)

    @property
    def lora(self):
        """It has two parts, each of which serves half of the outputs."""
        if self.adapter is None:
            return None
        rng, dtype = np.random.default_rng(1), jnp.dtype(self.dtype)
        x = rng.standard_normal((self.tokens, self.inputs))
        a = rng.standard_normal((2, 3, 32, self.inputs)) / self.inputs**0.5
        b = 4 * rng.standard_normal((2, 3, 16, 2, self.outputs // 2))
        slot = np.full(self.tokens, self.adapter, np.int32)
        return Lora(*(array.astype(dtype) for array in (x, a, b)), np.int32(1), slot)

    @property
    def operands(self):
        return *self.arguments[:2], self.lora

    @property
    def result_type(self):
        return self.dtype

    def function(self, target):
        scale = np.ones(self.tokens, np.float32) if self.kind == "fp8 both" else None

        def run(x, weight, lora):
            if lora:
                weight = jax.tree.map(lambda w: w.reshape(2, len(w) // 2, -1), weight)
            output = matmul(MatmulInput(x, scale), weight, self.dtype, target, lora)
            return output.total().reshape(len(x), -1)

        return jax.jit(run)

    def run(self, target):
        result = self.function(target)(*self.operands)
        assert result.dtype == self.result_type
        return np.asarray(result, float)

    def check(self, result):
        x, _, weight = self.arguments
        expected = x.astype(float) @ weight.T
        if self.adapter is not None and self.adapter >= 0:
            x, a, b = (array.astype(float) for array in self.lora[:3])
            low = (x @ a[1, self.adapter].T).reshape(-1, 2, 16)
            expected += np.einsum("tpr,rpw->tpw", low, b[1, self.adapter]).reshape(expected.shape)
        error = np.linalg.norm(result - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert error.max() <= _TOLERANCES[self.result_type]


class Logits(Matmul):
    """16-bit operands, held to the tolerance of float32."""

    def function(self, target):
        return jax.jit(lambda x, weight, _: matmul_to_float32(x, weight.values, target).total())

    @property
    def result_type(self):
        return "float32"


MATMUL_CASES = {
    "int8": Matmul("int8"),
    "int8, odd sizes": Matmul("int8", 17, 5, 70),
    "int8, groups": Matmul("int8", group=96),
    "fp8": Matmul("fp8", 1),
    "fp8 on Ampere": Matmul("fp8", capability=80),
    "fp8, blocks": Matmul("fp8", group=128),
    "int4": Matmul("int4", 1, group=128),
    "int4, groups of 32": Matmul("int4", 20, inputs=96, group=32),
    "int4, one group": Matmul("int4", inputs=160),
    "int4, an empty share": Matmul("int4", outputs=8, inputs=576, group=64),
    "int4, float16": Matmul("int4", inputs=576, group=64, dtype="float16"),
    "int4, float16, 40 tokens": Matmul("int4", 40, inputs=576, group=32, dtype="float16"),
    "int4, an odd number of groups": Matmul("int4", 9, 5, 96, group=32, dtype="float16"),
    "fp8, float16, 100 tokens": Matmul("fp8", 100, 136, 192, dtype="float16", capability=80),
    "fp8, dequantised": Matmul("fp8", 130, 136, 192, dtype="float16"),
    "int4, dequantised": Matmul("int4", 130, group=64, dtype="float16"),
    "int8, dequantised to float32": Matmul("int8", 130),
    "plain": Matmul("plain", 7, inputs=1100, dtype="float16"),
    "plain, 40 tokens": Matmul("plain", 40, 130, 520, dtype="float16"),
    "plain, 70 tokens": Matmul("plain", 70, dtype="float16"),
    "plain, float32": Matmul("plain"),
    "plain, a vector": Matmul("plain", 1, 7, 4200, dtype="float16"),
    "plain, a vector in two shares": Matmul("plain", 1, 2, 16400, dtype="float16"),
    "int8, a vector": Matmul("int8", 1, 6, 70, dtype="float16"),
    "fp8, a vector": Matmul("fp8", 1, 8, 2128, dtype="float16"),
    "fp8, a vector, rows that are not aligned": Matmul("fp8", 1, 8, 2100, dtype="float16"),
    "plain, a vector, rows that are not aligned": Matmul("plain", 1, 4, 70, dtype="float16"),
    "fp8, blocks, a vector": Matmul("fp8", 1, group=128, dtype="float16"),
    "int4, a vector": Matmul("int4", 1, 16, 4224, group=64, dtype="float16"),
    "int4, a vector, odd sizes": Matmul("int4", 1, 3, 96, group=32, dtype="float16"),
    "plain, a vector with LoRA": Matmul("plain", 1, 6, 16400, dtype="float16", adapter=2),
    "fp8, a vector with LoRA": Matmul("fp8", 1, 8, 1040, dtype="float16", adapter=0),
    "int4, a vector with no adapter": Matmul("int4", 1, 8, 128, 64, "float16", adapter=-1),
    "int8, LoRA": Matmul("int8", 5, dtype="float16", adapter=1),
}
LOGITS_CASES = {
    f"logits of {tokens} tokens, {inputs} inputs": Logits("plain", tokens, 40, inputs, 0, "float16")
    for tokens, inputs in [(1, 576), (1, 16400), (4, 70), (16, 576)]
}
LLAMA_MATMULS = {
    f"Llama, {kind}, groups of {group}, {tokens} tokens": Matmul(
        kind, tokens, 1024, 14336, group, "bfloat16"
    )
    for kind, group in [("int4", 64), ("int8", 0), ("fp8", 128), ("fp8 both", 0), ("plain", 0)]
    for tokens in (1, 8, 16, 32, 128, 300)
} | {
    f"a lone token that is not rounded, {size}, {dtype}": Matmul("fp8 type", 1, 64, size, 0, dtype)
    for size in (4096, 4100)
    for dtype in _TOLERANCES
}
LLAMA_MATMULS |= {
    f"Llama, logits of {tokens} tokens": Logits("plain", tokens, 1000, 4096, 0, "bfloat16")
    for tokens in (1, 16)
}
LLAMA_MATMULS |= {
    f"Llama, {kind} with LoRA": Matmul(kind, 1, 1024, 14336, group, "bfloat16", adapter=1)
    for kind, group in [("plain", 0), ("fp8 type", 0), ("int4", 64)]
}
