"""How `config.json` and checkpoints spell a mixture of experts."""

from typing import Any

from jaxllm.layers.moe import MoEConfig
from jaxllm.weights.formats.json_file import ConfigSection
from jaxllm.weights.weight_map import Buffer, WeightNames
from pallas_kernels.routing import RoutingRule

_MOST_EXPERTS = 4096


def read_moe(
    hf: ConfigSection,
    count: str,
    width: str,
    rule: dict[str, Any] | None = None,
    top_k: str = "num_experts_per_tok",
    **own: Any,
) -> MoEConfig:
    """The strings name settings. `rule` has fields of `RoutingRule`, and `own` of `MoEConfig`."""
    # `transformers` takes either of these for any family, and saves some under the other name.
    count = next(
        (n for n in ("num_local_experts", "num_experts") if n != count and hf.get(n)), count
    )
    num_experts = hf.check.integer(count, hf.get(count), 1, _MOST_EXPERTS)
    routing = RoutingRule(hf.check.integer(top_k, hf.get(top_k), 1, num_experts), **rule or {})
    size, rest = divmod(num_experts, routing.num_groups)
    if rest or (routing.top_groups < routing.num_groups and size <= routing.is_sigmoid):
        hf.check.refuse(
            "n_group", f"a divisor of {num_experts} experts, into groups", routing.num_groups
        )
    if not -(-routing.top_k // size) <= routing.top_groups <= routing.num_groups:
        wanted = f"at most n_group, and enough groups for {routing.top_k} experts"
        hf.check.refuse("topk_group", wanted, routing.top_groups)
    if len(own.get("dense_layers", ())) == hf.size("num_hidden_layers"):
        hf.check.refuse(
            "num_hidden_layers", "more than the dense layers", hf.get("num_hidden_layers")
        )
    return MoEConfig(num_experts=num_experts, ffn_size=hf.size(width), routing=routing, **own)


def expert_names(
    module: str,
    fused: tuple[str, str] | None = None,
    separate: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> WeightNames:
    """Names the experts that lie in this `module`, both fused and separate."""
    gate_up, down = fused or (Buffer(f"{module}.gate_up_proj"), Buffer(f"{module}.down_proj"))
    *halves, last = (f"{module}.*.{name}" for name in separate)
    return {"layers.{}.moe.gate_up": (gate_up, *halves), "layers.{}.moe.down": (down, last)}
