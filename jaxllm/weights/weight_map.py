"""Which Hugging Face tensors make up each of the decoder's parameters."""

from typing import NamedTuple

from jaxllm.models.config import ModelConfig

LM_HEAD = "lm_head.weight"
# What the decoder's other names begin with: alone, and beside a vision tower.
ROOT, NESTED_ROOT = "model", "model.text_model"


class Part(NamedTuple):
    """A stored tensor, and where it goes: `parameter[place] = tensor.reshape(view)`, with each
    entry of the first axis repeated if the parameter's is longer."""

    name: str
    shape: tuple[int, ...]
    view: tuple[int, ...]
    place: tuple[slice | int, ...]


def is_of_vision(name: str) -> bool:
    return name.startswith(("model.vision_model.", "model.connector."))


def embedding_name(root: str) -> str:
    return f"{root}.embed_tokens.weight"


def parts_of(
    path: tuple[str | int, ...], shape: tuple[int, ...], config: ModelConfig, root: str = ROOT
) -> list[Part]:
    """`path` is a parameter's, such as `("layers", 3, "qkv", "weight")`."""
    if path[0] != "layers":
        stored = shape if path[0] == "norm" else (config.vocab_size, *shape[1:])
        names = {
            "embedding": embedding_name(root),
            "lm_head": LM_HEAD,
            "norm": f"{root}.norm.weight",
        }
        return [Part(names[str(path[0])], stored, stored, (slice(stored[0]),))]

    _, index, module, kind = path

    def name(module: str) -> str:
        return f"{root}.layers.{index}.{module}.{kind}"

    if module == "qkv":
        # With KV heads repeated, each copy serves its own share of the query heads.
        heads, group, kv_heads = shape[0], shape[1] - 2, config.num_kv_heads
        pieces = (("q", heads, 0, group), ("k", kv_heads, group, 1), ("v", kv_heads, group + 1, 1))
        return [
            Part(
                name(f"self_attn.{letter}_proj"),
                (count * width * config.head_dim, *shape[3:]),
                (count, width, *shape[2:]),
                (slice(None), slice(start, start + width)),
            )
            for letter, count, start, width in pieces
        ]
    if module == "gate_up":
        halves = enumerate(("mlp.gate_proj", "mlp.up_proj"))
        return [Part(name(half), shape[1:], shape[1:], (i,)) for i, half in halves]
    plain = {
        "attention_norm": "input_layernorm",
        "q_norm": "self_attn.q_norm",
        "k_norm": "self_attn.k_norm",
        "out": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "down": "mlp.down_proj",
    }
    return [Part(name(plain[str(module)]), shape, shape, (slice(None),))]
