"""A step's plan as one int32 array: written on the host, read on the device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.decoding.sampling import Settings
from jaxllm.types.params import is_greedy
from jaxllm.types.plan import Limits, SlotSetup, StepPlan

_EDITS_PER_PACKET = 1024
_FROM_DEVICE = -1
# The int32 view of a record of this type is a row of `Packet.settings`.
_SETTINGS = np.dtype(
    [
        ("temperature", "f4"),
        ("top_k", "i4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("noise_key", "u4", 2),
        ("logprobs", "i4"),
    ]
)
_NEUTRAL = np.array((0.0, 0, 1.0, 0.0, (0, 0), -1), _SETTINGS)


class Packet(NamedTuple):
    """Views of the packed array. A row is a decode or a chunk; unused rows have no tokens."""

    slot: Any  # [rows]
    start: Any  # [rows] position of the first token, where the host knows it
    num_tokens: Any  # [rows]
    token_end: Any  # [rows] running sum of `num_tokens`
    num_nodes: Any  # [rows] how many of the row's last tokens need logits
    node_end: Any  # [rows] running sum of `num_nodes`
    settings: Any  # [rows, words of a settings record]
    token_ids: Any  # [tokens] those of chunks
    page_edits: Any  # [3, edits] slots, indices and pages

    @property
    def is_decode(self) -> jax.Array:
        return self.start == _FROM_DEVICE

    def past(self, slot_lengths: jax.Array) -> jax.Array:
        """For each row, the tokens that had KV before this step."""
        return jnp.where(self.is_decode, slot_lengths[self.slot], self.start)

    def sampling(self, num_rows: int) -> tuple[Settings, jax.Array]:
        """The first rows' sampling settings, and their `logprobs` with -1 for none."""
        words = self.settings[:num_rows]
        floats = lax.bitcast_convert_type(words, jnp.float32)
        noise_key = lax.bitcast_convert_type(words[:, 4:6], jnp.uint32)
        return Settings(floats[:, 0], words[:, 1], floats[:, 2], floats[:, 3], noise_key), words[
            :, 6
        ]


@dataclass(frozen=True)
class Layout:
    """Where each part of a `Packet` lies. It is the same for every bucket."""

    max_rows: int
    max_tokens: int

    @classmethod
    def of(cls, limits: Limits) -> "Layout":
        return cls(limits.max_num_seqs, limits.max_num_batched_tokens)

    @property
    def size(self) -> int:
        return (
            (6 + _SETTINGS.itemsize // 4) * self.max_rows + self.max_tokens + 3 * _EDITS_PER_PACKET
        )

    def view(self, packed: np.ndarray | jax.Array) -> Packet:
        rows = self.max_rows
        edits_at = self.size - 3 * _EDITS_PER_PACKET
        tokens_at = edits_at - self.max_tokens
        return Packet._make(
            [
                *(packed[i * rows : (i + 1) * rows] for i in range(6)),
                packed[6 * rows : tokens_at].reshape(rows, -1),
                packed[tokens_at:edits_at],
                packed[edits_at:].reshape(3, -1),
            ]
        )


class PackedStep(NamedTuple):
    arrays: list[np.ndarray]  # the plan is in the last; those before carry spare page edits
    num_tokens: int
    num_results: int
    is_plain: bool  # all greedy, and no log-probabilities


class Packer:
    """Remembers each slot's sampling settings, so a step only has to gather them."""

    def __init__(self, layout: Layout, vocab_size: int) -> None:
        self._layout = layout
        self._vocab_size = vocab_size
        self._settings = np.full(layout.max_rows, _NEUTRAL)

    def pack(self, plan: StepPlan) -> PackedStep:
        for setup in plan.setups:
            self._settings[setup.slot] = self._record(setup)
        edits = plan.page_edits
        starts = range(0, max(1, len(edits)), _EDITS_PER_PACKET)
        arrays = [self._with_edits(edits[i : i + _EDITS_PER_PACKET]) for i in starts]
        packet = self._layout.view(arrays[-1])

        rows = [(slot, _FROM_DEVICE, num_nodes, num_nodes) for slot, num_nodes in plan.decodes]
        rows += [(c.slot, c.start, len(c.token_ids), c.is_last) for c in plan.chunks]
        used = slice(len(rows))
        columns = np.array(rows, np.int32).reshape(-1, 4).T
        packet.slot[used], packet.start[used] = columns[:2]
        packet.num_tokens[used], packet.num_nodes[used] = columns[2:]
        np.cumsum(packet.num_tokens, out=packet.token_end)
        np.cumsum(packet.num_nodes, out=packet.node_end)
        for row, chunk in enumerate(plan.chunks, len(plan.decodes)):
            end = packet.token_end[row]
            packet.token_ids[end - len(chunk.token_ids) : end] = chunk.token_ids

        num_results = int(np.count_nonzero(packet.num_nodes))
        settings = packet.settings.view(_SETTINGS)[:, 0]
        settings[:num_results] = self._settings[packet.slot[:num_results]]
        settings[num_results:] = _NEUTRAL
        is_plain = not settings["temperature"].any() and settings["logprobs"].max() < 0
        return PackedStep(arrays, int(packet.token_end[-1]), num_results, bool(is_plain))

    def _with_edits(self, edits: list[tuple[int, int, int]]) -> np.ndarray:
        # Always a fresh array: on a CPU the device may share it while the step runs.
        packed = np.zeros(self._layout.size, np.int32)
        view = self._layout.view(packed).page_edits
        view[0] = self._layout.max_rows  # no such slot, so the device drops the edit
        view[:, : len(edits)] = np.array(edits, np.int32).reshape(-1, 3).T
        return packed

    def _record(self, setup: SlotSetup) -> tuple[object, ...]:
        params = setup.params
        logprobs = -1 if params.logprobs is None else params.logprobs
        if is_greedy(params):
            return 0.0, 0, 1.0, 0.0, setup.noise_key, logprobs
        temperature = min(params.temperature, 1e30)  # stays finite in float32
        top_k = params.top_k if 0 < params.top_k < self._vocab_size else 0
        return temperature, top_k, params.top_p, params.min_p, setup.noise_key, logprobs
