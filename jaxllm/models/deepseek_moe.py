"""The experts of DeepSeek's models, which GLM's share: their settings and their names."""

from typing import Any

from jaxllm.models.moe_config import expert_names, read_moe
from jaxllm.weights.formats.json_file import ConfigSection
from jaxllm.weights.weight_map import Buffer

_MLP = "model.layers.{}.mlp"
_SHARED = f"{_MLP}.shared_experts"
MOE_NAMES = {
    **expert_names(f"{_MLP}.experts"),
    "layers.{}.moe.router": f"{_MLP}.gate",
    "layers.{}.moe.choice_bias": Buffer(f"{_MLP}.gate.e_score_correction_bias"),
    "layers.{}.moe.shared_gate_up": (f"{_SHARED}.gate_proj", f"{_SHARED}.up_proj"),
    "layers.{}.moe.shared_down": f"{_SHARED}.down_proj",
}


def read_experts(hf: ConfigSection, is_sigmoid: bool) -> dict[str, Any]:
    """Returns fields of a `ModelConfig`. Only DeepSeek V2 routes by a softmax."""
    hf = hf.with_defaults(n_shared_experts=1, routed_scaling_factor=1, norm_topk_prob=is_sigmoid)
    hf.among("moe_layer_freq", 1, None)
    hf.among("scoring_func", "sigmoid" if is_sigmoid else "softmax", None)
    methods = ("noaux_tc", None) if is_sigmoid else ("greedy", "group_limited_greedy")
    if not is_sigmoid:
        hf.forbid("norm_topk_prob")  # DeepSeek's own code and `transformers` disagree on it
    rule: dict[str, Any] = {
        "is_sigmoid": is_sigmoid,
        "renormalizes": hf.flag("norm_topk_prob"),
        "scale": hf.positive("routed_scaling_factor"),
    }
    if hf.among("topk_method", *methods) != "greedy":
        rule |= {"num_groups": hf.size("n_group", 1), "top_groups": hf.size("topk_group", 1)}

    def count(name: str, default: int = 0) -> int:
        return hf.check.integer(name, hf.get(name, default), 0, 1024)

    moe = read_moe(
        hf,
        "n_routed_experts",
        "moe_intermediate_size",
        rule,
        shared_size=hf.size("moe_intermediate_size") * count("n_shared_experts"),
        has_float32_router=True,
        dense_layers=_dense_layers(hf, count("first_k_dense_replace")),
    )
    drafts = count("num_nextn_predict_layers", count("num_mtp_layers", int(is_sigmoid)))
    return {"moe": moe, "num_draft_layers": drafts}


def _dense_layers(hf: ConfigSection, first_sparse: int) -> tuple[int, ...]:
    count = hf.size("num_hidden_layers")
    if (kinds := hf.get("mlp_layer_types")) is None:
        return tuple(range(min(first_sparse, count)))
    if not isinstance(kinds, list) or len(kinds) != count:
        hf.check.refuse("mlp_layer_types", f"a list of {count} entries", kinds)
    kinds = [hf.check.choice("mlp_layer_types", kind, ("dense", "sparse")) for kind in kinds]
    return tuple(index for index, kind in enumerate(kinds) if kind == "dense")
