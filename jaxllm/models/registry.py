"""The list of model families, and the choice among them by `config.json`."""

from dataclasses import replace

from jaxllm.errors import CheckpointError
from jaxllm.models import idefics3, multimodal
from jaxllm.models.config import ModelConfig
from jaxllm.models.gemma2 import Gemma2
from jaxllm.models.gemma3 import Gemma3
from jaxllm.models.granite import Granite
from jaxllm.models.llama import Llama
from jaxllm.models.ministral3 import Ministral3
from jaxllm.models.mistral import Mistral
from jaxllm.models.model import Model
from jaxllm.models.olmo2 import Olmo2
from jaxllm.models.olmo3 import Olmo3
from jaxllm.models.phi3 import Phi3
from jaxllm.models.qwen2 import Qwen2
from jaxllm.models.qwen3 import Qwen3
from jaxllm.models.smollm3 import SmolLM3
from jaxllm.weights.formats.json_file import ConfigSection
from jaxllm.weights.source import Source

FAMILIES: tuple[type[Model], ...] = (
    Gemma2,
    Gemma3,
    Granite,
    Llama,
    Ministral3,
    Mistral,
    Olmo2,
    Olmo3,
    Phi3,
    Qwen2,
    Qwen3,
    SmolLM3,
)


def read_config(source: Source) -> ModelConfig:
    hf = source.config
    if hf.get("model_type") == "medusa" or (
        "medusa_num_heads" in hf.raw and "vocab_size" not in hf.raw
    ):
        raise CheckpointError(
            f"{source.folder} holds only Medusa heads: give their base model "
            f"({hf.get('base_model_name_or_path') or 'unnamed'}) as the model, and these as "
            "drafter=Medusa(...) or --medusa"
        )
    if idefics3.matches(hf):
        return idefics3.read_config(hf, _read_decoder_config)
    if text := multimodal.wrapped_text_config(hf):
        return replace(_read_decoder_config(text), has_unused_towers=True)
    return _read_decoder_config(hf)


def _read_decoder_config(hf: ConfigSection) -> ModelConfig:
    """Either of `model_type` and `architectures` is enough, but they must not disagree."""
    kind, listed = hf.get("model_type"), hf.get("architectures") or []
    architectures = [str(name) for name in (listed if isinstance(listed, list) else [listed])]
    for family in FAMILIES:
        is_named = kind in family.model_types if kind else bool(architectures)
        if is_named and all(name in family.architectures for name in architectures):
            return family.read_config(hf)
    supported = [*(family.architectures[0] for family in FAMILIES), idefics3.ARCHITECTURE]
    supported += [wrapper.architecture for wrapper in multimodal.TEXT_ONLY.values()]
    raise CheckpointError(
        f"{hf.prefix}architecture {', '.join(architectures) or 'unnamed'} with "
        f"model_type={kind!r} is not supported; these are: {', '.join(supported)}"
    )
