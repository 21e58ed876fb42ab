"""RoPE: its rotations, and its settings in each of the spellings of `config.json`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.checks import Checks
from jaxllm.layers.context import Context
from pallas_kernels.rope_and_cache import Rotation


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding: `theta`, and how it is stretched over a longer context."""

    theta: float = 10000.0
    kind: str = "default"  # or linear, llama3, yarn, longrope, proportional, or none
    factor: float = 1.0
    original_length: int = 0  # the context before stretching
    # llama3 and yarn: frequencies that turn fewer than `slow_turns` times within that context are
    # stretched fully, those that turn more than `fast_turns` times not at all.
    slow_turns: float = 1.0
    fast_turns: float = 1.0
    truncate: bool = True  # yarn: round those two edges to whole dimensions
    amplitude: float = 1.0  # yarn and longrope: scales queries and keys
    fraction: float = 1.0  # of a head that rotates
    # longrope: divide each frequency, in a sequence within the original length and in a longer one.
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    # Queries are multiplied by `1 + query_growth * log(1 + position // original_length)`.
    query_growth: float = 0.0
    # M-RoPE: how many frequencies turn with time, an image's rows and its columns. They alternate,
    # and time has any that are left over. In text, all three positions are equal.
    sections: tuple[int, ...] = ()

    def num_pairs(self, head_dim: int) -> int:
        """Proportional RoPE spans the whole head, and gives its last pairs a frequency of zero."""
        return (head_dim if self.kind == "proportional" else int(head_dim * self.fraction)) // 2


def rotation_at(ctx: Context, rope: Rope, head_dim: int) -> Rotation:
    """Computes the rotation at the context's positions, once for all layers that share it."""
    positions, frequencies = ctx.positions, _frequencies(rope, 2 * rope.num_pairs(head_dim))
    assert ctx.known_lengths is not None
    angles = positions[..., None].astype(jnp.float32) * frequencies
    if rope.sections and ctx.rope_offsets is not None:
        turn, axis = np.divmod(np.arange(len(frequencies)), 3)
        offsets = ctx.rope_offsets[..., np.where(turn < np.array(rope.sections)[axis], axis, 0)]
        angles = (positions[..., None] + offsets).astype(jnp.float32) * frequencies
    if rope.kind == "longrope":
        is_long = ctx.known_lengths[..., None] > rope.original_length
        short, long = np.array([rope.short_factors, rope.long_factors], np.float32)
        angles /= jnp.where(is_long, long, short)
    rotation = Rotation(jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude)
    if rope.query_growth:
        spans = (positions // rope.original_length).astype(jnp.float32)
        rotation = rotation._replace(query_factor=1 + rope.query_growth * jnp.log1p(spans))
    # Without the barrier, XLA computes the sines again inside every layer.
    return jax.lax.optimization_barrier(rotation)


def _frequencies(rope: Rope, head_dim: int) -> np.ndarray:
    """Radians for each position, `[head_dim / 2]`."""
    pair = np.arange(head_dim // 2)
    base = rope.theta ** (-2 * pair / head_dim) * (rope.kind != "none")
    if rope.kind == "proportional":
        base *= pair < rope.fraction * head_dim // 2
    if rope.kind == "llama3":
        turns = base * rope.original_length / (2 * math.pi)
        stretched = (rope.fast_turns - turns) / (rope.fast_turns - rope.slow_turns)
    elif rope.kind == "yarn":
        first, last = (
            head_dim / 2 * math.log(rope.original_length / (2 * math.pi * turns), rope.theta)
            for turns in (rope.fast_turns, rope.slow_turns)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        stretched = (pair - first) / (last - first or 0.001)
    else:
        stretched = np.ones_like(base)
    stretched = np.clip(stretched, 0, 1)
    return (base * (1 - stretched) + base / rope.factor * stretched).astype(np.float32)


_ORIGINAL = "original_max_position_embeddings"
_COMMON = {"type", "rope_type", "rope_theta", "partial_rotary_factor", "factor", _ORIGINAL}
_FIELDS = {
    "default": set(),
    "linear": set(),
    "proportional": set(),
    "llama3": {"low_freq_factor", "high_freq_factor"},
    "longrope": {"short_factor", "long_factor", "attention_factor"},
    "yarn": {
        *("beta_fast", "beta_slow", "truncate", "finetuned"),
        *("attention_factor", "attn_factor", "mscale", "mscale_all_dim"),
    },
}


def rope_section(raw: Mapping[str, Any]) -> str:
    """Returns the key under which a config has its RoPE settings."""
    return "rope_scaling" if raw.get("rope_scaling") else "rope_parameters"


def read_rope(raw: dict[str, Any], max_positions: int, check: Checks) -> tuple[Rope, int]:
    """Also returns the context length, which linear and YaRN scaling extend."""
    section = rope_section(raw)
    given = raw.get(section) or {}
    if not isinstance(given, dict):
        check.refuse(section, "an object", given)
    layers = (
        {name: raw.get(name) for name in ("rope_theta", "partial_rotary_factor")},
        given,
        {_ORIGINAL: raw.get(_ORIGINAL)},
    )
    fields = {name: value for layer in layers for name, value in layer.items() if value is not None}
    kind = check.choice(
        "rope_type", fields.get("rope_type", fields.get("type", "default")), _FIELDS
    )
    if unknown := sorted(fields.keys() - _COMMON - _FIELDS[kind]):
        check.refuse(section, f"free of settings that {kind} RoPE does not have", unknown)
    fraction = check.positive("partial_rotary_factor", fields.get("partial_rotary_factor", 1))
    rope, max_positions = _read_kind(kind, fields, max_positions, check)
    return replace(rope, fraction=fraction), max_positions


def _read_kind(
    kind: str, fields: dict[str, Any], max_positions: int, check: Checks
) -> tuple[Rope, int]:
    def number(name: str, default: float | None = None) -> float:
        return check.positive(name, fields.get(name, default))

    def numbers(name: str) -> tuple[float, ...]:
        if not isinstance(given := fields.get(name), list):
            check.refuse(name, "a list of numbers", given)
        return tuple(check.positive(f"each of {name}", value) for value in given)

    theta = number("rope_theta", 10000.0)
    if kind == "default":
        return Rope(theta), max_positions
    if kind == "proportional":
        return Rope(theta, kind, number("factor", 1)), max_positions
    if kind == "linear":
        return Rope(theta, kind, number("factor")), int(max_positions * max(1, number("factor")))
    original = check.integer(_ORIGINAL, fields.get(_ORIGINAL, max_positions), 1)
    if kind == "llama3":
        slow, fast = number("low_freq_factor"), number("high_freq_factor")
        if fast <= slow:
            check.refuse("high_freq_factor", "above low_freq_factor", fast)
        return Rope(theta, kind, number("factor"), original, slow, fast), max_positions

    factor = number("factor", max_positions / original)
    if kind == "longrope":
        amplitude = math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
        rope = Rope(theta, kind, 1, original, amplitude=number("attention_factor", amplitude))
        short, long = numbers("short_factor"), numbers("long_factor")
        return replace(rope, short_factors=short, long_factors=long), max_positions
    growth = 0.1 * math.log(max(factor, 1))
    amplitude = 1 + growth
    if fields.get("mscale") and fields.get("mscale_all_dim"):
        amplitude = (1 + growth * number("mscale")) / (1 + growth * number("mscale_all_dim"))
    # `attention_factor` replaces the amplitude, whereas `attn_factor` multiplies it, as in YaRN's
    # own code and in vLLM. DeepSeek-R1-0528-Qwen3-8B gives the value that makes the product 1.
    amplitude *= number("attn_factor", 1)
    rope = Rope(
        theta,
        kind,
        factor,
        original,
        slow_turns=number("beta_slow", 1),
        fast_turns=number("beta_fast", 32),
        truncate=check.flag("truncate", fields.get("truncate", True)),
        amplitude=number("attention_factor", amplitude),
    )
    return rope, max(max_positions, int(original * factor))
