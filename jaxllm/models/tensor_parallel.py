"""How many devices a model can be sharded over."""

from jaxllm.errors import ConfigError
from jaxllm.models.config import LINEARS, ModelConfig
from jaxllm.quantization.linear import obstacle
from pallas_kernels.target import Target


def check_tensor_parallel_size(config: ModelConfig, size: int, target: Target) -> None:
    if problem := _problem(config, size, target):
        valid = [str(n) for n in range(1, config.num_heads + 1) if not _problem(config, n, target)]
        advice = f"the sizes that work are {', '.join(valid)}" if valid else "no size works"
        raise ConfigError(f"tensor_parallel_size={size}: {problem}; {advice}")


def _problem(config: ModelConfig, size: int, target: Target) -> str | None:
    heads, kv_heads, ffn = config.num_heads, config.num_kv_heads, config.ffn_size
    if heads % size or ffn % size or (kv_heads % size and size % kv_heads):
        return f"it does not divide {heads} query heads, {kv_heads} KV heads and an MLP of {ffn}"
    sharded_inputs = {"out": heads * config.head_dim, "down": ffn}
    for name in LINEARS:
        inputs = (sharded_inputs[name], size) if name in sharded_inputs else (config.hidden_size, 1)
        if (scheme := config.scheme(0, name)) and (problem := obstacle(scheme, *inputs, target)):
            return problem
    return None
