"""Records quantised experts as their own libraries write them, and PEFT's adapters for experts.

In an environment with `torch`, `transformers`, `peft` and `nvidia-modelopt`, from the repository's
root:

    python -m tests.references.record_experts

`experts.safetensors` has each case's tensors under its name, and the logits that `transformers`
gives after `PROMPT`. The metadata has each adapter's config and the shapes of its seeded tensors.
"""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import peft
import torch
import transformers
from modelopt.torch.quantization.qtensor import MXFP4QTensor
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests.references.record import HERE, load
from tests.support.adapters import seeded_factors, write_adapter
from tests.support.tiny_models import (
    BASE,
    QUANTIZED_EXPERTS,
    VARIANTS,
    make_tensors,
    with_fused_experts,
    write_config,
    write_model,
)

PROMPT = list(range(40, 60))
FUSED = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "deepseek v3": {"target_modules": "all-linear"},
    "gpt-oss": {"target_modules": ["o_proj"], "target_parameters": [f"1.mlp.{n}" for n in FUSED]},
    "mixtral": {"target_modules": ["w1", "w3", "gate"], "use_rslora": True},
    "granite moe": {"target_parameters": [FUSED[1], "router.weight"]},
}


@torch.no_grad()
def logits(model):
    return model(torch.tensor([PROMPT])).logits[0, -2:].float().contiguous()


def mxfp4(name, weight):
    """The way of ModelOpt's own script for gpt-oss."""
    weight = weight.transpose(-1, -2).contiguous()
    packed, scales = MXFP4QTensor.quantize(weight, block_size=32)
    blocks = packed._quantized_data.view(*weight.shape[:2], -1, 16)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales.view(blocks.shape[:-1])}


def block_fp8(name, weight):
    config = transformers.FineGrainedFP8Config(weight_block_size=(16, 32))
    return Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({name: weight})


def record_quantized(case, folder):
    changes, settings = QUANTIZED_EXPERTS[case]
    plain = make_tensors(BASE | changes)
    plain = with_fused_experts(plain) if case == "fp8 fused" else plain
    tensors, written = {name: torch.from_numpy(array) for name, array in plain.items()}, {}
    for name in [name for name in tensors if ".experts." in name and "bias" not in name]:
        written |= (mxfp4 if case == "mxfp4" else block_fp8)(name, tensors.pop(name))
    if case == "fp8 fused":  # the same blocks, in a layout that `transformers` cannot dequantise
        return written | {"logits": record_quantized("fp8 separate", folder)["logits"]}
    write_config(folder, **changes, quantization_config=settings | {"dequantize": True})
    save_file(tensors | written, folder / "model.safetensors", {"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return written | {"logits": logits(model.float())}


def record_adapter(name, folder):
    config = peft.LoraConfig(r=4, lora_alpha=8, **ADAPTERS[name])
    peft.get_peft_model(load(write_model(folder, **VARIANTS[name])), config).save_pretrained(
        folder / "lora"
    )
    settings = json.loads((folder / "lora/adapter_config.json").read_text())
    settings["base_model_name_or_path"] = None
    saved = load_file(folder / "lora/adapter_model.safetensors")
    shapes = {key: list(tensor.shape) for key, tensor in saved.items()}
    write_adapter(folder / "lora", settings, seeded_factors(shapes))
    model = peft.PeftModel.from_pretrained(load(folder), folder / "lora")
    return logits(model), {"settings": settings, "shapes": shapes}


if __name__ == "__main__":
    tensors = {}
    about = {name: version(name) for name in ("transformers", "peft", "nvidia-modelopt")}
    for case in QUANTIZED_EXPERTS:
        with tempfile.TemporaryDirectory() as folder:
            tensors |= {f"{case}/{n}": t for n, t in record_quantized(case, Path(folder)).items()}
    for name in ADAPTERS:
        with tempfile.TemporaryDirectory() as folder:
            tensors[f"{name}/logits"], adapter = record_adapter(name, Path(folder))
            about[name] = json.dumps(adapter)
    save_file(tensors, HERE / "experts.safetensors", about)
