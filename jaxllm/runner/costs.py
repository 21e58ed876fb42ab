"""The cost model by which the scheduler sizes speculative trees. Its unit is a byte read."""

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


def estimate_costs(spec: StepSpec, weights: Weights, token_buckets: list[int]) -> StepCosts:
    model, drafter, _ = weights
    layer_bytes = _GPU_LAYER_BYTES if spec.on_gpu else 0
    model_bytes = weight_bytes_per_step(model)
    drafter_bytes = bytes_per_device(drafter.weights(model)) if drafter else 0
    # Smaller weights save arithmetic only if the tensor cores take them as they are.
    quantized, dequantized_bytes = quantized_linears(model), model_bytes
    if quantized and not (quantized[0].scheme.activations and spec.target.has_fp8):
        dequantized_bytes = weight_bytes_per_step(spec.config.build(spec.placement))
    step = model_bytes + layer_bytes * spec.config.num_layers
    tokens_per_read = _GPU_TOKENS_PER_READ if spec.on_gpu else _CPU_TOKENS_PER_READ
    return StepCosts(
        per_token=dequantized_bytes / tokens_per_read / step,
        drafting=(drafter_bytes + layer_bytes * _DRAFTING_LAYERS) / step,
        token_buckets=tuple(token_buckets),
    )


def weight_bytes_per_step(model: Model) -> int:
    """Counts what each device reads. Of an embedding that is not tied, that is only a few rows."""
    return bytes_per_device((model.layers, model.norm, model.projection))
