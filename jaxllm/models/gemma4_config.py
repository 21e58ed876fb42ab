"""The settings of Gemma 4, whose layers differ in their heads, their KV and their MLP."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from jaxllm.layers.layer_kv import LayerKV
from jaxllm.layers.moe import MoEConfig
from jaxllm.models.config import ModelConfig, check_heads, split_ropes, with_full_attention_every
from jaxllm.models.model import Model
from jaxllm.models.moe_config import read_moe
from jaxllm.weights.formats.json_file import ConfigSection
from pallas_kernels.experts import Glu

_ROPES = {
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    }
}
_OF_KV = re.compile(r"\.layers\.([0-9]{1,9})\.self_attn\.[kv]_(proj|norm)\.")


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(ModelConfig):
    is_global: tuple[bool, ...]  # for each layer. `max_attention_window` does not change it
    global_kv_heads: int
    global_head_dim: int
    is_global_key_also_value: bool
    first_sharing: int  # from here on, a layer reads the KV of the last earlier one of its kind
    sharing_ffn_size: int  # of those layers
    per_layer_size: int  # of the embedding that each layer gets; 0 if there is none
    pad_token_id: int
    attention_bias: bool
    logit_cap: float | None

    @classmethod
    def read(cls, family: type[Model], hf: ConfigSection) -> Self:
        hf.among("hidden_activation", "gelu_pytorch_tanh", "gelu_new", None)
        hf.among("use_bidirectional_attention", "vision", None)
        hf.forbid("attn_logit_softcapping")
        hf = with_full_attention_every(hf, 6)
        if isinstance(kinds := hf.get("layer_types"), list):  # `transformers` does so too
            hf = hf.with_values(layer_types=[*kinds[:-1], "full_attention"])
        hf = hf.with_values(rope_parameters=hf.get("rope_parameters", _ROPES))
        full, local = split_ropes(hf, 10_000)
        is_global = tuple(not window for window in ModelConfig.from_hf(family, full, 0).windows)

        def count(name: str, most: int) -> int:
            return hf.check.integer(name, hf.get(name, 0), 0, most)

        first_sharing = len(is_global) - count("num_kv_shared_layers", len(is_global))
        if set(is_global[:first_sharing]) != set(is_global):
            wanted = "few enough to leave a layer of each kind its own KV"
            hf.check.refuse("num_kv_shared_layers", wanted, hf.get("num_kv_shared_layers"))
        per_layer_size, vocab_size = (
            count("hidden_size_per_layer_input", 2**20),
            hf.size("vocab_size"),
        )
        if per_layer_size and (rows := hf.size("vocab_size_per_layer_input")) != vocab_size:
            hf.check.refuse("vocab_size_per_layer_input", f"vocab_size, {vocab_size}", rows)
        kv_heads, head_dim = _read_global_heads(hf, is_global)
        cap = "final_logit_softcapping"
        return cls.from_hf(
            family,
            full,
            first_windowed=0,
            is_global=is_global,
            global_kv_heads=kv_heads,
            global_head_dim=head_dim,
            is_global_key_also_value=hf.flag("attention_k_eq_v"),
            first_sharing=first_sharing,
            sharing_ffn_size=hf.size("intermediate_size") * (1 + hf.flag("use_double_wide_mlp")),
            per_layer_size=per_layer_size,
            pad_token_id=count("pad_token_id", vocab_size - 1) if per_layer_size else 0,
            attention_bias=hf.flag("attention_bias"),
            logit_cap=None if hf.get(cap) is None else hf.positive(cap),
            moe=_read_moe(hf) if hf.flag("enable_moe_block") else None,
        ).with_local_rope(local)

    @property
    def layer_kvs(self) -> tuple[LayerKV, ...]:
        shapes = {
            False: (self.num_kv_heads, self.head_dim, False),
            True: (self.global_kv_heads, self.global_head_dim, self.is_global_key_also_value),
        }
        last = {kind: index for index, kind in enumerate(self.is_global[: self.first_sharing])}
        return tuple(
            LayerKV(window, *shapes[kind], None if index < self.first_sharing else last[kind])
            for index, (window, kind) in enumerate(zip(self.windows, self.is_global, strict=True))
        )

    def without_unused[T](self, tensors: Mapping[str, T]) -> dict[str, T]:
        """Published files have K and V for the layers that read another's, too."""

        def is_unused(name: str) -> bool:
            match = _OF_KV.search(name)
            return match is not None and self.first_sharing <= int(match[1]) < self.num_layers

        return super().without_unused({n: t for n, t in tensors.items() if not is_unused(n)})


def _read_moe(hf: ConfigSection) -> MoEConfig:
    sizes, glu = ("num_experts", "moe_intermediate_size"), Glu("gelu_tanh")
    return read_moe(hf, *sizes, top_k="top_k_experts", glu=glu, scales_experts=True)


def _read_global_heads(hf: ConfigSection, is_global: tuple[bool, ...]) -> tuple[int, int]:
    """Returns the global layers' KV heads and head size. Newer files list them for each layer."""
    usual = hf.size("num_key_value_heads"), hf.size("head_dim")
    if "per_layer_config" not in hf.raw:
        name = (
            "num_global_key_value_heads" if hf.flag("attention_k_eq_v") else "num_key_value_heads"
        )
        heads = hf.size(name, usual[0]), hf.size("global_head_dim", 512)
    else:
        name, layers = "per_layer_config", hf.section("per_layer_config")
        found = {str(index): usual for index in range(len(is_global))}
        for key in layers.raw:
            own = layers.section(key)
            if unknown := sorted(own.raw.keys() - {"num_key_value_heads", "head_dim"}):
                layers.check.refuse(key, "free of settings other than those of the heads", unknown)
            sizes = own.size("num_key_value_heads", usual[0]), own.size("head_dim", usual[1])
            found[key.lstrip("0") or "0"] = sizes
        heads = found[str(len(is_global) - 1)]
        if list(found.values()) != [heads if kind else usual for kind in is_global]:
            hf.check.refuse(name, "the same for all global layers, and for no other", layers.raw)
    dim_name = f"head_dim in {name}" if "per_layer_config" in hf.raw else "global_head_dim"
    check_heads(hf.check, name, hf.size("num_attention_heads"), *heads, dim_name)
    return heads
