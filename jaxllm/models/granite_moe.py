"""Granite with experts."""

from dataclasses import replace

from jaxllm.models.granite import Granite, GraniteConfig
from jaxllm.models.moe_config import expert_names, read_moe
from jaxllm.weights.formats.json_file import ConfigSection

_MOE = "model.layers.{}.block_sparse_moe"


class GraniteMoe(Granite):
    architectures = ("GraniteMoeForCausalLM",)
    model_types = ("granitemoe",)
    weight_names = {
        **Granite.weight_names,
        **expert_names(f"{_MOE}.experts", (f"{_MOE}.input_linear", f"{_MOE}.output_linear")),
        "layers.{}.moe.router": f"{_MOE}.router.layer",
    }
    other_names = {  # in `transformers`, once it is loaded
        r"experts\.gate_up_proj$": "input_linear.weight",
        r"experts\.down_proj$": "output_linear.weight",
        r"router\.(?!layer)": "router.layer.",
    }

    @classmethod
    def read_config(cls, hf: ConfigSection) -> GraniteConfig:
        hf = hf.with_defaults(num_local_experts=8, num_experts_per_tok=2)
        moe = read_moe(hf, "num_local_experts", "intermediate_size")
        return replace(super().read_config(hf), moe=moe)
