"""A model of what a step costs, by which the scheduler sizes trees. Its unit is a byte read."""

from dataclasses import replace

from jaxllm.layers.linear import Placement
from jaxllm.models.llama import Decoder
from jaxllm.runner.memory import bytes_per_device
from jaxllm.runner.state import StepSpec, Weights
from jaxllm.scheduler.plan import StepCosts

# The arithmetic for this many tokens takes as long as reading the weights does.
_GPU_TOKENS_PER_READ, _CPU_TOKENS_PER_READ = 350, 8
# What a GPU could read while it works through a layer's small kernels.
_GPU_LAYER_BYTES = 100e6
_DRAFTING_LAYERS = 4  # walking and drafting have about as many small kernels as these


def estimate_costs(spec: StepSpec, weights: Weights, token_buckets: list[int]) -> StepCosts:
    model, drafter, _ = weights
    layer_bytes = _GPU_LAYER_BYTES if spec.on_gpu else 0
    model_bytes = bytes_per_device((model.layers, model.projection))
    drafter_bytes = bytes_per_device(drafter.weights(model)) if drafter else 0
    # Smaller weights save arithmetic only if the matrix units take them as they are.
    scheme, widened = spec.config.scheme(0, "qkv"), model_bytes
    if scheme and not (scheme.activations and spec.target.has_fp8):
        plain = Decoder(replace(spec.config, schemes=()), Placement(spec.dtype, spec.mesh))
        widened = bytes_per_device((plain.layers, plain.projection))
    step = model_bytes + layer_bytes * spec.config.num_layers
    tokens_per_read = _GPU_TOKENS_PER_READ if spec.on_gpu else _CPU_TOKENS_PER_READ
    return StepCosts(
        per_token=widened / tokens_per_read / step,
        drafting=(drafter_bytes + layer_bytes * _DRAFTING_LAYERS) / step,
        token_buckets=tuple(token_buckets),
    )
