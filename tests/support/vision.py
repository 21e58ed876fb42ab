"""A tiny Idefics3 checkpoint, and pictures for it. No JAX: the recording script imports this."""

import itertools
import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.support.tiny_models import BASE, make_tensors
from tests.support.tokenizers import byte_level, write_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
RECORDING = Path(__file__).parents[1] / "references" / "vision.json"

GRID = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
LAYOUT_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", *GRID]
IMAGE_ID = 300
ROWS_PER_TILE = 9
VISION = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "image_size": 24,
    "patch_size": 4,
}
TEXT = BASE | {"vocab_size": 312, "max_position_embeddings": 512}
CONFIG = {
    "architectures": ["Idefics3ForConditionalGeneration"],
    "model_type": "idefics3",
    "image_token_id": IMAGE_ID,
    "text_config": TEXT,
    "vision_config": VISION,
}
PREPROCESSOR = {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 72},
    "max_image_size": {"longest_edge": 24},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.2, 0.3, 0.25],
}
# Like SmolVLM's first template, it understands only lists of parts.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

PROMPT = "a cat<image>\nbig?"
# Width and height, and changes to the preprocessor's settings.
CASES = {
    "wide": ((90, 25), {}),
    "tall": ((31, 50), {}),
    "one pixel": ((1, 1), {}),
    "a line": ((1, 900), {}),
    "not split": ((90, 25), {"do_image_splitting": False, "resample": 3}),
    "not resized": ((20, 13), {"do_resize": False, "do_normalize": False}),
}


def picture(width, height, seed=0):
    """Noise, so that any pixel out of place shows."""
    return np.random.RandomState(seed).randint(256, size=(height, width, 3)).astype(np.uint8)


def shapes_picture():
    """A red disc, a blue square and a green triangle, in one row of SmolVLM's tiles."""
    y, x = np.mgrid[:200, :800]
    pixels = np.full((200, 800, 3), 255, np.uint8)
    pixels[(x - 140) ** 2 + (y - 100) ** 2 < 75**2] = 220, 20, 20
    pixels[(abs(x - 400) < 70) & (abs(y - 100) < 70)] = 20, 50, 220
    pixels[(2 * abs(x - 660) < y - 25) & (y < 175)] = 20, 160, 40
    return pixels


def image_part(image):
    return {"type": "image", "image": image}


def text_part(text):
    return {"type": "text", "text": text}


def shapes_chat():
    question = text_part("Which shapes do you see, and what colors are they?")
    return [{"role": "user", "content": [image_part(shapes_picture()), question]}]


def two_image_chat():
    return [
        {"role": "user", "content": [image_part(picture(90, 25)), text_part("a cab?")]},
        {"role": "assistant", "content": [text_part("a dog")]},
        {"role": "user", "content": [text_part("and "), image_part(picture(20, 70, 1))]},
    ]


def recorded(name):
    """Prompts are stored as runs: an id and how many times it repeats."""
    record = json.loads(RECORDING.read_text())[name]
    return record | {"prompt": [i for i, count in record["prompt"] for _ in range(count)]}


def as_runs(ids):
    return [[i, len(list(run))] for i, run in itertools.groupby(ids)]


def sample(rows):
    """A value from each row, moving through the columns."""
    index = np.arange(len(rows))
    return rows[index, index * 7 % rows.shape[1]]


def vision_tensors():
    hidden, ffn = VISION["hidden_size"], VISION["intermediate_size"]
    layer = {f"self_attn.{name}_proj": (hidden, hidden) for name in ("q", "k", "v", "out")}
    layer |= {"mlp.fc1": (ffn, hidden), "mlp.fc2": (hidden, ffn)}
    layer |= {"layer_norm1": (hidden,), "layer_norm2": (hidden,)}
    modules = {"embeddings.patch_embedding": (hidden, 3, 4, 4), "post_layernorm": (hidden,)}
    for index in range(VISION["num_hidden_layers"]):
        modules |= {f"encoder.layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes = {
        "vision_model.embeddings.position_embedding.weight": (36, hidden),
        "connector.modality_projection.proj.weight": (TEXT["hidden_size"], 4 * hidden),
    }
    for name, shape in modules.items():
        shapes |= {f"vision_model.{name}.weight": shape, f"vision_model.{name}.bias": shape[:1]}

    return {f"model.{name}": seeded(name, shape) for name, shape in shapes.items()}


def seeded(name, shape):
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    scale = 1.2 / np.prod(shape[1:]) ** 0.5 if len(shape) > 1 else 0.3
    is_gain = "norm" in name and name.endswith("weight")
    return (noise * scale + is_gain).astype(np.float32)


def all_tensors():
    text = {k.replace("model.", "model.text_model."): v for k, v in make_tensors(TEXT).items()}
    return text | vision_tensors()


def write_vision_model(folder, *, tensors=None, preprocessor=None, **changes):
    def make_tokenizer():
        tokenizer = byte_level()
        tokenizer.add_special_tokens(LAYOUT_TOKENS)
        return tokenizer

    write_tokenizer(folder, make_tokenizer, template=None)
    files = {
        "config.json": CONFIG | changes,
        "preprocessor_config.json": PREPROCESSOR | (preprocessor or {}),
        "processor_config.json": {"image_seq_len": ROWS_PER_TILE},
        "chat_template.json": {"chat_template": TEMPLATE},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    save_file(tensors or all_tensors(), folder / "model.safetensors", {"format": "pt"})
    return folder
