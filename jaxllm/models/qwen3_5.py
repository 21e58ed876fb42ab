"""Qwen3.5 and its successors, and Qwen3-Next. Most layers are Gated DeltaNet, and the others have
attention with a gate on each head's output."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxllm.layers.context import Context, QKNorm
from jaxllm.layers.delta_net import DeltaNetConfig, GatedDeltaNet
from jaxllm.layers.lazy import Activation
from jaxllm.layers.linear import QKVParallelLinear, RowParallelLinear
from jaxllm.layers.moe import MoEConfig
from jaxllm.layers.norm import ZeroCenteredRMSNorm
from jaxllm.layers.rope import Rotation
from jaxllm.layers.sharding import Placement
from jaxllm.models.llama import Llama, LlamaConfig, LlamaLayer
from jaxllm.models.moe_config import read_moe
from jaxllm.models.qwen3_moe import Qwen3Moe, read_qwen_moe
from jaxllm.models.qwen3_vl import read_with_mrope
from jaxllm.weights.formats.json_file import ConfigSection
from jaxllm.weights.weight_map import Buffer

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MOE_DEFAULTS = {
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_MIXER, _SHARED = "model.layers.{}.linear_attn", "model.layers.{}.mlp.shared_expert"
_LARGEST_HEAD = 256  # a program holds whole rows of a state in registers


class Qwen35Layer(LlamaLayer):
    norm_class = ZeroCenteredRMSNorm

    def build_attention(self, config: LlamaConfig, placement: Placement) -> None:
        hidden, heads, size = config.hidden_size, config.num_heads, config.head_dim
        if config.recurrent:
            self.delta_net = GatedDeltaNet(hidden, config.recurrent, config.norm_eps, placement)
            return
        # Each head has a query and then a gate.
        self.qkv = QKVParallelLinear(
            hidden, 2 * heads, config.num_kv_heads, size, config.qkv_bias, placement
        )
        self.q_norm = self.norm_class(size, config.norm_eps, placement)
        self.k_norm = self.norm_class(size, config.norm_eps, placement)
        self.out = RowParallelLinear(heads * size, hidden, config.out_bias, placement)

    def attention(self, x: Activation, rotation: Rotation, ctx: Context) -> Activation:
        if hasattr(self, "delta_net"):
            return self.delta_net(x, ctx)
        fused = jnp.asarray(self.qkv(x, ctx))
        qkv = jnp.concatenate([fused[..., :-2:2, :], fused[..., -2:, :]], axis=-2)
        qk_norm = QKNorm(self.q_norm.operands, self.k_norm.operands)
        attended = ctx.attention(qkv, rotation, qk_norm=qk_norm)
        return self.out(
            attended * jax.nn.sigmoid(fused[..., 1:-2:2, :]).reshape(attended.shape), ctx
        )


class Qwen35(Llama):
    architectures = ("Qwen3_5ForCausalLM",)
    model_types = ("qwen3_5_text",)
    layer_class = Qwen35Layer
    has_partial_rope, has_equal_layers = True, False
    ignored_tensors = ("mtp.*",)
    weight_names = {
        **Qwen3Moe.weight_names,
        "layers.{}.delta_net.qkv": f"{_MIXER}.in_proj_qkv",
        "layers.{}.delta_net.z": f"{_MIXER}.in_proj_z",
        "layers.{}.delta_net.gates": (f"{_MIXER}.in_proj_b", f"{_MIXER}.in_proj_a"),
        "layers.{}.delta_net.qkvz": f"{_MIXER}.in_proj_qkvz",
        "layers.{}.delta_net.fused_gates": f"{_MIXER}.in_proj_ba",
        "layers.{}.delta_net.conv": f"{_MIXER}.conv1d",
        "layers.{}.delta_net.log_rate": Buffer(f"{_MIXER}.A_log"),
        "layers.{}.delta_net.step_bias": Buffer(f"{_MIXER}.dt_bias"),
        "layers.{}.delta_net.norm": f"{_MIXER}.norm",
        "layers.{}.delta_net.out": f"{_MIXER}.out_proj",
        "layers.{}.moe.shared_gate_up": (f"{_SHARED}.gate_proj", f"{_SHARED}.up_proj"),
        "layers.{}.moe.shared_down": f"{_SHARED}.down_proj",
        "layers.{}.moe.shared_gate": f"{_SHARED}_gate",
    }

    @classmethod
    def read_config(cls, hf: ConfigSection) -> LlamaConfig:
        return cls._read(hf)

    @classmethod
    def _read(cls, hf: ConfigSection, moe: MoEConfig | None = None, **own: Any) -> LlamaConfig:
        hf = hf.with_defaults(**_DEFAULTS)
        hf.among("attn_output_gate", True, None)
        if moe:
            shared = hf.size("shared_expert_intermediate_size")
            moe = replace(moe, shared_size=shared, gates_shared=True)
        return read_with_mrope(cls, hf, [11, 11, 10], moe=moe, recurrent=_read_delta_net(hf, **own))


class Qwen35Moe(Qwen35):
    architectures = ("Qwen3_5MoeForCausalLM",)
    model_types = ("qwen3_5_moe_text",)

    @classmethod
    def read_config(cls, hf: ConfigSection) -> LlamaConfig:
        hf = hf.with_defaults(**_MOE_DEFAULTS, num_experts=256, num_experts_per_tok=8)
        hf = hf.with_values(intermediate_size=hf.get("shared_expert_intermediate_size"))
        return cls._read(hf, read_moe(hf, "num_experts", "moe_intermediate_size"))


class Qwen3Next(Qwen35):
    architectures = ("Qwen3NextForCausalLM",)
    model_types = ("qwen3_next",)

    @classmethod
    def read_config(cls, hf: ConfigSection) -> LlamaConfig:
        own = {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}
        hf = hf.with_defaults(**_MOE_DEFAULTS, **own)
        return cls._read(hf, read_qwen_moe(hf), is_fused_by_head=True)


def _read_delta_net(hf: ConfigSection, **own: Any) -> DeltaNetConfig:
    count, period = hf.size("num_hidden_layers"), hf.size("full_attention_interval", 4)
    usual = ["linear_attention" if (i + 1) % period else "full_attention" for i in range(count)]
    kinds, both = hf.get("layer_types", usual), {"linear_attention", "full_attention"}
    if not isinstance(kinds, list) or len(kinds) != count or set(map(str, kinds)) != both:
        wanted = f"a list of {count} entries, with both linear_attention and full_attention"
        hf.check.refuse("layer_types", wanted, kinds)
    key_heads, value_heads = hf.size("linear_num_key_heads"), hf.size("linear_num_value_heads")
    if value_heads % key_heads:
        hf.check.refuse("linear_num_key_heads", f"a divisor of {value_heads} heads", key_heads)

    def size(name: str, least: int, most: int) -> int:
        return hf.check.integer(name, hf.get(name), least, most)

    return DeltaNetConfig(
        layers=tuple(i for i, kind in enumerate(kinds) if kind == "linear_attention"),
        num_key_heads=key_heads,
        group=value_heads // key_heads,
        key_size=size("linear_key_head_dim", 1, _LARGEST_HEAD),
        value_size=size("linear_value_head_dim", 1, _LARGEST_HEAD),
        conv_size=size("linear_conv_kernel_dim", 2, 16),
        **own,
    )
