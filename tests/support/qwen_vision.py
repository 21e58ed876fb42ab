"""Tiny checkpoints of Qwen3-VL and Qwen3.5 with their tower. The recording script imports this."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support.tiny_models import BASE, VARIANTS, make_tensors, with_fused_experts
from tests.support.tokenizers import byte_level, write_tokenizer
from tests.support.vision import IMAGE_ID, image_part, picture, seeded, text_part

VISION = {
    "depth": 3,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_heads": 3,
    "patch_size": 4,
    "num_position_embeddings": 25,
    "out_hidden_size": 64,
}
_ROPE = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
_VL = {"rope_scaling": _ROPE, "rope_theta": 1000, "head_dim": 16, "num_hidden_layers": 3}
# Each one's `model_type`, the start of its class's name, and its decoder.
MODELS = {
    "qwen3-vl": ("qwen3_vl", "Qwen3VL", {"model_type": "qwen3"} | _VL),
    "qwen3-vl moe": (
        "qwen3_vl_moe",
        "Qwen3VLMoe",
        VARIANTS["qwen3 moe"] | _VL | {"moe_intermediate_size": 24},
    ),
    "qwen3.5": ("qwen3_5", "Qwen3_5", VARIANTS["qwen3.5"]),
    "qwen3.5 moe": ("qwen3_5_moe", "Qwen3_5Moe", VARIANTS["qwen3.5 moe"]),
}
PREPROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 256, "longest_edge": 5000},
    "patch_size": 4,
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.2, 0.3, 0.25],
}
PLACE = "<|vision_start|><|image_pad|><|vision_end|>"
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{% for part in m.content %}"
    f"{{{{ '{PLACE}' if part.type == 'image' else part.text }}}}"
    "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def chats():
    """The images are scaled down, left as they are, and scaled up. The last chat has none."""

    def user(*parts):
        return {"role": "user", "content": list(parts)}

    wide, tall, dot = (image_part(picture(*size)) for size in ((190, 55), (16, 40), (1, 1)))
    answer = {"role": "assistant", "content": [text_part("a dog")]}
    return [
        [user(text_part("a cab?"), wide)],
        [user(tall, text_part("a cab?")), answer, user(text_part("and "), dot, tall)],
        [user(text_part("a cab?"))],
    ]


def tower_tensors(num_deepstack):
    hidden, ffn, merged = 24, 40, 96
    layer = {"norm1": (hidden,), "attn.qkv": (3 * hidden, hidden), "attn.proj": (hidden, hidden)}
    layer |= {"norm2": (hidden,), "mlp.linear_fc1": (ffn, hidden), "mlp.linear_fc2": (hidden, ffn)}
    merger = {"norm": (merged,), "linear_fc1": (merged, merged), "linear_fc2": (64, merged)}
    modules = {f"blocks.{i}.{name}": shape for i in range(3) for name, shape in layer.items()}
    for prefix in "merger", *(f"deepstack_merger_list.{i}" for i in range(num_deepstack)):
        modules |= {f"{prefix}.{name}": shape for name, shape in merger.items()}
    modules |= {"merger.norm": (hidden,), "patch_embed.proj": (hidden, 3, 2, 4, 4)}
    shapes = {"pos_embed.weight": (25, hidden)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {f"model.visual.{name}": seeded(name, shape) for name, shape in shapes.items()}


def write_qwen_vision_model(folder, name, is_transposed=True, preprocessor=None):
    """Like the published ones, Qwen3-VL's experts are transposed and Qwen3.5 has draft layers."""
    kind, architecture, text = MODELS[name]
    tensors, vision = with_fused_experts(make_tensors(BASE | text)), VISION
    if is_vl := "vl" in name:
        vision = VISION | {"deepstack_visual_indexes": [0, 2]}
        for key in (key for key in tensors if ".experts." in key and is_transposed):
            tensors[key] = tensors[key].swapaxes(1, 2).copy()
    else:
        tensors["mtp.fc.weight"] = np.ones((64, 128), np.float32)
    tensors = {key.replace("model.", "model.language_model."): t for key, t in tensors.items()}

    def make_tokenizer():
        tokenizer = byte_level()
        tokenizer.add_special_tokens(["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"])
        return tokenizer

    write_tokenizer(folder, make_tokenizer, TEMPLATE)
    config = {
        "architectures": [f"{architecture}ForConditionalGeneration"],
        "model_type": kind,
        "image_token_id": IMAGE_ID,
        "text_config": BASE | text | {"model_type": f"{kind}_text"},
        "vision_config": vision,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(
        json.dumps(PREPROCESSOR | (preprocessor or {}))
    )
    save_file(tensors | tower_tensors(2 * is_vl), folder / "model.safetensors", {"format": "pt"})
    return folder
