"""Tiny tokenizers of the two kinds that real models use."""

import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role == 'narrator' %}{{ raise_exception('no narrators') }}{% endif %}"
    "<|{{ m.role }}|>{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<|assistant|>{{ opening }}{% endif %}"
)
SPECIAL = ["<s>", "</s>", "<|user|>", "<|assistant|>"]


def byte_level():
    """300 ids: 256 bytes, 40 merges (some across characters), then the special tokens."""
    merges = [(a, b) for a in "Ġaeio" for b in "bcdfghk"]
    merges += [("a", "é"), ("¼", "¹"), ("¹", "é"), ("ð", "Ł"), ("Ġ", "ð")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in merges)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return with_special_tokens(tokenizer)


def sentencepiece_like():
    """Spaces are "▁", a leading one is dropped, and unknown characters fall back to bytes."""
    merges = [("▁", letter) for letter in "abc"]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abc", *(a + b for a, b in merges)]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return with_special_tokens(tokenizer)


def with_special_tokens(tokenizer):
    tokenizer.add_special_tokens(SPECIAL)
    bos = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    return tokenizer


def write_tokenizer(folder, make=byte_level, template=TEMPLATE):
    folder.mkdir(parents=True, exist_ok=True)
    make().save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder
