"""The shape of a decoder, free of any file format's spelling."""

from dataclasses import dataclass, field, replace

from jaxllm.layers.rope import Rope
from jaxllm.quantization.config import Scheme

LINEARS = ("qkv", "out", "gate_up", "down")  # of a layer


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    ffn_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # for each layer, its sliding window if it has one
    max_positions: int
    norm_eps: float = 1e-6
    rope: Rope = field(default_factory=Rope)
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    tied_embeddings: bool = False
    stored_dtype: str | None = None
    schemes: tuple[tuple[Scheme | None, ...], ...] = ()  # by layer and `LINEARS`, if any has one
    has_fp8_kv: bool = False
    # Only the checkpoint asks for that cache, so the loader drops it if the weights do not suit it.
    # This is false once the model is loaded.
    is_fp8_kv_optional: bool = False
    has_kv_scales: bool = False  # which that cache's keys and values are divided by

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    def scheme(self, layer: int, linear: str) -> Scheme | None:
        return self.schemes[layer][LINEARS.index(linear)] if self.schemes else None

    def quantized(self, scheme: Scheme) -> "ModelConfig":
        return replace(self, schemes=((scheme,) * len(LINEARS),) * self.num_layers)

    def within_window(self, limit: int | None) -> "ModelConfig":
        if limit is None:
            return self
        return replace(self, windows=tuple(min(window or limit, limit) for window in self.windows))


@dataclass(frozen=True)
class HeadsShape:
    """Medusa heads."""

    num_heads: int
    num_blocks: int  # in each head
    num_projections: int  # 0: they use the model's; 1: they share one; otherwise one for each
    vocab_size: int  # less than the model's if they draft only some tokens
    scheme: Scheme | None = None  # of all their weights
