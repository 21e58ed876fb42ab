"""The list of model families, and the choice among them by `config.json`."""

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError, ConfigError
from jaxllm.models import idefics3, multimodal
from jaxllm.models.config import ModelConfig
from jaxllm.models.deepseek import DeepseekV2, DeepseekV3, Glm4MoeLite
from jaxllm.models.gemma2 import Gemma2
from jaxllm.models.gemma3 import Gemma3
from jaxllm.models.gemma4 import Gemma4, Gemma4Unified
from jaxllm.models.glm4_moe import Glm4Moe
from jaxllm.models.gpt_oss import GptOss
from jaxllm.models.granite import Granite
from jaxllm.models.granite_moe import GraniteMoe
from jaxllm.models.llama import Llama
from jaxllm.models.ministral3 import Ministral3
from jaxllm.models.mistral import Mistral
from jaxllm.models.mixtral import Mixtral
from jaxllm.models.model import Model
from jaxllm.models.olmo2 import Olmo2
from jaxllm.models.olmo3 import Olmo3
from jaxllm.models.phi3 import Phi3
from jaxllm.models.pooling import HEADLESS, read_classifier, read_embedder
from jaxllm.models.qwen2 import Qwen2
from jaxllm.models.qwen3 import Qwen3
from jaxllm.models.qwen3_5 import Qwen3Next, Qwen35, Qwen35Moe
from jaxllm.models.qwen3_moe import Qwen3Moe
from jaxllm.models.qwen3_vl import Qwen3VL, Qwen3VLMoe, with_tower
from jaxllm.models.smollm3 import SmolLM3
from jaxllm.weights.formats.json_file import ConfigSection
from jaxllm.weights.source import Source

FAMILIES = (
    DeepseekV2,
    DeepseekV3,
    Gemma2,
    Gemma3,
    Gemma4,
    Gemma4Unified,
    Glm4Moe,
    Glm4MoeLite,
    GptOss,
    Granite,
    GraniteMoe,
    Llama,
    Ministral3,
    Mistral,
    Mixtral,
    Olmo2,
    Olmo3,
    Phi3,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Qwen3Next,
    Qwen3VL,
    Qwen3VLMoe,
    Qwen35,
    Qwen35Moe,
    SmolLM3,
)
_ONLY_IN_DRAFTERS = "speculators_model_type", "draft_vocab_size", "num_target_layers"
_BY_ARCHITECTURE: dict[str, type[Model]] = {}


def register_model(architecture: str, cls: type[Model]) -> None:
    """Loads checkpoints of this architecture as `cls` from now on, in place of any other class."""
    check = Checks(ConfigError, "register_model: ")
    if not (isinstance(cls, type) and issubclass(cls, Model)):
        check.refuse("cls", "a subclass of jaxllm.Model", cls)
    _BY_ARCHITECTURE[check.text("architecture", architecture)] = cls


def architecture_of(cls: type[Model]) -> str:
    """Returns the name under which a checkpoint would be loaded as `cls`."""
    return next((name for name, own in _BY_ARCHITECTURE.items() if own is cls), cls.__name__)


for _family in FAMILIES:
    for _architecture in _family.architectures:
        register_model(_architecture, _family)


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
    if any(hf.get(name) for name in _ONLY_IN_DRAFTERS):
        raise CheckpointError(
            f"{source.where} holds a drafter: give the model that it was made for, and this as "
            "drafter=DraftModel(...) or --draft-model"
        )
    generating, is_classifier = _with_lm_head(hf)
    config = _read_generating_config(generating or hf, source)
    if is_classifier:
        return config.with_pooler(read_classifier(hf))
    pooler = read_embedder(source, is_bare=generating is not None, is_tied=config.tied_embeddings)
    return config.with_pooler(pooler)


def _with_lm_head(hf: ConfigSection) -> tuple[ConfigSection | None, bool]:
    """For a known family's bare decoder or classifier, returns the config of the model that
    generates, and whether this one is the classifier."""
    match hf.get("architectures"):
        case [str(name)] if name not in _BY_ARCHITECTURE and (parts := HEADLESS.fullmatch(name)):
            is_classifier = bool(parts["classifier"])
            wrapper = multimodal.WRAPPERS.get(str(hf.get("model_type")))
            if wrapper and is_classifier and wrapper.architecture.startswith(f"{parts['stem']}For"):
                return hf.with_values(architectures=[wrapper.architecture]), True
            if not wrapper and (usual := f"{parts['stem']}ForCausalLM") in _BY_ARCHITECTURE:
                return hf.with_values(architectures=[usual]), is_classifier
    return None, False


def _read_generating_config(hf: ConfigSection, source: Source) -> ModelConfig:
    if idefics3.matches(hf):
        return idefics3.read_config(hf, _read_decoder_config)
    if text := multimodal.wrapped_text_config(hf):
        return with_tower(_read_decoder_config(text), hf, source.folder)
    return _read_decoder_config(hf)


def _read_decoder_config(hf: ConfigSection) -> ModelConfig:
    """Either of `model_type` and `architectures` is enough, but they must not disagree."""
    kind, listed = hf.get("model_type"), hf.get("architectures") or []
    architectures = [str(name) for name in (listed if isinstance(listed, list) else [listed])]
    names = architectures or [f.architectures[0] for f in FAMILIES if kind in f.model_types]
    family, *others = [_BY_ARCHITECTURE.get(name) for name in names] or [None]
    is_named = family and (not kind or kind in family.model_types or not family.is_built_in())
    if family and is_named and all(other is family for other in others):
        return _checked(family, family.read_config(hf))
    supported = [name for name, f in _BY_ARCHITECTURE.items() if name not in f.architectures[1:]]
    supported += [idefics3.ARCHITECTURE, *(w.architecture for w in multimodal.WRAPPERS.values())]
    raise CheckpointError(
        f"{hf.prefix}architecture {', '.join(architectures) or 'unnamed'} with "
        f"model_type={kind!r} is not supported; these are: {', '.join(supported)}. "
        "jaxllm.register_model adds another"
    )


def _checked(family: type[Model], config: object) -> ModelConfig:
    if not isinstance(config, ModelConfig) or config.family is not family:
        raise ConfigError(f"{family.__name__}.read_config must return ModelConfig.of(cls, ...)")
    return config
