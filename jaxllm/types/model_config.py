"""The shape of a decoder, free of any file format's spelling."""

from dataclasses import dataclass, replace

from jaxllm.types.quantization import Scheme

LINEARS = ("qkv", "out", "gate_up", "down")  # of a layer


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding: `theta`, and how it is stretched over a longer context."""

    theta: float = 10000.0
    kind: str = "default"  # or linear, llama3, yarn
    factor: float = 1.0
    original_length: int = 0  # llama3 and yarn: the context before stretching
    # llama3 and yarn: frequencies that turn fewer than `slow_turns` times within that context are
    # stretched fully, those that turn more than `fast_turns` times not at all.
    slow_turns: float = 1.0
    fast_turns: float = 1.0
    truncate: bool = True  # yarn: round those two edges to whole dimensions
    amplitude: float = 1.0  # yarn: scales queries and keys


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
    rope: Rope = Rope()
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
