"""The sizes that every decoder has. A family subclasses `ModelConfig` for settings of its own."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Protocol, Self

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError, ConfigError
from jaxllm.layers.delta_net import DeltaNetConfig
from jaxllm.layers.layer_kv import LayerKV
from jaxllm.layers.moe import MoEConfig
from jaxllm.layers.rope import Rope, read_rope
from jaxllm.layers.sharding import Placement
from jaxllm.models.model import LM_HEAD, Model
from jaxllm.models.multimodal import is_of_unused_tower, with_plain_lm_head
from jaxllm.models.pooling import PoolerConfig, is_of_bare_decoder, with_model_prefix
from jaxllm.models.user_model import build_abstract
from jaxllm.weights.formats.json_file import ConfigSection
from jaxllm.weights.tensors import some
from jaxllm.weights.weight_map import WeightMap

if TYPE_CHECKING:
    from jaxllm.models.idefics3 import VisionConfig
    from jaxllm.models.qwen_vision import QwenVisionConfig


class Tower(Protocol):
    """A vision tower, as loading and updating see it."""

    def weight_map(self) -> WeightMap: ...


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    family: type[Model]
    vocab_size: int
    hidden_size: int
    ffn_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # for each layer, its sliding window if it has one
    max_positions: int
    norm_eps: float
    ropes: tuple[Rope, ...]  # for each layer
    tied_embeddings: bool
    stored_dtype: str | None
    vision: "VisionConfig | QwenVisionConfig | None" = None  # the tower, if it reads images
    has_unused_towers: bool = False  # a multimodal checkpoint that is loaded for text alone
    num_draft_layers: int = 0  # which a checkpoint has after its last layer, and are not loaded
    moe: MoEConfig | None = None
    is_expert_parallel: bool = False
    recurrent: DeltaNetConfig | None = None
    pooler: PoolerConfig | None = None  # if it was made to embed or classify

    @classmethod
    def of(
        cls,
        family: type[Model],
        *,
        vocab_size: int,
        hidden_size: int,
        num_layers: int,
        num_heads: int,
        max_positions: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        ffn_size: int | None = None,
        windows: Sequence[int | None] | None = None,
        norm_eps: float = 1e-6,
        tied_embeddings: bool = False,
        **own: Any,
    ) -> Self:
        """Describes a user's model. `own` are the fields of a subclass."""
        check = Checks(ConfigError, "ModelConfig: ")
        if not (isinstance(family, type) and issubclass(family, Model)):
            check.refuse("family", "a subclass of jaxllm.Model", family)

        def size(name: str, value: object, default: int | None = None) -> int:
            return check.integer(name, default if value is None else value, 1, 2**30)

        hidden_size, num_heads = size("hidden_size", hidden_size), size("num_heads", num_heads)
        num_kv_heads = size("num_kv_heads", num_kv_heads, num_heads)
        head_dim = size("head_dim", head_dim, hidden_size // num_heads)
        check_heads(check, "num_kv_heads", num_heads, num_kv_heads, head_dim)
        windows = [None] * size("num_layers", num_layers) if windows is None else windows
        if not isinstance(windows, Sequence) or len(windows) != size("num_layers", num_layers):
            check.refuse("windows", f"a list of {num_layers} entries", windows)
        return cls(
            family=family,
            vocab_size=size("vocab_size", vocab_size),
            hidden_size=hidden_size,
            ffn_size=size("ffn_size", ffn_size, 4 * hidden_size),
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            windows=tuple(w if w is None else size("each of windows", w) for w in windows),
            max_positions=size("max_positions", max_positions),
            norm_eps=check.number("norm_eps", norm_eps, 0),
            ropes=(Rope(),) * num_layers,
            tied_embeddings=check.flag("tied_embeddings", tied_embeddings),
            stored_dtype=None,
            **own,
        )

    @classmethod
    def from_hf(
        cls, family: type[Model], hf: ConfigSection, first_windowed: int | None = None, **own: Any
    ) -> Self:
        """Reads the fields that all families spell alike. `own` are those of the subclass.

        `sliding_window` applies from the layer `first_windowed` on, or where `layer_types` says.
        With `None` it is ignored.
        """
        hf.forbid("dual_chunk_attention_config", "rope_interleaved")
        hf.among("is_causal", True, None)
        hidden_size, num_heads = hf.size("hidden_size"), hf.size("num_attention_heads")
        num_kv_heads = hf.size("num_key_value_heads", num_heads)
        head_dim = hf.size("head_dim", hidden_size // num_heads)
        check_heads(hf.check, "num_key_value_heads", num_heads, num_kv_heads, head_dim)
        rope, max_positions = _read_rope(family, hf, head_dim)
        windows = _read_windows(hf, first_windowed)
        return cls(
            family=family,
            vocab_size=hf.size("vocab_size"),
            hidden_size=hidden_size,
            ffn_size=hf.size("intermediate_size"),
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            windows=windows,
            max_positions=max_positions,
            norm_eps=hf.check.number("rms_norm_eps", hf.raw.get("rms_norm_eps", 1e-6), 0),
            ropes=(rope,) * len(windows),
            tied_embeddings=hf.flag("tie_word_embeddings"),
            stored_dtype=str(hf.get("dtype") or hf.get("torch_dtype") or "") or None,
            **own,
        )

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def layer_kvs(self) -> tuple[LayerKV | None, ...]:
        """A recurrent layer has none."""
        recurrent = self.recurrent.layers if self.recurrent else ()
        kvs = (LayerKV(window, self.num_kv_heads, self.head_dim) for window in self.windows)
        return tuple(None if index in recurrent else kv for index, kv in enumerate(kvs))

    @property
    def routed_shape(self) -> tuple[int, ...]:
        """The shape of one token's `routed_experts`. It is empty if the model has no experts."""
        return (self.num_layers, self.moe.routing.top_k) if self.moe else ()

    @property
    def has_mrope(self) -> bool:
        """Whether an image's tokens have positions for their row and column."""
        return self.vision is not None and bool(self.ropes[0].sections)

    @property
    def num_deepstack_layers(self) -> int:
        """How many of the first layers are followed by more of an image's features."""
        return len(self.vision.deepstack_layers) if self.vision else 0

    @property
    def rope_amplitude(self) -> float:
        """The most that RoPE scales a key by."""
        return max(1, *(rope.amplitude for rope in self.ropes))

    @property
    def short_context(self) -> int | None:
        """The length past which LongRoPE takes other factors, for all of a sequence's tokens."""
        return next((rope.original_length for rope in self.ropes if rope.kind == "longrope"), None)

    def with_local_rope(self, hf: ConfigSection) -> Self:
        """Gives the layers that have a window the RoPE of `hf`, which `split_ropes` returned."""
        local, max_positions = _read_rope(self.family, hf, self.head_dim)
        pairs = zip(self.windows, self.ropes, strict=True)
        ropes = tuple(local if window else rope for window, rope in pairs)
        return replace(self, ropes=ropes, max_positions=min(self.max_positions, max_positions))

    def renamed[T](self, tensors: Mapping[str, T]) -> dict[str, T]:
        """Gives tensors the names that the family's `weight_names` have."""
        names = list(tensors)
        is_embedder = self.pooler and not self.pooler.labels and self.family.is_built_in()
        if is_embedder and (not self.has_lm_head or is_of_bare_decoder(names)):
            names = list(map(with_model_prefix, names))
        for pattern, usual in self.family.other_names.items():
            names = [re.sub(pattern, usual, name) for name in names]
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise CheckpointError(f"these tensors are given under two names: {some(twice)}")
        return dict(zip(names, tensors.values(), strict=True))

    def without_unused[T](self, tensors: Mapping[str, T]) -> dict[str, T]:
        """Returns the tensors that are loaded, `renamed`."""

        def is_unused(name: str) -> bool:
            is_ignored = any(fnmatchcase(name, each) for each in self.family.ignored_tensors)
            is_ignored |= not self.has_lm_head and with_plain_lm_head(name) == LM_HEAD
            return is_ignored or (self.has_unused_towers and is_of_unused_tower(name))

        drafts = tuple(f"model.layers.{self.num_layers + i}." for i in range(self.num_draft_layers))
        return self.renamed(
            {n: t for n, t in tensors.items() if not is_unused(n) and not n.startswith(drafts)}
        )

    def of_layer(self, index: int) -> Self:
        """Returns the config as this layer sees it, without what only other layers have."""
        moe = self.moe if self.moe and index not in self.moe.dense_layers else None
        recurrent = self.recurrent if self.recurrent and index in self.recurrent.layers else None
        return replace(self, moe=moe, recurrent=recurrent)

    def build(self, placement: Placement) -> Model:
        """Returns the abstract, unquantised model."""
        if self.family.is_built_in():
            return self.family(self, placement)
        return build_abstract(self, placement)

    def build_sample(self, placement: Placement) -> Model:
        """Builds enough of the model to show all its shapes. If the layers are alike that is only
        the first, which is quick. A user's model may have any layers, and is built whole."""
        are_equal = self.family.has_equal_layers and not (self.moe and self.moe.dense_layers)
        if not self.family.is_built_in() or not are_equal:
            return self.build(placement)
        return replace(self, windows=self.windows[:1], ropes=self.ropes[:1]).build(placement)

    def with_expert_parallelism(self, is_enabled: bool) -> Self:
        if is_enabled and self.moe is None:
            raise ConfigError("enable_expert_parallel is set, but this model has no experts")
        return replace(self, is_expert_parallel=is_enabled)

    def with_pooler(self, pooler: PoolerConfig | None) -> Self:
        """A model with no LM head counts as tied, and so holds no second vocabulary table."""
        config = replace(self, pooler=pooler)
        return config if config.has_lm_head else replace(config, tied_embeddings=True)

    @property
    def has_lm_head(self) -> bool:
        return self.pooler is None or self.pooler.has_lm_head

    def within_window(self, limit: int | None) -> Self:
        if limit is None:
            return self
        return replace(self, windows=tuple(min(window or limit, limit) for window in self.windows))


def with_full_attention_every(hf: ConfigSection, period: int) -> ConfigSection:
    """Fills in `layer_types`, so that every layer but each `period`-th has the window."""
    numbers = range(1, hf.size("num_hidden_layers") + 1)
    kinds = ["sliding_attention" if number % period else "full_attention" for number in numbers]
    return hf.with_values(layer_types=hf.get("layer_types", kinds))


def split_ropes(hf: ConfigSection, local_theta: object) -> tuple[ConfigSection, ConfigSection]:
    """Returns the config as the layers without a window read it, and as those with one do.

    `rope_parameters` has an entry for each kind. In older files, scaling is for the former alone.
    """
    kinds = hf.section("rope_parameters")
    if unknown := sorted(kinds.raw.keys() - {"full_attention", "sliding_attention"}):
        hf.check.refuse(
            "rope_parameters", "an object with an entry for each kind of layer", unknown
        )
    full = kinds.section("full_attention").raw | hf.section("rope_scaling").raw
    local = kinds.section("sliding_attention").raw
    return (
        hf.with_values(rope_scaling=None, rope_parameters=full),
        hf.with_values(rope_scaling=None, rope_parameters=local, rope_theta=local_theta),
    )


def check_heads(
    check: Checks, name: str, heads: int, kv_heads: int, head_dim: int, dim_name: str = "head_dim"
) -> None:
    if heads % kv_heads:
        check.refuse(name, f"a divisor of {heads} heads", kv_heads)
    if head_dim % 2 or head_dim > 512:
        check.refuse(dim_name, "even and at most 512", head_dim)


def _read_rope(family: type[Model], hf: ConfigSection, head_dim: int) -> tuple[Rope, int]:
    rope, max_positions = read_rope(hf.raw, hf.size("max_position_embeddings"), hf.check)
    if rope.kind == "proportional":
        hf.check.number("partial_rotary_factor", rope.fraction, 0, 1)
        return rope, max_positions
    if rope.fraction != 1 and not family.has_partial_rope:
        hf.check.refuse("partial_rotary_factor", "1", rope.fraction)
    if not 0 < (size := int(head_dim * rope.fraction)) <= head_dim or size % 2:
        hf.check.refuse("partial_rotary_factor", "an even part of a head", rope.fraction)
    for name, factors in ("short_factor", rope.short_factors), ("long_factor", rope.long_factors):
        if rope.kind == "longrope" and len(factors) != size // 2:
            hf.check.refuse(name, f"a list of {size // 2} numbers", list(factors))
    return rope, max_positions


def _read_windows(hf: ConfigSection, first: int | None) -> tuple[int | None, ...]:
    num_layers, window = hf.size("num_hidden_layers"), None
    if first is not None and hf.get("sliding_window") is not None:
        window = hf.check.integer("sliding_window", hf.get("sliding_window"), 1, 2**30)
    if (kinds := hf.get("layer_types")) is None:
        return tuple(window if layer >= (first or 0) else None for layer in range(num_layers))
    if not isinstance(kinds, list) or len(kinds) != num_layers:
        hf.check.refuse("layer_types", f"a list of {num_layers} entries", kinds)
    windows = {"full_attention": None} | ({"sliding_attention": window} if window else {})
    return tuple(windows[hf.check.choice("layer_types", kind, windows)] for kind in kinds)
