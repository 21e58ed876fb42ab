"""Tiny embedding models and classifiers. NumPy only: the recording script imports this too."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.support.adapters import LORA, make_lora, noise, write_adapter
from tests.support.tiny_models import BASE, VARIANTS, make_tensors, write_config

PAD = 7
_STEM = np.random.RandomState(0).randint(8, 296, size=256).tolist()
PROMPTS = [
    _STEM[:1],
    _STEM[:45],
    [*_STEM[:30], PAD, *_STEM[100:107], *[PAD] * 21],  # its padding spans a chunk's end
    [PAD] * 3,
    _STEM,  # fills the context
]
_LABELS = {"id2label": {"0": "bad", "1": "fair", "2": "good"}}
_REWARD = {"id2label": {"0": "LABEL_0"}, "pad_token_id": PAD}


def _model(variant, architecture, **changes):
    return VARIANTS[variant] | {"architectures": [architecture], "pad_token_id": None} | changes


# The first is laid out as Qwen3-Embedding-8B is: it claims an LM head that it does not have.
EMBEDDERS = {
    "qwen3 embedding": _model("qwen3", "Qwen3ForCausalLM", tie_word_embeddings=False),
    "mistral": _model("mistral", "MistralModel", pad_token_id=PAD),
    "gemma3": _model("gemma3", "Gemma3TextModel"),
}
CLASSIFIERS = {
    "llama labels": _model("llama3", "LlamaForSequenceClassification", **_LABELS),
    "qwen3 reward": _model("qwen3", "Qwen3ForSequenceClassification", **_REWARD),
    "gemma2 reward": _model("gemma2", "Gemma2ForSequenceClassification", **_REWARD),
    "mixtral": _model("mixtral", "MixtralForSequenceClassification", pad_token_id=PAD),
    "qwen3.5 reward": _model("qwen3.5", "Qwen3_5TextForSequenceClassification", **_REWARD),
}


def write_pooling_model(folder, name, **changes):
    config = BASE | (EMBEDDERS | CLASSIFIERS)[name]
    tensors = {n: t for n, t in make_tensors(config).items() if n != "lm_head.weight"}
    if name in EMBEDDERS:
        tensors = {n.removeprefix("model."): tensor for n, tensor in tensors.items()}
    else:
        shape = len(config.get("id2label", "01")), config["hidden_size"]
        tensors["score.weight"] = noise("score", 0, shape) / 4
    write_config(folder, **config | changes)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return write_modules(folder) if name == "qwen3 embedding" else folder


def write_modules(folder, kinds=("Transformer", "Pooling", "Normalize"), pooling=None):
    """Adds the files of sentence-transformers."""
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else ""}
        | {"type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    usual = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": 64} | (usual if pooling is None else pooling))
    )
    return folder


def with_texts_as_messages(folder):
    """sentence-transformers saves this if the tokenizer has a chat template."""
    settings = {"modality_config": {"text": {}, "message": {"format": "flat"}}}
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    return folder


def write_embedding_lora(folder):
    """An adapter for "qwen3 embedding", as PEFT saves that of a bare decoder."""
    tensors = make_lora(BASE | EMBEDDERS["qwen3 embedding"])
    tensors = {name.replace(".model.model.", ".model."): t for name, t in tensors.items()}
    return write_adapter(folder, LORA | {"task_type": "FEATURE_EXTRACTION"}, tensors)
