"""Tiny checkpoints with seeded weights. NumPy only: the recording script imports this too."""

import json
import re
import shutil
import zlib

import numpy as np
from safetensors.numpy import load_file, save_file

BASE = {
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "eos_token_id": None,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# The recorded prompts have 3 and 150 tokens, so the first passes this length as it is continued.
LONGROPE = {
    "original_max_position_embeddings": 16,
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1.0, 1.2, 1.5, 1.5, 2.0, 2.5],
        "long_factor": [1.5, 3.0, 5.0, 9.0, 12.0, 20.0],
    },
}
GEMMA = {
    "tie_word_embeddings": True,
    "head_dim": 16,
    "query_pre_attn_scalar": 24,
    "sliding_window": 12,
    "final_logit_softcapping": 4.0,
}
GEMMA4 = {
    "model_type": "gemma4_text",
    "tie_word_embeddings": False,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 12,
    "final_logit_softcapping": 4.0,
    "hidden_size_per_layer_input": 0,
}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
DEEPSEEK = {
    "num_key_value_heads": 8,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
MOE_VARIANTS = {
    "qwen3 moe": {
        "model_type": "qwen3_moe",
        "head_dim": 16,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
    "qwen3 moe, dense layers": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 4,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
    },
    "mixtral": {
        "model_type": "mixtral",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 20,
    },
    "granite moe": {
        "model_type": "granitemoe",
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "embedding_multiplier": 6.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.125,
        "logits_scaling": 0.4,
    },
    "gemma4 moe": {
        **GEMMA4,
        "layer_types": [LOCAL, GLOBAL],
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gpt-oss": {
        "model_type": "gpt_oss",
        "head_dim": 16,
        "intermediate_size": 64,
        "attention_bias": True,
        "sliding_window": 12,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
        "rope_scaling": YARN | {"truncate": False},
    },
    "glm4 moe": {
        "model_type": "glm4_moe",
        "head_dim": 16,
        "attention_bias": True,
        "use_qk_norm": True,
        "moe_intermediate_size": 32,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "first_k_dense_replace": 1,
    },
    "deepseek v2": {
        **DEEPSEEK,
        "model_type": "deepseek_v2",
        "topk_method": "group_limited_greedy",
        "q_lora_rank": None,
        "n_shared_experts": 2,
        "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek v3": {
        **DEEPSEEK,
        "model_type": "deepseek_v3",
        "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "glm4 moe lite": {
        **DEEPSEEK,
        "model_type": "glm4_moe_lite",
        "attention_bias": True,
        "rope_interleave": False,
        "mlp_layer_types": ["sparse", "dense", "sparse"],
        "n_group": 1,
        "topk_group": 1,
    },
}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "tie_word_embeddings": False,
}
_SHARED_EXPERT = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
HYBRID_VARIANTS = {
    "qwen3.5": _HYBRID
    | {
        "model_type": "qwen3_5_text",
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.5,
            "mrope_section": [2, 1, 1],
            "mrope_interleaved": True,
        },
    },
    "qwen3.5 moe": _HYBRID
    | _SHARED_EXPERT
    | {
        "model_type": "qwen3_5_moe_text",
        "linear_value_head_dim": 12,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
    },
    "qwen3 next": _HYBRID
    | _SHARED_EXPERT
    | {
        "model_type": "qwen3_next",
        "layer_types": None,
        "full_attention_interval": 2,
        "mlp_only_layers": [1],
        "linear_conv_kernel_dim": 3,
        "linear_key_head_dim": 16,
        "attention_bias": True,
    },
}
VARIANTS = (
    MOE_VARIANTS
    | HYBRID_VARIANTS
    | {
        "llama": {},
        "vicuna": {"num_key_value_heads": None, "vocab_size": 321},
        "tied, ratio 3": {
            "tie_word_embeddings": True,
            "num_attention_heads": 6,
            "hidden_size": 48,
            "rope_theta": 100000,
        },
        "attention bias": {"attention_bias": True},
        "mlp bias": {"mlp_bias": True, "head_dim": 32},
        "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
        "llama3": {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, "rope_theta": 500000.0},
        "yarn": {"rope_parameters": {**YARN, "rope_theta": 10000.0}, "head_dim": 32},
        "yarn options": {
            "head_dim": 32,
            "rope_scaling": YARN
            | {
                "beta_fast": 8,
                "beta_slow": 2,
                "truncate": False,
                "mscale": 2,
                "mscale_all_dim": 0.5,
            },
        },
        "yarn amplitude": {"rope_scaling": YARN | {"attention_factor": 0.8}},
        "mistral": {"model_type": "mistral", "sliding_window": 20},
        "mistral, no window": {"model_type": "mistral", "sliding_window": None},
        "qwen2, ratio 7": {
            "model_type": "qwen2",
            "num_attention_heads": 7,
            "num_key_value_heads": 1,
            "hidden_size": 56,
            "sliding_window": 8,
        },
        "qwen2 window": {
            "model_type": "qwen2",
            "use_sliding_window": True,
            "sliding_window": 12,
            "max_window_layers": 1,
        },
        "qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
        "qwen3 bias": {"model_type": "qwen3", "attention_bias": True},
        "gemma2": {
            "model_type": "gemma2",
            **GEMMA,
            "attn_logit_softcapping": 2.0,
            "tie_word_embeddings": False,
        },
        "gemma3": {
            "model_type": "gemma3_text",
            **GEMMA,
            "sliding_window_pattern": 2,
            "rope_local_base_freq": 500.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        # Its global layers are half as wide as the others, so they lie side by side in the pool.
        "gemma4": {
            **GEMMA4,
            "num_hidden_layers": 4,
            "layer_types": [LOCAL, GLOBAL] * 2,
            "num_key_value_heads": 4,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
        },
        "gemma4 E": {
            **GEMMA4,
            "num_hidden_layers": 5,
            "layer_types": [LOCAL, LOCAL, GLOBAL, LOCAL, GLOBAL],
            "num_key_value_heads": 1,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size": 321,
            "vocab_size_per_layer_input": 321,
        },
        "gemma4 unified": {
            **GEMMA4,
            "model_type": "gemma4_unified_text",
            "tie_word_embeddings": True,
            "attention_bias": True,
            "per_layer_config": {"1": {"head_dim": 16}},
        },
        "granite": {
            "model_type": "granite",
            "attention_bias": True,
            "embedding_multiplier": 6.0,
            "residual_multiplier": 0.22,
            "attention_multiplier": 0.125,
            "logits_scaling": 0.4,
        },
        "ministral3": {
            "model_type": "ministral3",
            "head_dim": 16,
            "rope_parameters": YARN
            | {
                "rope_theta": 1e4,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.4,
            },
        },
        "olmo2": {"model_type": "olmo2", "attention_bias": True},
        "olmo3": {
            "model_type": "olmo3",
            "sliding_window": 12,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_scaling": YARN,
        },
        "phi3 window": {"model_type": "phi3", "sliding_window": 20, "pad_token_id": None},
        "phi4 mini": {
            "model_type": "phi3",
            "num_attention_heads": 4,
            "partial_rotary_factor": 0.75,
            "tie_word_embeddings": True,
            "pad_token_id": None,
            **LONGROPE,
        },
        "smollm3": {
            "model_type": "smollm3",
            "no_rope_layer_interval": 2,
            "tie_word_embeddings": True,
            "pad_token_id": None,
        },
    }
)
ONE_A_FAMILY = [
    "llama3",
    "mistral",
    "qwen2, ratio 7",
    "qwen3 bias",
    "gemma2",
    "gemma3",
    "gemma4",
    "gemma4 E",
    "granite",
    "ministral3",
    "olmo2",
    "olmo3",
    "phi4 mini",
    "smollm3",
    *HYBRID_VARIANTS,
    *(name for name in MOE_VARIANTS if name != "qwen3 moe, dense layers"),
]
ONES = ("norm.weight", "norm_1.weight", "norm_2.weight", "scalar", "scale")  # lie around 1
# Smaller ones, whose quantised experts are recorded whole.
_FEW_EXPERTS = {"num_hidden_layers": 1, "num_experts_per_tok": 2}
_BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 32]}
_QWEN = VARIANTS["qwen3 moe"] | _FEW_EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32}
QUANTIZED_EXPERTS = {
    "mxfp4": (
        VARIANTS["gpt-oss"] | _FEW_EXPERTS | {"num_local_experts": 4},
        {"quant_method": "mxfp4"},
    ),
    "fp8 separate": (_QWEN, _BLOCK_FP8),
    "fp8 fused": (_QWEN, _BLOCK_FP8),
}
# The model in the recorded torch.save files.
MICRO = {"vocab_size": 24, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}


def gemma4_shapes(config):
    count, hidden = config["num_hidden_layers"], config["hidden_size"]
    size = config["hidden_size_per_layer_input"]
    shapes, first_sharing = {}, count - config.get("num_kv_shared_layers", 0)
    for layer, kind in enumerate(config.get("layer_types", [LOCAL, GLOBAL])):
        own, absent = config | {"model_type": "gemma3_text", "num_hidden_layers": 1}, ()
        if kind == GLOBAL:
            own["head_dim"] = config["global_head_dim"]
            if config.get("attention_k_eq_v"):
                own["num_key_value_heads"], absent = (
                    config["num_global_key_value_heads"],
                    ["v_proj"],
                )
        if layer >= first_sharing:
            own["intermediate_size"] *= 1 + config["use_double_wide_mlp"]
            absent = "k_proj", "v_proj", "k_norm"
        found = {n: s for n, s in dense_shapes(own).items() if n.split(".")[-2] not in absent}
        found["model.layers.0.layer_scalar"] = (1,)
        if size:
            found["model.layers.0.per_layer_input_gate.weight"] = size, hidden
            found["model.layers.0.per_layer_projection.weight"] = hidden, size
            found["model.layers.0.post_per_layer_input_norm.weight"] = (hidden,)
        shapes |= {name.replace(".0.", f".{layer}."): shape for name, shape in found.items()}
    if size:
        shapes["model.embed_tokens_per_layer.weight"] = config["vocab_size"], count * size
        shapes["model.per_layer_model_projection.weight"] = count * size, hidden
        shapes["model.per_layer_projection_norm.weight"] = (size,)
    return shapes


def has_experts(config, layer):
    if kinds := config.get("mlp_layer_types"):
        return kinds[layer] == "sparse"
    is_dense = layer in config.get("mlp_only_layers", ()) or layer < config.get(
        "first_k_dense_replace", 0
    )
    return not is_dense and (layer + 1) % config.get("decoder_sparse_step", 1) == 0


def moe_shapes(config, count):
    """One layer's experts and router, as the family's published files have them."""
    hidden, family = config["hidden_size"], config["model_type"]
    width = config.get("moe_intermediate_size", config["intermediate_size"])
    gate_up, down, router = (count, 2 * width, hidden), (count, hidden, width), (count, hidden)
    if family == "granitemoe":
        shapes = {"input_linear": gate_up, "output_linear": down, "router.layer": router}
        return {f"block_sparse_moe.{name}.weight": shape for name, shape in shapes.items()}
    if family == "gemma4_text":
        norms = "pre_feedforward_layernorm_2", *(f"post_feedforward_layernorm_{i}" for i in "12")
        return {f"{name}.weight": (hidden,) for name in norms} | {
            "experts.gate_up_proj": gate_up,
            "experts.down_proj": down,
            "router.proj.weight": router,
            "router.scale": (hidden,),
            "router.per_expert_scale": (count,),
        }
    if family == "gpt_oss":
        return {
            "mlp.experts.gate_up_proj": (count, hidden, 2 * width),
            "mlp.experts.gate_up_proj_bias": gate_up[:2],
            "mlp.experts.down_proj": (count, width, hidden),
            "mlp.experts.down_proj_bias": down[:2],
            "mlp.router.weight": router,
            "mlp.router.bias": (count,),
            "self_attn.sinks": (config["num_attention_heads"],),
        }
    module, names = "mlp", ("gate_proj", "up_proj", "down_proj")
    if family == "mixtral":
        module, names = "block_sparse_moe", ("w1", "w3", "w2")
    mlps = {f"experts.{expert}": width for expert in range(count)}
    if shared := config.get("n_shared_experts"):
        mlps["shared_experts"] = shared * width
    shapes = {f"{module}.gate.weight": router}
    if size := config.get("shared_expert_intermediate_size"):
        mlps["shared_expert"], shapes["mlp.shared_expert_gate.weight"] = size, (1, hidden)
    if shared and family != "deepseek_v2":
        shapes["mlp.gate.e_score_correction_bias"] = (count,)
    for mlp, size in mlps.items():
        for name, shape in zip(
            names, [(size, hidden), (size, hidden), (hidden, size)], strict=True
        ):
            shapes[f"{module}.{mlp}.{name}.weight"] = shape
    return shapes


def latent_shapes(config):
    hidden, heads, latent = (
        config[n] for n in ("hidden_size", "num_attention_heads", "kv_lora_rank")
    )
    plain, rope, value = (config[f"{n}_head_dim"] for n in ("qk_nope", "qk_rope", "v"))
    shapes = {
        "kv_a_proj_with_mqa.weight": (latent + rope, hidden),
        "kv_a_layernorm.weight": (latent,),
        "kv_b_proj.weight": (heads * (plain + value), latent),
        "o_proj.weight": (hidden, heads * value),
    }
    if rank := config["q_lora_rank"]:
        shapes["q_a_proj.weight"], shapes["q_a_layernorm.weight"] = (rank, hidden), (rank,)
    shapes["q_b_proj.weight" if rank else "q_proj.weight"] = heads * (plain + rope), rank or hidden
    if config.get("attention_bias"):
        shapes |= {
            f"{n}.bias": shapes[f"{n}.weight"][:1]
            for n in ("q_a_proj", "kv_a_proj_with_mqa", "o_proj")
        }
    return {f"self_attn.{name}": shape for name, shape in shapes.items()}


def hybrid_shapes(config, layer):
    hidden, heads, size = (config[n] for n in ("hidden_size", "num_attention_heads", "head_dim"))
    if layer == 1:
        shapes = {
            "q_proj.weight": (2 * heads * size, hidden),
            "q_norm.weight": (size,),
            "k_norm.weight": (size,),
        }
        shapes |= {"q_proj.bias": (2 * heads * size,)} if config.get("attention_bias") else {}
        return {f"self_attn.{name}": shape for name, shape in shapes.items()}
    heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
    outputs = {"qkv": channels, "z": heads * size, "b": heads, "a": heads}
    if config["model_type"] == "qwen3_next":
        outputs = {"qkvz": channels + heads * size, "ba": 2 * heads}
    shapes = {f"in_proj_{name}.weight": (count, hidden) for name, count in outputs.items()} | {
        "conv1d.weight": (channels, 1, config.get("linear_conv_kernel_dim", 4)),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (size,),
        "out_proj.weight": (hidden, heads * size),
    }
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def tensor_shapes(config):
    shapes = dense_shapes(config)
    count = sum(config.get(n, 0) for n in ("num_experts", "num_local_experts", "n_routed_experts"))
    for layer in range(config["num_hidden_layers"]):
        prefix, own, replaced = f"model.layers.{layer}.", {}, []
        if count and has_experts(config, layer):
            own, replaced = (
                moe_shapes(config, count),
                [] if "enable_moe_block" in config else ["mlp."],
            )
        if "kv_lora_rank" in config:
            own, replaced = own | latent_shapes(config), [*replaced, "self_attn."]
        if "linear_num_key_heads" in config:
            own, replaced = (
                own | hybrid_shapes(config, layer),
                replaced + ["self_attn."] * (layer != 1),
            )
        replaced += ["self_attn.o_proj.bias"] * (config["model_type"] == "glm4_moe")
        gone = tuple(prefix + name for name in replaced)
        shapes = {name: shape for name, shape in shapes.items() if not name.startswith(gone)}
        shapes |= {prefix + name: shape for name, shape in own.items()}
    return shapes


def dense_shapes(config):
    if config["model_type"].startswith("gemma4"):
        return gemma4_shapes(config)
    hidden, ffn, family = config["hidden_size"], config["intermediate_size"], config["model_type"]
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim", 128 if family == "qwen3" else hidden // heads)
    q, kv = heads * head_dim, (config["num_key_value_heads"] or heads) * head_dim
    qkv_bias = config.get("attention_bias") or family == "qwen2"
    linears = {
        "self_attn.q_proj": (q, hidden, qkv_bias),
        "self_attn.k_proj": (kv, hidden, qkv_bias),
        "self_attn.v_proj": (kv, hidden, qkv_bias),
        "self_attn.o_proj": (hidden, q, config.get("attention_bias")),
        "mlp.gate_proj": (ffn, hidden, config.get("mlp_bias")),
        "mlp.up_proj": (ffn, hidden, config.get("mlp_bias")),
        "mlp.down_proj": (hidden, ffn, config.get("mlp_bias")),
    }
    if family == "phi3":
        linears = {name: linears[name] for name in ("self_attn.o_proj", "mlp.down_proj")}
        linears["self_attn.qkv_proj"] = q + 2 * kv, hidden, False
        linears["mlp.gate_up_proj"] = 2 * ffn, hidden, False
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if family.startswith("gemma"):
        norms |= {"pre_feedforward_layernorm": hidden, "post_feedforward_layernorm": hidden}
    if family.startswith("olmo"):
        norms = {"post_attention_layernorm": hidden, "post_feedforward_layernorm": hidden}
        norms |= {"self_attn.q_norm": q, "self_attn.k_norm": kv}
    if family in ("qwen3", "qwen3_moe", "gemma3_text") or config.get("use_qk_norm"):
        norms |= {"self_attn.q_norm": head_dim, "self_attn.k_norm": head_dim}

    table = config["vocab_size"], hidden
    shapes = {"model.embed_tokens.weight": table, "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = table
    for layer in range(config["num_hidden_layers"]):
        for name, (outputs, inputs, bias) in linears.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = outputs, inputs
            if bias:
                shapes[f"model.layers.{layer}.{name}.bias"] = (outputs,)
        shapes |= {f"model.layers.{layer}.{name}.weight": (size,) for name, size in norms.items()}
    return shapes


def make_tensors(config):
    """Large enough that attention is sharp, so that a wrong position or mask shows."""
    tensors, gain = {}, config["model_type"] not in ("gemma2", "gemma3_text")  # stored less one
    for name, shape in tensor_shapes(config).items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        scale = 1.5 / shape[-1] ** 0.5 if len(shape) > 1 else 0.3
        is_hybrid = "linear_num_key_heads" in config  # these store most gains less one too
        values = noise * scale + ("linear_attn" in name if is_hybrid else gain) * name.endswith(
            ONES
        )
        if name.endswith("A_log"):  # some heads remember hundreds of tokens
            values += np.linspace(-6, 0, len(values))
        values *= 8 if name.endswith(("sinks", "router.scale")) else 1
        if "global_head_dim" in config and name.endswith("q_norm.weight"):
            values /= (config["head_dim"] / 2) ** 0.5  # Gemma 4 does not scale its scores
        tensors[name] = values.astype(np.float32)
    return tensors


def with_fused_experts(tensors):
    """Returns the tensors with their experts as `transformers` holds them in memory."""
    fused = {name: t for name, t in tensors.items() if not re.search(r"\.experts\.\d", name)}
    for module in {
        name.split(".0.gate_proj")[0] for name in tensors if "experts.0.gate_proj" in name
    }:
        count = len(tensors[module.replace("experts", "gate.weight")])
        gate, up, down = (
            np.stack([tensors[f"{module}.{expert}.{name}_proj.weight"] for expert in range(count)])
            for name in ("gate", "up", "down")
        )
        fused |= {f"{module}.gate_up_proj": np.hstack([gate, up]), f"{module}.down_proj": down}
    return fused


def write_config(folder, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(BASE | changes))
    return folder


def write_model(folder, *, calm=False, **changes):
    """In a `calm` model the newest token matters most, so drafters can guess what follows."""
    tensors = make_tensors(BASE | changes)
    if calm:
        tensors["model.embed_tokens.weight"] *= 40
        tensors["lm_head.weight"] *= 5
    write_config(folder, **changes)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def changed(tensors):
    """As after much training: each tensor's values in another order."""
    return {name: np.roll(tensor, 5) for name, tensor in tensors.items()}


def write_changed(folder, new_folder):
    shutil.copytree(folder, new_folder, dirs_exist_ok=True)
    save_file(changed(load_file(folder / "model.safetensors")), new_folder / "model.safetensors")
    return new_folder
