"""Batches that mix adapters, and a float64 check that takes one token at a time."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import lora

TOLERANCES = {"float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}


@dataclass(frozen=True)
class Lora:
    """The other layer is NaN, and so are the inputs of the second and third token."""

    tokens: int = 40
    inputs: int = 96
    outer: int = 1
    piece_parts: tuple = (0,)
    width: int = 56
    rank: int = 16
    slots: int = 4
    used: tuple = (-1, 0, 1, 2, 3)
    run_length: int = 1
    dtype: str = "float16"

    def function(self, target):
        def apply(x, a, b, slot):
            operands = lora.Lora(x, a, b, jnp.int32(1), slot)
            low = lora.shrink(operands, target)
            return low.sum(0), lora.expand(low, operands, target)

        return jax.jit(apply)

    def arguments(self):
        rng = np.random.default_rng(0)

        def normal(*shape, terms=1):
            return (rng.standard_normal(shape, np.float32) / terms**0.5).astype(
                jnp.dtype(self.dtype)
            )

        outputs = self.outer, len(self.piece_parts), self.width
        columns = (self.piece_parts[-1] + 1) * self.rank
        x = normal(self.tokens, self.inputs)
        a = normal(2, self.slots, columns, self.inputs, terms=self.inputs)
        b = normal(2, self.slots, self.rank, *outputs, terms=self.rank)
        a[0], b[0], x[1:3] = np.nan, np.nan, np.nan
        slot = rng.permutation(np.resize(self.used, -(-self.tokens // self.run_length)))
        slot = slot.repeat(self.run_length)[: self.tokens].astype(np.int32)
        slot[1:2], slot[2:3] = self.used[-1], -1
        return x, a, b, slot

    def run(self, target):
        """Each token's `low` and its outputs, side by side."""
        low, out = self.function(target)(*self.arguments())
        return np.hstack([low, np.asarray(out, np.float32).reshape(self.tokens, -1)])

    def check(self, result):
        x, a, b, slots = self.arguments()
        lows, outs = np.split(result, [a.shape[2]], axis=1)
        for token, slot in enumerate(slots):
            if slot < 0:
                assert not lows[token].any() and not outs[token].any()
                continue
            low = a[1, slot].astype(np.float64) @ x[token].astype(np.float64)
            by_piece = low.reshape(-1, self.rank)[list(self.piece_parts)]
            update = np.einsum("pr,ropw->opw", by_piece, b[1, slot].astype(np.float64))
            out = update.ravel()
            tolerance = TOLERANCES[self.dtype]
            np.testing.assert_allclose(lows[token], low, atol=2e-5 if a.itemsize == 4 else 2e-4)
            np.testing.assert_allclose(outs[token], out, rtol=tolerance, atol=4 * tolerance)


LORA_CASES = {
    "QKV": Lora(inputs=1100, outer=2, piece_parts=(0, 0, 0, 1, 2), width=8),
    "gate and up": Lora(piece_parts=(0, 1), width=136, rank=32),
    "one token": Lora(1, 4700, slots=1, used=(0,)),
    "one token, QKV, rank 32": Lora(1, 96, 2, (0, 0, 1, 2), 136, 32, used=(2,)),
    "one token, no adapter": Lora(1, used=(-1,)),
    "scattered slots": Lora(inputs=8, slots=64, used=(-1, 1, 5, 6, 9, 33, 62, 63)),
    "no adapters": Lora(8, used=(-1,)),
    "prompts": Lora(300, 576, piece_parts=(0, 1, 2), run_length=70),
    "odd sizes, float32": Lora(19, 531, 3, (0, 1), 7, 32, dtype="float32"),
    "rank 256": Lora(8, piece_parts=(0, 1), rank=256, slots=2, used=(-1, 0, 1)),
}
