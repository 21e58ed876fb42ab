"""Reads how a checkpoint is quantised. A setting that changes the result is honoured or refused."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from jaxllm.quantization.config import Scheme
from jaxllm.quantization.formats import compressed_tensors
from jaxllm.quantization.formats.fused_experts import MXFP4
from jaxllm.quantization.formats.layer import Rule
from jaxllm.weights.formats.json_file import ConfigSection, read_json
from jaxllm.weights.source import Source

MODELOPT_FILE, GPTQ_FILE = "hf_quant_config.json", "quantize_config.json"
_METHODS = ("compressed-tensors", "modelopt", "fp8", "awq", "gptq", "mxfp4")


@dataclass(frozen=True)
class Quantization:
    method: str
    rules: tuple[Rule, ...]  # the first that matches applies; the last is the most general
    has_fp8_kv: bool = False

    @property
    def scheme(self) -> Scheme:
        """What most linear layers will be."""
        return self.rules[-1].scheme

    def rule_for(self, layer: str) -> Rule:
        return next((rule for rule in self.rules if re.match(rule.pattern, layer)), self.rules[-1])


def read_quantization(source: Source) -> Quantization | None:
    if (settings := _find(source.folder, source.config)) is None:
        return None
    method = settings.among("quant_method", *_METHODS)
    match method:
        case "compressed-tensors":
            rules = tuple(compressed_tensors.read_rules(settings))
            return Quantization(method, rules, compressed_tensors.has_fp8_kv(settings))
        case "modelopt":
            settings.among("quant_algo", "fp8")
            has_fp8_kv = bool(settings.among("kv_cache_quant_algo", "fp8", None))
            rule = Rule(Scheme("fp8", activations="static"))
            return Quantization(
                method, (rule,), has_fp8_kv or compressed_tensors.has_fp8_kv(settings)
            )
        case "fp8":
            has_fp8_kv = bool(settings.among("kv_cache_scheme", "static", None))
            return Quantization(method, (_fp8_rule(settings),), has_fp8_kv)
        case "mxfp4":
            return Quantization(method, (Rule(MXFP4),))
    return Quantization(method, _integer_rules(settings, method))


def _find(folder: Path, model: ConfigSection) -> ConfigSection | None:
    """Finds the quantisation settings. A library's own file says more than config.json does."""
    holders = model, model.section("text_config")
    sections = (h.section(f"{n}_config") for h in holders for n in ("quantization", "compression"))
    settings = next((section for section in sections if section.raw), None)
    method = settings and settings.get("quant_method")
    if method in (None, "modelopt") and (path := folder / MODELOPT_FILE).is_file():
        settings = ConfigSection(read_json(path), f"{path}: ").section("quantization")
        return replace(settings, raw=settings.raw | {"quant_method": "modelopt"})
    if method in (None, "gptq") and (path := folder / GPTQ_FILE).is_file():
        own = {"quant_method": "gptq"} | read_json(path)
        if settings is None:
            return ConfigSection(own, f"{path}: ")
        return ConfigSection(own | settings.raw, f"{folder}: config.json or {GPTQ_FILE}: ")
    if settings and not method and settings.raw.keys() & {"quant_algo", "config_groups"}:
        method = "modelopt" if "quant_algo" in settings.raw else "compressed-tensors"
        return replace(settings, raw=settings.raw | {"quant_method": method})
    return settings


def _fp8_rule(settings: ConfigSection) -> Rule:
    settings.among("fmt", "e4m3", None)
    settings.forbid("weight_scale_semantics")  # GPTQModel's, whose scales divide
    activations = settings.among("activation_scheme", "dynamic", "static", default="dynamic")
    if settings.get("weight_block_size") is None:
        return Rule(Scheme("fp8", activations=activations))
    rows, columns = settings.block("weight_block_size")
    return Rule(
        Scheme("fp8", columns, "dynamic" if activations == "dynamic" else None), block_rows=rows
    )


def _integer_rules(settings: ConfigSection, method: str) -> tuple[Rule, ...]:
    """Reads AWQ or GPTQ rules. `dynamic` overrides settings by pattern; `-:` excludes layers."""
    read_rule = _awq_rule if method == "awq" else _gptq_rule
    general, dynamic, rules = read_rule(settings), settings.section("dynamic"), []
    for key in dynamic.raw:
        if not key.startswith("-:"):
            changes = dynamic.section(key)
            rule = read_rule(replace(changes, raw=settings.raw | changes.raw))
            rules.append(replace(rule, pattern=dynamic.pattern(key, key.removeprefix("+:"))))
    return *rules, general


def _awq_rule(settings: ConfigSection) -> Rule:
    settings.among("bits", 4, default=4)
    for name in "version", "format", "checkpoint_format":
        settings.among(name, "gemm", None)
    if settings.get("backend") == "llm-awq":  # it packs in its own way, whatever the version
        settings.forbid("backend")
    return Rule(Scheme("int4", settings.group_size(128)), is_symmetric=False)


def _gptq_rule(settings: ConfigSection) -> Rule:
    kind = "int4" if settings.among("bits", 4, 8) == 4 else "int8"
    symmetries = (True, False) if kind == "int4" else (True,)
    is_symmetric = settings.among("sym", *symmetries, default=True)
    settings.among("pack_dtype", "int32", None)
    settings.forbid("is_marlin_format", "awq_gemm_checkpoint", "rotation", "adapter", "activation")
    versions = [settings.among(n, "gptq", "gptq_v2", None) for n in ("checkpoint_format", "format")]
    scheme = Scheme(kind, settings.group_size(-1))
    return Rule(scheme, is_symmetric=is_symmetric, lowers_zeros="gptq_v2" not in versions)
