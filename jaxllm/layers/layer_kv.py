"""Describes the keys and values of one attention layer."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from pallas_kernels.paged_attention import Mask

_MOST_LATENT_QUERIES = 32  # a program's sums for this many heads fill its registers


@dataclass(frozen=True)
class LayerKV:
    """What a layer attends to."""

    window: int | None
    num_heads: int
    head_dim: int
    is_key_also_value: bool = False  # one projection gives both, before the norms and RoPE
    source: int | None = None  # the earlier layer whose KV it reads, if it has none of its own
    # In latent attention, a token has one key for all heads, whose first values are the value too.
    # It lies in the pool like the key and the value of a single head.
    latent_size: int = 0
    mask: Mask = field(default_factory=Mask)  # only a drafter's layers have another

    @classmethod
    def of_latent(cls, window: int | None, latent_size: int, rope_dim: int) -> "LayerKV":
        return cls(window, 1, (latent_size + rope_dim) // 2, latent_size=latent_size)

    @property
    def num_projections(self) -> int:
        """How many of K and V the layer computes from its input."""
        return 0 if self.source is not None else 1 if self.is_key_also_value else 2

    def width(self, num_shards: int) -> int:
        """Counts one token's values on one device. Heads are repeated if they are too few."""
        return max(1, self.num_heads // num_shards) * 2 * self.head_dim

    def tile_shape(self, num_queries: int, num_shards: int) -> tuple[int, int]:
        """Returns how many of a device's query heads read their KV together, and a value's size."""
        if not self.latent_size:
            return num_queries // max(1, self.num_heads // num_shards), self.head_dim
        sizes = range(_MOST_LATENT_QUERIES, 0, -1)
        return next(size for size in sizes if num_queries % size == 0), self.latent_size


def joined_layers(
    first: tuple[LayerKV | None, ...], second: tuple[LayerKV | None, ...]
) -> tuple[LayerKV | None, ...]:
    """Numbers the layers of a second model after those of the first."""
    return first + tuple(
        replace(kv, source=len(first) + kv.source) if kv and kv.source is not None else kv
        for kv in second
    )


def kv_owners(layers: Iterable[LayerKV | None]) -> list[int]:
    """Returns, for each layer, the layer whose KV it reads. Usually that is itself."""
    return [kv.source if kv and kv.source is not None else i for i, kv in enumerate(layers)]
