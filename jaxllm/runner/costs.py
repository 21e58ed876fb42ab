"""The cost model that sizes speculative trees and launches. Its unit is a byte read."""

from typing import NamedTuple

import jax

from jaxllm.layers.linear import Linear
from jaxllm.layers.moe import MoEConfig
from jaxllm.models.model import Model
from jaxllm.quantization.linear import quantized_linears
from jaxllm.runner.memory import bytes_per_device
from jaxllm.runner.state import StepSpec, Weights
from jaxllm.scheduler.plan import StepCosts

# The arithmetic for this many tokens takes as long as reading the weights does.
_GPU_TOKENS_PER_READ, _CPU_TOKENS_PER_READ = 350, 8
# What a GPU could read while it works through a layer's small kernels.
_GPU_LAYER_BYTES = 100e6
_DRAFTING_LAYERS = 4  # verifying and drafting have about as many small kernels as these
# With weights up to this size, a GPU runs a step about as quickly as the host launches one.
_MOST_MULTI_STEP_BYTES = {"gpu": 4e9}
_STEPS_A_LAUNCH = 4


class WeightBytes(NamedTuple):
    """What each device reads. Of an embedding that is not tied, that is only a few rows."""

    dense: int
    experts: int  # all of them
    expert_share: float  # that a token chooses

    @classmethod
    def of(cls, model: Model) -> "WeightBytes":
        return cls.of_parts((model.layers, model.norm, model.projection), model.config.moe)

    @classmethod
    def of_parts(cls, parts: object, moe: MoEConfig | None) -> "WeightBytes":
        nodes = jax.tree.leaves(parts, is_leaf=lambda node: isinstance(node, Linear))
        experts = bytes_per_device([n for n in nodes if isinstance(n, Linear) and n.has_experts])
        share = moe.routing.top_k / moe.num_experts if moe else 0
        return cls(bytes_per_device(parts) - experts, experts, share)

    def in_step(self, num_tokens: float) -> float:
        """It takes the tokens to choose their experts at random."""
        return self.dense + self.experts * (1 - (1 - self.expert_share) ** num_tokens)


def steps_a_launch(spec: StepSpec, model: Model) -> int:
    """Drafts, recurrent states and pipelines need the host between any two steps."""
    size, devices = WeightBytes.of(model), spec.mesh.devices
    is_small = size.dense + size.experts <= _MOST_MULTI_STEP_BYTES.get(devices.flat[0].platform, 0)
    needs_host = len(spec.tree) > 1 or spec.config.recurrent or spec.limits.num_stages > 1
    return _STEPS_A_LAUNCH if is_small and devices.size == 1 and not needs_host else 1


def estimate_costs(spec: StepSpec, weights: Weights, token_buckets: list[int]) -> StepCosts:
    model, drafter, _ = weights
    layer_bytes = _GPU_LAYER_BYTES if spec.on_gpu else 0
    stored = dequantized = WeightBytes.of(model)
    # Smaller weights save arithmetic only if the tensor cores take them as they are.
    quantized = quantized_linears(model)
    if quantized and not (quantized[0].scheme.activations and spec.target.has_fp8):
        dequantized = WeightBytes.of(spec.config.build(spec.placement))
    step = stored.in_step(1) + layer_bytes * spec.config.num_layers
    tokens_per_read = _GPU_TOKENS_PER_READ if spec.on_gpu else _CPU_TOKENS_PER_READ
    moe = spec.needs.config.moe if spec.needs.config else None
    drafting, per_row = layer_bytes * _DRAFTING_LAYERS, 0.0
    for parts, num_reads, num_tokens, num_layers in drafter.work(model) if drafter else ():
        size = WeightBytes.of_parts(parts, moe).in_step(1)
        drafting += num_reads * (size + layer_bytes * num_layers)
        per_row += (num_tokens - num_reads) * size / tokens_per_read
    return StepCosts(
        per_token=dequantized.in_step(1) / tokens_per_read / step,
        drafting=drafting / step,
        drafting_per_row=per_row / step,
        token_buckets=tuple(token_buckets),
        other_experts=stored.experts * (1 - stored.expert_share) / step,
        expert_share=stored.expert_share,
    )
