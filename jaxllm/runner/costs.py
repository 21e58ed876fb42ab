"""The cost model by which the scheduler sizes speculative trees. Its unit is a byte read."""

from typing import NamedTuple

from flax import nnx

from jaxllm.layers.linear import Linear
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


class WeightBytes(NamedTuple):
    """What each device reads. Of an embedding that is not tied, that is only a few rows."""

    dense: int
    experts: int  # all of them
    expert_share: float  # that a token chooses

    @classmethod
    def of(cls, model: Model) -> "WeightBytes":
        nodes = (node for _, node in nnx.iter_graph(model.layers))
        experts = bytes_per_device([n for n in nodes if isinstance(n, Linear) and n.has_experts])
        whole, moe = (
            bytes_per_device((model.layers, model.norm, model.projection)),
            model.config.moe,
        )
        return cls(whole - experts, experts, moe.routing.top_k / moe.num_experts if moe else 0)

    def in_step(self, num_tokens: float) -> float:
        """It takes the tokens to choose their experts at random."""
        return self.dense + self.experts * (1 - (1 - self.expert_share) ** num_tokens)


def estimate_costs(spec: StepSpec, weights: Weights, token_buckets: list[int]) -> StepCosts:
    model, drafter, _ = weights
    layer_bytes = _GPU_LAYER_BYTES if spec.on_gpu else 0
    stored = dequantized = WeightBytes.of(model)
    drafter_bytes = bytes_per_device(drafter.weights(model)) if drafter else 0
    # Smaller weights save arithmetic only if the tensor cores take them as they are.
    quantized = quantized_linears(model)
    if quantized and not (quantized[0].scheme.activations and spec.target.has_fp8):
        dequantized = WeightBytes.of(spec.config.build(spec.placement))
    step = stored.in_step(1) + layer_bytes * spec.config.num_layers
    tokens_per_read = _GPU_TOKENS_PER_READ if spec.on_gpu else _CPU_TOKENS_PER_READ
    return StepCosts(
        per_token=dequantized.in_step(1) / tokens_per_read / step,
        drafting=(drafter_bytes + layer_bytes * _DRAFTING_LAYERS) / step,
        token_buckets=tuple(token_buckets),
        other_experts=stored.experts * (1 - stored.expert_share) / step,
        expert_share=stored.expert_share,
    )
