"""What the causal convolution takes."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.delta_rule import NO_STATE

EPS = 1e-6  # in the norm of a query or a key


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Conv:
    """A layer's parameters."""

    # [channels, 1, taps], for the queries, then the keys, then the values of all devices' heads.
    weight: jax.Array
    first_head: jax.Array  # [1] int32: where this device's key heads start among those
    log_rate: jax.Array  # [key heads * group] float32
    step_bias: jax.Array  # the same
    key_size: int = field(metadata={"static": True})
    value_size: int = field(metadata={"static": True})
    group: int = field(metadata={"static": True})

    @property
    def num_heads(self) -> int:
        """This device's key heads."""
        return len(self.log_rate) // self.group

    @property
    def num_channels(self) -> int:
        """Of one key head."""
        return 2 * self.key_size + self.group * self.value_size


class ConvCache(NamedTuple):
    tails: jax.Array  # [layers, states, key heads, taps - 1, channels], oldest first
    logged: jax.Array  # [layers, decode tokens, key heads, channels] the inputs of a step's decodes

    def or_nowhere(self, places: jax.Array) -> jax.Array:
        """Turns `NO_STATE` into an index that a scatter drops."""
        return jnp.where(places == NO_STATE, self.tails.shape[1], places)
