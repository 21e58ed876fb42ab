"""All that lies between Gated DeltaNet's projections and its recurrence, over a ragged batch.

A depthwise convolution mixes each channel of a token with those of the tokens before it. Then come
SiLU, the scaling of queries and keys to unit length, and each head's decay and beta. The inputs
that a sequence's next token needs are its *tail*, which is kept and stored like its state.
"""

from typing import Any

import jax

from pallas_kernels.causal_conv import reference
from pallas_kernels.causal_conv.operands import Conv, ConvCache
from pallas_kernels.delta_rule import DeltaInputs, StatePlan
from pallas_kernels.matmul import SplitKOutput
from pallas_kernels.target import Target

__all__ = ["Conv", "ConvCache", "causal_conv"]


def causal_conv(
    qkv: SplitKOutput,
    gates: SplitKOutput,
    conv: Conv,
    cache: ConvCache,
    layer: jax.Array,
    plan: StatePlan,
    earlier: jax.Array,
    target: Target,
) -> tuple[DeltaInputs, ConvCache]:
    """Each key head's outputs in `qkv` start with its query, its key and its values. `gates` is
    `[tokens, key heads, 2, group]`: the logits of beta, and those of the decay.

    `earlier` is `[tokens, taps - 1]`: each token's predecessors, oldest first. Negative ones count
    from the end of its row's tail.
    """
    backend: Any = reference
    if target.uses_triton:
        from pallas_kernels.causal_conv import triton_kernel as backend
    return backend.causal_conv(qkv, gates, conv, cache, layer, plan, earlier, target)
