"""What the delta rule takes."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax

NO_STATE = 0  # reads as zeros, whatever is written to it
TILE = 64  # the most tokens of a prompt that are solved for together


class DeltaInputs(NamedTuple):
    """A *group* of value heads shares a key head."""

    q: jax.Array  # [tokens, key heads, key size]
    k: jax.Array  # the same, and of unit length
    v: jax.Array  # [tokens, key heads, group, value size]
    log_decay: jax.Array  # [tokens, key heads, group] float32
    beta: jax.Array  # the same


class Updates(NamedTuple):
    """What the step's decode tokens would do to their states, in float32. The leading axes are
    `[layers, tokens]`."""

    k: jax.Array
    delta: jax.Array
    decay: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StatePlan:
    """Which states a step's tokens read and write. Decodes come first, then chunks of prompts."""

    source: jax.Array  # [tokens] the state before each one's row
    # [2, tokens] where the state after each one is stored: the sequence's own, and a snapshot.
    destinations: jax.Array
    # [decode tokens at most, depth + 1] each one's ancestors from the root on, itself, and then -1.
    paths: jax.Array
    num_decode_tokens: jax.Array  # [1]
    rows: jax.Array  # [3, rows] each one's first token, its number of tokens, and its position
    chunk_rows: jax.Array  # [2] the range of those that are chunks
    page_size: int = field(metadata={"static": True})  # a chunk stores only where it or a page ends
    only_decodes: bool = field(default=False, metadata={"static": True})  # each of one token


class Commits(NamedTuple):
    """The accepted paths of some rows."""

    state: jax.Array  # [rows] is updated in place; `NO_STATE` in unused rows
    tokens: jax.Array  # [rows, depth + 1] their places in the log, and then -1
    snapshots: jax.Array  # [rows, depth + 1] where else the state after each is stored
