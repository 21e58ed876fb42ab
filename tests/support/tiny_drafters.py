"""Tiny drafters in their published layouts. NumPy only: the recording script imports this too.

A drafter's own embedding and output head differ from the target's, so that borrowing them shows.
"""

import json
import zlib

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.tiny_models import BASE, VARIANTS, tensor_shapes, write_model

# Of many tried, one after which no target keeps repeating a token or comes near a tie.
PROMPT = [0, 3, 2, 2, 10, 10, 5, 2, 3, 7, 11, 2, 3, 3, 5, 3, 1, 1, 7, 9, 0]
# A path holds ranks: (1, 0) is the second most likely draft, then the most likely one after it.
PATHS = [(), (0,), (1,), (0, 0), (1, 0)]
# No drafter has this base for RoPE.
TARGET = {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 8, "rope_theta": 50000.0}
HIDDEN, MARKOV_RANK = BASE["hidden_size"], 16

_LLAMA = BASE | {
    "num_hidden_layers": 1,
    "intermediate_size": 80,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
}
_LAYER = _LLAMA | {"attention_bias": False, "attention_dropout": 0.0, "head_dim": 8}
_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}}
_QWEN = _LAYER | {
    "model_type": "qwen3",
    "layer_types": ["full_attention"],
    "sliding_window": None,
    "use_sliding_window": False,
}
_TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
_DSPARK_HEADS = {
    "markov_rank": MARKOV_RANK,
    "markov_head_type": "vanilla",
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}
_SPECULATORS_EAGLE = {
    "architectures": ["Eagle3DraftModel"],
    "speculators_model_type": "eagle3",
    "transformer_layer_config": _LAYER | _ROPE | {"mlp_bias": False},
    "eagle_aux_hidden_state_layer_ids": [1, 3, 6],
    "norm_before_residual": True,
    "norm_before_fc": False,
    "fc_norm": False,
    "norm_output": False,
    "embed_requires_grad": False,
}
_QWEN_MTP = {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}

# `config` lacks what depends on the vocabulary's size; with "mtp" it is the target's. `taps` are
# the target's layers whose inputs the drafter reads, in order, however `config` numbers them.
# A `reduced` drafter predicts two thirds of the vocabulary.
DRAFTERS = {
    "dflash": {
        "method": "dflash",
        "layout": "z-lab",
        "taps": [2, 4, 7],
        "config": _QWEN
        | _TWO_LAYERS
        | {
            "architectures": ["DFlashDraftModel"],
            "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
            "rope_theta": 1000.0,
            "rope_scaling": None,
            "block_size": 4,
            "num_target_layers": 8,
            "dflash_config": {"target_layer_ids": [1, 3, 6]},
        },
    },
    "dspark": {
        "method": "dspark",
        "layout": "deepspec",
        "taps": [0, 3, 6],
        "config": _QWEN
        | _TWO_LAYERS
        | _ROPE
        | _DSPARK_HEADS
        | {
            "architectures": ["Qwen3DSparkModel"],
            "block_size": 3,
            "num_anchors": 512,
            "num_target_layers": 8,
            "target_layer_ids": [-1, 2, 5],
        },
    },
    "dflash-speculators": {
        "method": "dflash",
        "layout": "speculators",
        "taps": [1, 4, 6],
        "reduced": True,
        "config": {
            "architectures": ["DFlashDraftModel"],
            "speculators_model_type": "dflash",
            "transformer_layer_config": _QWEN
            | _TWO_LAYERS
            | _ROPE
            | {
                "head_dim": 16,
                "layer_types": ["sliding_attention", "full_attention"],
                "sliding_window": 8,
                "use_sliding_window": True,
            },
            "aux_hidden_state_layer_ids": [1, 4, 6],
            "block_size": 4,
            "sample_from_anchor": False,
            "sliding_window_non_causal": False,
        },
    },
    "dspark-speculators": {
        "method": "dspark",
        "layout": "speculators",
        "taps": [3, 7],
        "reduced": True,
        "config": _DSPARK_HEADS
        | {
            "architectures": ["DSparkDraftModel"],
            "speculators_model_type": "dspark",
            "transformer_layer_config": _QWEN | _TWO_LAYERS | _ROPE,
            "aux_hidden_state_layer_ids": [3, 7],
            "block_size": 3,
            "sample_from_anchor": True,
            "sliding_window_non_causal": False,
        },
    },
    "eagle3": {
        "method": "eagle3",
        "layout": "safeailab",
        "taps": [2, 4, 5],
        "reduced": True,
        "config": _LLAMA | {"architectures": ["LlamaForCausalLM"], "pad_token_id": 0},
    },
    "eagle3-speculators": {
        "method": "eagle3",
        "layout": "speculators",
        "taps": [1, 3, 6],
        "reduced": True,
        "config": _SPECULATORS_EAGLE,
    },
    "eagle3-speculators-norm-before-fc": {
        "method": "eagle3",
        "layout": "speculators",
        "taps": [1, 3, 6],
        "reduced": True,
        "config": _SPECULATORS_EAGLE | {"norm_before_fc": True, "norm_before_residual": False},
    },
    "eagle3-speculators-fc-norm": {
        "method": "eagle3",
        "layout": "speculators",
        "taps": [1, 3, 6],
        "config": _SPECULATORS_EAGLE
        | {"transformer_layer_config": _QWEN | _ROPE, "fc_norm": True, "norm_output": True},
    },
    "eagle3-deepspec": {
        "method": "eagle3",
        "layout": "deepspec",
        "taps": [1, 2, 4, 6, 7],
        "config": _QWEN
        | _ROPE
        | {
            "architectures": ["Qwen3Eagle3Model"],
            "head_dim": 16,
            "num_target_layers": 8,
            "target_layer_ids": [0, 1, 3, 5, 6],
            "draft_num_hidden_layers": 1,
            "ttt_length": 7,
            "step_loss_decay": 0.8,
        },
    },
    "eagle3-modelopt": {
        "method": "eagle3",
        "layout": "modelopt",
        "taps": [1, 3, 6],
        "config": _LAYER
        | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "mlp_bias": False,
            "rope_theta": 1000.0,
            "rope_scaling": _ROPE["rope_parameters"],
            "eagle_config": {
                "eagle_aux_hidden_state_layer_ids": [0, 2, 5],
                "use_aux_hidden_state": True,
                "use_input_layernorm_in_first_layer": True,
                "use_last_layernorm": True,
                "use_mtp_layernorm": False,
                "next_layer_regular": True,
                "parallel_draft_step": 1,
                "parallel_draft_heads_num_layers": 1,
            },
        },
    },
    "mtp-qwen3.5": {
        "method": "mtp",
        "layout": "qwen",
        "config": VARIANTS["qwen3.5"] | _QWEN_MTP | {"architectures": ["Qwen3_5ForCausalLM"]},
    },
    "mtp-qwen3.5-moe": {
        "method": "mtp",
        "layout": "qwen",
        "config": VARIANTS["qwen3.5 moe"]
        | _QWEN_MTP
        | {"architectures": ["Qwen3_5MoeForCausalLM"]},
    },
    "mtp-deepseek-v3": {
        "method": "mtp",
        "layout": "deepseek",
        "config": VARIANTS["deepseek v3"]
        | {"architectures": ["DeepseekV3ForCausalLM"], "num_nextn_predict_layers": 1},
    },
    "mtp-glm4-moe": {
        "method": "mtp",
        "layout": "deepseek",
        "config": VARIANTS["glm4 moe"]
        | {"architectures": ["Glm4MoeForCausalLM"], "num_nextn_predict_layers": 1},
    },
    "plain": {
        "method": "plain",
        "layout": "transformers",
        "config": {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_attention_heads": 4,
            "head_dim": 16,
        },
    },
}


def seeded(shapes, gain=1):
    """Scaled as in `make_tensors`. The norms' weights lie around `gain`."""
    tensors = {}
    for name, shape in shapes.items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        scale = 1.5 / shape[-1] ** 0.5 if len(shape) > 1 else 0.3
        tensors[name] = (noise * scale + gain * ("norm" in name)).astype(np.float32)
    return tensors


def layer_shapes(config, layer, prefix):
    """The shapes of one layer of an ordinary model, under another prefix."""
    old, shapes = f"model.layers.{layer}.", tensor_shapes(config)
    return {name.replace(old, prefix): s for name, s in shapes.items() if name.startswith(old)}


def mtp_tensors(layout, config, target):
    norm, joined = (HIDDEN,), (HIDDEN, 2 * HIDDEN)
    if layout == "qwen":
        shapes = layer_shapes(config, 1, "mtp.layers.0.")  # the one with full attention
        shapes |= {f"mtp.pre_fc_norm_{part}.weight": norm for part in ("embedding", "hidden")}
        return seeded(shapes | {"mtp.fc.weight": joined, "mtp.norm.weight": norm}, gain=0)
    count = config["num_hidden_layers"]
    prefix = f"model.layers.{count}."
    own = {"enorm": norm, "hnorm": norm, "eh_proj": joined, "shared_head.norm": norm}
    shapes = {f"{prefix}{name}.weight": shape for name, shape in own.items()}
    # Published files repeat the two tables, and `transformers` does not read the copies.
    return seeded(shapes | layer_shapes(config, count - 1, prefix)) | {
        f"{prefix}embed_tokens.weight": target["model.embed_tokens.weight"],
        f"{prefix}shared_head.head.weight": target["lm_head.weight"],
    }


def drafter_shapes(drafter, config):
    layout, layers = drafter["layout"], config.get("transformer_layer_config", config)
    vocab, taps = layers["vocab_size"], len(drafter["taps"])
    outputs = config.get("draft_vocab_size", vocab)
    shapes = {"fc.weight": (HIDDEN, taps * HIDDEN), "norm.weight": (HIDDEN,)}
    first = "midlayer." if layout == "safeailab" else "layers.0."
    for layer in range(layers["num_hidden_layers"]):
        shapes |= layer_shapes(layers, layer, f"layers.{layer}." if layer else first)
    if drafter["method"] == "eagle3":
        shapes[f"{first}hidden_norm.weight"] = (HIDDEN,)
        for name in (f"{first}self_attn.{part}_proj.weight" for part in "qkv"):
            shapes[name] = shapes[name][0], 2 * HIDDEN
    else:
        shapes["hidden_norm.weight"] = (HIDDEN,)
    if layout in ("deepspec", "speculators"):
        shapes["embed_tokens.weight"] = vocab, HIDDEN
    if layout != "z-lab":
        shapes["lm_head.weight"] = outputs, HIDDEN
    if config.get("norm_before_fc"):
        shapes["input_norm.weight"] = (taps * HIDDEN,)
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{tap}.weight": (HIDDEN,) for tap in range(taps)}
    if drafter["method"] == "dspark":
        shapes["markov_head.markov_w1.weight"] = vocab, MARKOV_RANK
        shapes["markov_head.markov_w2.weight"] = outputs, MARKOV_RANK
        shapes["confidence_head.proj.weight"] = 1, HIDDEN + MARKOV_RANK
        shapes["confidence_head.proj.bias"] = (1,)
    return shapes


def drafter_config(drafter, vocab_size, target_path):
    config, layout = json.loads(json.dumps(drafter["config"])), drafter["layout"]
    config.get("transformer_layer_config", config)["vocab_size"] = vocab_size
    if layout in ("safeailab", "speculators", "modelopt"):
        config["draft_vocab_size"] = vocab_size // 3 * 2 if drafter.get("reduced") else vocab_size
    if "block_size" in config:
        config.get("dflash_config", config)["mask_token_id"] = vocab_size - 1
    if layout == "speculators":
        proposal = {
            "proposal_type": "greedy",
            "speculative_tokens": 3,
            "verifier_accept_k": 1,
            "accept_tolerance": 0.0,
        }
        config["target_hidden_size"] = None
        config["speculators_config"] = {
            "algorithm": drafter["method"],
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {
                "architectures": TARGET["architectures"],
                "name_or_path": str(target_path),
            },
        }
    return config


def reduced_vocabulary(size, vocab_size):
    kept = np.sort(np.random.RandomState(0).permutation(vocab_size)[:size]).astype(np.int64)
    return {"d2t": kept - np.arange(size), "t2d": np.isin(np.arange(vocab_size), kept)}


def write_pair(name, folder, vocab_size=12):
    """Returns the target's folder, and the drafter's unless it is part of the target."""
    drafter, target, path = DRAFTERS[name], folder / "target", folder / "drafter"
    changes = drafter["config"] | {"vocab_size": vocab_size}
    if drafter["method"] == "mtp":
        file = write_model(target, **changes) / "model.safetensors"
        tensors = load_file(file)
        tensors |= mtp_tensors(drafter["layout"], BASE | changes, tensors)
        save_file(tensors, file, {"format": "pt"})
        return target, None
    write_model(target, **TARGET, vocab_size=vocab_size)
    if drafter["method"] == "plain":
        return target, write_model(path, **changes)
    config = drafter_config(drafter, vocab_size, target)
    tensors = seeded(drafter_shapes(drafter, config))
    if drafter.get("reduced"):
        tensors |= reduced_vocabulary(config["draft_vocab_size"], vocab_size)
    if drafter["layout"] == "modelopt":
        # ModelOpt's trainer puts the features through this norm as well as `hidden_norm`, and
        # vLLM does not. With one gain for all channels they agree.
        tensors["layers.0.input_layernorm.weight"][:] = 1.4
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(config))
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    return target, path
