"""Reads the config of compressed-tensors."""

import re
from dataclasses import replace

from jaxllm.checkpoint.quantized.rule import Rule
from jaxllm.checkpoint.quantized.settings import Settings
from jaxllm.types.quantization import Scheme

_FORMATS = ("float-quantized", "int-quantized", "pack-quantized", "naive-quantized")


def read_rules(settings: Settings) -> list[Rule]:
    """A layer's own name goes before a regular expression, and that before a class of layers."""
    settings.among("format", *_FORMATS, "mixed-precision")
    settings.section("sparsity_config").among("format", "dense", None)  # zeros stored as any value
    if settings.section("transform_config").raw != {"config_groups": {}}:
        settings.forbid("transform_config")
    groups = settings.section("config_groups")
    by_name, by_pattern, by_class = list[Rule](), list[Rule](), list[Rule]()
    for group in map(groups.section, groups.raw):
        if group.get("weights") is None:  # it only rounds activations, which are left as they are
            continue
        rule, targets = _read_group(group), group.get("targets", ["Linear"])
        if not isinstance(targets, list) or not all(isinstance(name, str) for name in targets):
            group.check.refuse("targets", "a list of names", targets)
        for target in targets:
            if target == "Linear":
                by_class.append(rule)
            elif target.startswith("re:"):
                by_pattern.append(replace(rule, pattern=group.pattern("targets", target[3:])))
            else:
                name = r"(.*\.)?embed_tokens" if target == "Embedding" else re.escape(target)
                by_name.append(replace(rule, pattern=f"{name}$"))
    if not (rules := by_name + by_pattern + by_class[:1]):
        settings.check.refuse("config_groups", "groups that quantise weights", groups.raw)
    return rules


def has_fp8_kv(settings: Settings) -> bool:
    if not (cache := settings.section("kv_cache_scheme")).raw:
        return False
    cache.among("type", "float")
    cache.among("num_bits", 8, default=8)
    cache.among("strategy", "tensor", None)
    cache.among("symmetric", True, None)
    return True


def _read_group(group: Settings) -> Rule:
    weights, inputs = group.section("weights"), group.section("input_activations")
    group.among("format", *_FORMATS, None)
    if weights.among("type", "int", "float", default="int") == "float":
        weights.among("num_bits", 8, default=8)
        kind = "fp8"
    else:
        kind = "int4" if weights.among("num_bits", 4, 8, default=8) == 4 else "int8"
    symmetries = (True, False) if kind == "int4" else (True,)
    is_symmetric = weights.among("symmetric", *symmetries, default=True)
    strategy = weights.among("strategy", "tensor", "channel", "group", "block", None)
    rows, size = weights.block("block_structure") if strategy == "block" else (1, 0)
    if strategy in ("group", None):
        size = weights.group_size(-1)
    scheme = Scheme(kind, size)
    rounds_inputs = inputs.get("type") == "float" and inputs.get("num_bits", 8) == 8
    if kind == "fp8" and not size and rounds_inputs and inputs.get("symmetric", True):
        scheme = replace(scheme, activations="dynamic" if inputs.get("dynamic") else "static")
    return Rule(scheme, block_rows=rows, is_symmetric=is_symmetric)
