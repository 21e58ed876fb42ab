"""The sizes that every decoder has. A family subclasses `ModelConfig` for settings of its own."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from jaxllm.layers.rope import Rope, read_rope
from jaxllm.layers.sharding import Placement
from jaxllm.models.model import PREFIX, Model
from jaxllm.weights.formats.json_file import ConfigSection

if TYPE_CHECKING:
    from jaxllm.models.idefics3 import VisionConfig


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
    rope: Rope
    tied_embeddings: bool
    stored_dtype: str | None
    # In a checkpoint that also reads images: its tower, and the start of the decoder's names.
    vision: "VisionConfig | None" = None
    weight_prefix: str = PREFIX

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
        if num_heads % num_kv_heads:
            hf.check.refuse("num_key_value_heads", f"a divisor of {num_heads} heads", num_kv_heads)
        if head_dim % 2 or head_dim > 256:
            hf.check.refuse("head_dim", "even and at most 256", head_dim)
        rope, max_positions = read_rope(hf.raw, hf.size("max_position_embeddings"), hf.check)
        return cls(
            family=family,
            vocab_size=hf.size("vocab_size"),
            hidden_size=hidden_size,
            ffn_size=hf.size("intermediate_size"),
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            windows=_read_windows(hf, first_windowed),
            max_positions=max_positions,
            norm_eps=hf.check.number("rms_norm_eps", hf.raw.get("rms_norm_eps", 1e-6), 0),
            rope=rope,
            tied_embeddings=hf.flag("tie_word_embeddings"),
            stored_dtype=str(hf.get("dtype") or hf.get("torch_dtype") or "") or None,
            **own,
        )

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    def build(self, placement: Placement) -> Model:
        """Returns the abstract, unquantised model."""
        return self.family(self, placement)

    def first_layer(self, placement: Placement) -> Model:
        """Builds the model with only its first layer, which is quick and shows the shapes."""
        return replace(self, windows=self.windows[:1]).build(placement)

    def within_window(self, limit: int | None) -> Self:
        if limit is None:
            return self
        return replace(self, windows=tuple(min(window or limit, limit) for window in self.windows))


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
