"""Reads the configs of EAGLE-3, DFlash and DSpark in each layout that their trainers write."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from jaxllm.errors import CheckpointError
from jaxllm.models.config import ModelConfig
from jaxllm.models.llama import Llama, LlamaConfig
from jaxllm.speculative.networks.dflash import DFlashConfig
from jaxllm.speculative.networks.eagle3 import Eagle3Config
from jaxllm.weights.formats.json_file import ConfigSection

_BLOCK_ARCHITECTURES = "DFlashDraftModel", "DSparkDraftModel", "Qwen3DSparkModel"
_EAGLE3_ARCHITECTURE = re.compile(r"(Eagle3)?(Llama|Qwen3)(ForCausalLM(Eagle3)?|Eagle3Model)")
_ANY_DRAFTER = re.compile("eagle|dflash|dspark|dspine|speculator|medusa", re.IGNORECASE)
_LARGEST_BLOCK = 64
# Settings of variants that compute something else with the same tensors. A scale may be 1.
_UNSUPPORTED = (
    *("logit_scale", "attention_value_scale", "add_swa_attention_sink_bias"),
    *("final_logit_softcapping", "parallel_drafting", "spec_config"),
)


def kind_of(hf: ConfigSection) -> str | None:
    """Returns "eagle3" or "block", or None for an ordinary model."""
    if hf.get("speculators_model_type") is not None:
        kind = hf.among("speculators_model_type", "eagle3", "dflash", "dspark")
        return kind if kind == "eagle3" else "block"
    listed = hf.get("architectures") or [""]
    name = str(listed[0] if isinstance(listed, list) else listed)
    if name in _BLOCK_ARCHITECTURES:
        return "block"
    if _EAGLE3_ARCHITECTURE.fullmatch(name) and ("Eagle3" in name or hf.get("draft_vocab_size")):
        return "eagle3"
    if _ANY_DRAFTER.search(name):
        raise CheckpointError(
            f"{hf.prefix}architecture {name} is not supported as a DraftModel, which takes "
            "EAGLE-3, DFlash and DSpark with Llama's or Qwen3's layers, or a small language model"
        )
    return None


def read_eagle3(hf: ConfigSection, model: ModelConfig, names: Collection[str]) -> Eagle3Config:
    """`names` are those of its tensors, or none with random weights."""
    hf = _flattened(hf, "eagle_config")
    if hf.size("num_hidden_layers") != 1:
        hf.check.refuse("num_hidden_layers", "1 in EAGLE-3", hf.get("num_hidden_layers"))
    for name in "use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm":
        hf.among(name, True, None)
    count = model.num_layers
    taps = _taps(hf, "eagle_aux_hidden_state_layer_ids", model, [2, count // 2, count - 3])
    return Eagle3Config(
        **_shared(hf, model, names, taps, None),
        has_qk_norm="layers.0.self_attn.q_norm.weight" in names,
        norms_all_taps=hf.flag("norm_before_fc"),
        norms_each_tap=hf.flag("fc_norm"),
        norms_residual=hf.flag("norm_before_residual"),
        norms_output=hf.flag("norm_output"),
    )


def read_block(hf: ConfigSection, model: ModelConfig, names: Collection[str]) -> DFlashConfig:
    hf, is_speculators = _flattened(hf, "dflash_config"), "speculators_model_type" in hf.raw
    if hf.flag("use_swa"):
        every = ["sliding_attention"] * hf.size("num_hidden_layers")
        is_mixed = "sliding_attention" in (hf.get("layer_types") or ())
        hf = hf.with_values(
            sliding_window=hf.get("swa_window_size", hf.get("sliding_window")),
            layer_types=hf.get("layer_types") if is_mixed else every,
        )
    if is_speculators and hf.get("sliding_window"):  # it counts only earlier tokens
        hf = hf.with_values(sliding_window=hf.size("sliding_window") + 1)
    kinds = hf.get("layer_types") or ["full_attention"] * hf.size("num_hidden_layers")
    default = None if is_speculators else spread_taps(model.num_layers, len(kinds))
    taps = _taps(hf, "aux_hidden_state_layer_ids", model, default)
    shared = _shared(hf.with_values(layer_types=kinds), model, names, taps, 0)

    # A layer with a window is causal, and others are not. `causal` and `is_causal` set all layers.
    windows_are_causal = not (hf.flag("sliding_window_non_causal") or hf.flag("use_swa"))
    causal = [windows_are_causal and kind == "sliding_attention" for kind in kinds]
    for name in "causal", "is_causal":
        causal = causal if hf.get(name) is None else [hf.flag(name)] * len(kinds)

    # As in vLLM, a speculators config that lacks `sample_from_anchor` follows DFlash.
    is_dspark = "DSpark" in str(hf.get("architectures")) and not is_speculators
    is_dspark |= hf.among("projector_type", "dspark", None) is not None  # ModelOpt's spelling
    usual = hf.get("shift_label", is_dspark)
    predicts_next = hf.with_defaults(sample_from_anchor=usual).flag("sample_from_anchor")
    size = hf.check.integer("block_size", hf.get("block_size"), 2 - predicts_next, _LARGEST_BLOCK)
    if rank := hf.check.integer("markov_rank", hf.get("markov_rank", 0), 0):
        hf.among("markov_head_type", "vanilla", None)
    mask = hf.check.integer("mask_token_id", hf.get("mask_token_id"), 0, model.vocab_size - 1)
    return DFlashConfig(
        **shared,
        depth=size - (not predicts_next),
        block_size=size,
        mask_token_id=mask,
        is_causal=tuple(causal),
        markov_rank=rank,
        has_fixed_windows=is_speculators,
    )


def spread_taps(num_layers: int, count: int) -> list[int]:
    """DFlash's default: the outputs of layers from the second to the third last, evenly spaced."""
    if count == 1:
        return [num_layers // 2 + 1]
    return [round(1 + i * (num_layers - 4) / (count - 1)) + 1 for i in range(count)]


def _flattened(hf: ConfigSection, nested: str) -> ConfigSection:
    """Brings the layers' settings and the drafter's own to the top level."""
    own = dict(hf.section(nested).raw)
    if ids := own.pop("eagle_aux_hidden_state_layer_ids", None):  # ModelOpt counts outputs
        own["target_layer_ids"] = ids
    given = {name: value for name, value in hf.raw.items() if value is not None}
    hf = ConfigSection(hf.section("transformer_layer_config").raw | own | given, hf.prefix)
    hf.forbid(*(name for name in _UNSUPPORTED if hf.get(name) is True or hf.get(name) != 1))
    hf.among("is_neox_style", True, None)
    return hf


def _taps(
    hf: ConfigSection, inputs: str, model: ModelConfig, default: list[int] | None
) -> tuple[int, ...]:
    """The setting `inputs` counts the layers' inputs, and `target_layer_ids` their outputs."""
    name, shift = (inputs, 0) if hf.get(inputs) else ("target_layer_ids", 1)
    if hf.get(name) is None and default:
        taps = default
    elif isinstance(ids := hf.get(name), list) and ids:
        taps = [hf.check.integer(f"each of {name}", i, -shift) + shift for i in ids]
    else:
        hf.check.refuse(name, "a list of layers", ids)
    if not all(0 <= tap <= model.num_layers for tap in taps):
        _refuse_model(hf, f"reads the inputs of layers {taps}", f"{model.num_layers} layers")
    return tuple(taps)


def _shared(
    hf: ConfigSection,
    model: ModelConfig,
    names: Collection[str],
    taps: tuple[int, ...],
    first_windowed: int | None,
) -> dict[str, Any]:
    """Returns the fields of `NetworkConfig`, once it is clear that the drafter suits the model."""
    bias = hf.flag("attention_bias")
    own = hf.with_defaults(max_position_embeddings=model.max_positions).with_values(is_causal=None)
    if first_windowed is None and "sliding_attention" in (hf.get("layer_types") or ()):
        first_windowed = 0
    layers = LlamaConfig.from_hf(
        Llama, own, first_windowed, qkv_bias=bias, out_bias=bias, mlp_bias=hf.flag("mlp_bias")
    )
    has_embedding = "embed_tokens.weight" in names
    has_head = "lm_head.weight" in names or (not names and bool(hf.get("draft_vocab_size")))
    tap_size = hf.size("target_hidden_size", layers.hidden_size)
    # Trainers pad the vocabulary differently, which does not matter if no table has its size.
    is_near = abs(layers.vocab_size - model.vocab_size) <= 1 + model.vocab_size // 1000
    if is_near and "d2t" in names and not has_embedding:
        layers = replace(layers, vocab_size=model.vocab_size)
    sizes = {
        "a hidden size of {}": (tap_size, model.hidden_size),
        "{} tokens": (layers.vocab_size, model.vocab_size),
        "{} layers": (hf.size("num_target_layers", model.num_layers), model.num_layers),
    }
    for words, (wanted, found) in sizes.items():
        if wanted != found:
            _refuse_model(hf, f"needs {words.format(wanted)}", words.format(found))
    if layers.hidden_size != tap_size and names and not (has_embedding and has_head):
        raise CheckpointError(
            f"{hf.prefix}hidden_size differs from the model's, so the drafter needs its own "
            "embed_tokens and lm_head"
        )
    return {
        "layers": layers,
        "taps": taps,
        "tap_size": tap_size,
        "has_embedding": has_embedding or layers.hidden_size != tap_size,
        "num_outputs": hf.size("draft_vocab_size", layers.vocab_size) if has_head else None,
    }


def _refuse_model(hf: ConfigSection, wants: str, has: str) -> None:
    verifier = hf.section("speculators_config").section("verifier")
    name = hf.get("target_model_name_or_path", verifier.get("name_or_path", "another model"))
    raise CheckpointError(
        f"{hf.prefix}this drafter was made for {name}: it {wants}, and this model has {has}"
    )
