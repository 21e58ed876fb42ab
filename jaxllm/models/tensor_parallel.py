"""Checks how many devices a model can be sharded over."""

from jaxllm.errors import ConfigError
from jaxllm.layers.sharding import SHAPES_ONLY
from jaxllm.models.config import ModelConfig
from jaxllm.quantization.config import Scheme
from jaxllm.quantization.linear import linears_to_quantize, obstacle
from pallas_kernels.target import Target


def check_tensor_parallel_size(
    config: ModelConfig, scheme: Scheme | None, size: int, target: Target
) -> None:
    heads, ffn = config.num_heads, config.ffn_size
    kv_heads = dict.fromkeys(kv.num_heads for kv in config.layer_kvs if kv)
    weight_map = config.build_sample(SHAPES_ONLY).weight_map()
    linears = linears_to_quantize(weight_map, scheme).values() if scheme else ()
    sizes = {}  # that must divide too, in words
    if (moe := config.moe) and config.is_expert_parallel:
        sizes[f"{moe.num_experts} experts"] = moe.num_experts
    elif moe:
        sizes[f"experts of width {moe.ffn_size}"] = moe.ffn_size
    if moe and moe.shared_size:
        sizes[f"shared experts of width {moe.shared_size}"] = moe.shared_size
    if recurrent := config.recurrent:
        sizes[f"{recurrent.num_key_heads} key heads of DeltaNet"] = recurrent.num_key_heads

    def problem_at(n: int) -> str | None:
        if heads % n or ffn % n or any(own % n and n % own for own in kv_heads):
            counts = " or ".join(map(str, kv_heads))
            return f"it does not divide {heads} query heads, {counts} KV heads and an MLP of {ffn}"
        if odd := [words for words, count in sizes.items() if count % n]:
            return f"it does not divide {odd[0]}"
        shards = ((linear, n if linear.is_row_parallel else 1) for linear in linears)
        return next(filter(None, (obstacle(scheme, *s, target) for s in shards if scheme)), None)

    if problem := problem_at(size):
        valid = [str(n) for n in range(1, heads + 1) if not problem_at(n)]
        advice = f"the sizes that work are {', '.join(valid)}" if valid else "no size works"
        if moe and not config.is_expert_parallel and "enable_expert_parallel" not in problem:
            advice += ", and enable_expert_parallel may allow others"
        raise ConfigError(f"tensor_parallel_size={size}: {problem}; {advice}")
