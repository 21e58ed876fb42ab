"""Finds the logit threshold of top-k and top-p by a search, which is far cheaper than a sort."""

import jax

from pallas_kernels.target import Target
from pallas_kernels.topk_topp import reference


def topk_topp_threshold(
    logits: jax.Array, temperature: jax.Array, top_k: jax.Array, top_p: jax.Array, target: Target
) -> jax.Array:
    """Returns each row's float32 threshold: `logits >= threshold` pass top-k, then top-p.

    Equal logits pass or fail together, and the best always passes. Both zeros and the subnormals
    count as equal, so it does not matter whether the comparison flushes them. A row with neither
    filter gets -inf. One with NaN or +inf gets any value.

    Args:
        logits: float32 `[rows, vocab]`.
        temperature: `[rows]`, above 0.
        top_k: `[rows]`; 0 keeps all.
        top_p: `[rows]`, a share of the top k's probability at that temperature; 1 keeps all.
    """
    if target.uses_triton:
        from pallas_kernels.topk_topp import triton_kernel

        return triton_kernel.topk_topp_threshold(logits, temperature, top_k, top_p, target)
    return reference.topk_topp_threshold(logits, temperature, top_k, top_p)
