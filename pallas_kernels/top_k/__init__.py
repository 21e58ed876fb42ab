"""Finds each row's best logits without sorting it: they lie in the blocks with the best maxima."""

import jax
import jax.numpy as jnp

from pallas_kernels.target import Target
from pallas_kernels.top_k import reference
from pallas_kernels.top_k.reference import TopK


def top_k(logits: jax.Array, count: int, target: Target) -> TopK:
    """Takes `[rows, vocab]`, with at least `count` in a row.

    In a tie the lower id is first. NaN ranks as +inf, and a row with either gets any normaliser.
    """
    logits = logits.astype(jnp.float32)
    if target.uses_triton:
        from pallas_kernels.top_k import triton_kernel

        return triton_kernel.top_k(logits, count, target)
    return reference.top_k(logits, count)
