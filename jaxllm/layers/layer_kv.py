"""Describes the keys and values of one attention layer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerKV:
    """What a layer attends to."""

    window: int | None
    num_heads: int
    head_dim: int
    is_key_also_value: bool = False  # one projection gives both, before the norms and RoPE
    source: int | None = None  # the earlier layer whose KV it reads, if it has none of its own

    @property
    def num_projections(self) -> int:
        """How many of K and V the layer computes from its input."""
        return 0 if self.source is not None else 1 if self.is_key_also_value else 2

    def width(self, num_shards: int) -> int:
        """Counts one token's values on one device. Heads are repeated if they are too few."""
        return max(1, self.num_heads // num_shards) * 2 * self.head_dim
