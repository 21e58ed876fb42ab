"""Records the embeddings and scores of `transformers`, for tests that run without PyTorch.

In an environment with `torch`, `transformers` and `peft`, from the repository's root:

    python -m tests.references.record_pooling
"""

import tempfile
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import save_file

from tests.support.pooling import (
    CLASSIFIERS,
    EMBEDDERS,
    PROMPTS,
    write_embedding_lora,
    write_pooling_model,
)


def load(auto_class, folder):
    model, report = auto_class.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def embeddings(model):
    """Each prompt's last hidden state, which is not normalised."""
    return torch.stack([model(torch.tensor([ids])).last_hidden_state[0, -1] for ids in PROMPTS])


@torch.no_grad()
def record(root):
    found = {}
    for name in EMBEDDERS:
        model = load(transformers.AutoModel, write_pooling_model(root / name, name))
        found[name] = embeddings(model)
        if name == "qwen3 embedding":
            adapted = peft.PeftModel.from_pretrained(model, write_embedding_lora(root / "lora"))
            found["qwen3 embedding, LoRA"] = embeddings(adapted)
    for name in CLASSIFIERS:
        folder = write_pooling_model(root / name, name)
        model = load(transformers.AutoModelForSequenceClassification, folder)
        found[name] = torch.cat([model(torch.tensor([ids])).logits for ids in PROMPTS])
    return found


if __name__ == "__main__":
    versions = {module.__name__: str(module.__version__) for module in (torch, transformers, peft)}
    with tempfile.TemporaryDirectory() as folder:
        save_file(record(Path(folder)), Path(__file__).parent / "pooling.safetensors", versions)
