"""Packs a step's plan into one int32 array, which the host writes and the device reads."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.runner.slot_settings import NEUTRAL, RECORD, make_record
from jaxllm.scheduler.plan import NO_ADAPTER, Limits, PageEdit, StepPlan

_EDITS_PER_BATCH = 1024
_FROM_DEVICE = -1
_COLUMNS = 7  # the first fields of `ForwardBatch`, which have one word for each row
_SHORT = 72  # rows, tokens and edits in a short batch. The last of each is unused


class ForwardBatch(NamedTuple):
    """Views of the packed array. A row is a decode or a prefill chunk; unused ones are empty."""

    slot: Any  # [rows]
    start: Any  # [rows] position of the first token, where the host knows it
    num_tokens: Any  # [rows]
    token_end: Any  # [rows] running sum of `num_tokens`
    num_nodes: Any  # [rows] how many of the row's last tokens need logits
    node_end: Any  # [rows] running sum of `num_nodes`
    proposes: Any  # [rows] 1 if a drafter may write KV after the row's tokens
    settings: Any  # [rows, words of a settings record]
    token_ids: Any  # [tokens] those of chunks
    rope_offsets: Any  # [tokens, 3] the same; without M-RoPE the last axis is empty
    page_edits: Any  # [4, edits] tables, slots, indices and pages

    @property
    def is_decode(self) -> jax.Array:
        return self.start == _FROM_DEVICE

    def past(self, slot_lengths: jax.Array) -> jax.Array:
        """Returns, for each row, how many tokens had KV before this step."""
        return jnp.where(self.is_decode, slot_lengths[self.slot], self.start)


def locate(counts: jax.Array, ends: jax.Array, size: int) -> tuple[jax.Array, ...]:
    """Maps `size` items, laid out row after row, to their row, offset and whether they are real."""
    index = jnp.arange(size, dtype=jnp.int32)
    is_real = index < ends[-1]
    row = jnp.where(is_real, (index[:, None] >= ends[None]).sum(1, dtype=jnp.int32), 0)
    return row, jnp.where(is_real, index - (ends - counts)[row], 0), is_real


class Shortening(NamedTuple):
    """Compresses a small batch by leaving out repeated padding: the GPU idles during the copy."""

    kept: np.ndarray  # the words of a full batch that a short one has
    source_index: np.ndarray  # for each word of a full batch, its index in a short one


@dataclass(frozen=True)
class Layout:
    """Where each part of a `ForwardBatch` lies. It is the same for every bucket."""

    max_rows: int
    max_tokens: int
    num_rope_axes: int = 0

    @classmethod
    @cache
    def of(cls, limits: Limits, has_mrope: bool = False) -> "Layout":
        return cls(limits.max_num_seqs, limits.max_num_batched_tokens, 3 * has_mrope)

    @property
    def size(self) -> int:
        per_row, per_token = _COLUMNS + RECORD.itemsize // 4, 1 + self.num_rope_axes
        return per_row * self.max_rows + per_token * self.max_tokens + 4 * _EDITS_PER_BATCH

    @property
    def edits_at(self) -> int:
        return self.size - 4 * _EDITS_PER_BATCH

    def view(self, packed: np.ndarray | jax.Array) -> ForwardBatch:
        rows, edits_at = self.max_rows, self.edits_at
        offsets_at = edits_at - self.num_rope_axes * self.max_tokens
        tokens_at = offsets_at - self.max_tokens
        return ForwardBatch._make(
            [
                *(packed[i * rows : (i + 1) * rows] for i in range(_COLUMNS)),
                packed[_COLUMNS * rows : tokens_at].reshape(rows, -1),
                packed[tokens_at:offsets_at],
                packed[offsets_at:edits_at].reshape(self.max_tokens, self.num_rope_axes),
                packed[edits_at:].reshape(4, -1),
            ]
        )

    @cached_property
    def short(self) -> Shortening:
        source = np.arange(self.size, dtype=np.int32)
        *parts, edits = self.view(source)
        for part in (*parts, edits.T):
            part[_SHORT:] = part[:_SHORT][-1]
        return Shortening(*np.unique(source, return_inverse=True))


class StepInputs(NamedTuple):
    arrays: list[np.ndarray]  # the plan is in the last; those before carry overflowing page edits
    num_tokens: int
    num_results: int
    is_plain: bool  # every result is the arg-max of the raw logits, and no more
    has_processors: bool  # some row has penalty tables, top-k, top-p or processed scores
    has_logprobs: bool
    has_adapters: bool
    is_short: bool  # there is one array, with only the words `Layout.short.kept`
    batch: ForwardBatch

    def row_of(self) -> dict[int, int]:
        """Maps each slot to its batch row."""
        used = np.count_nonzero(self.batch.num_tokens)
        return dict(zip(self.batch.slot[:used].tolist(), range(used), strict=True))


class InputBuilder:
    """Packs plans. It remembers each slot's sampling settings, so a step only gathers them."""

    def __init__(self, layout: Layout, vocab_size: int) -> None:
        self._layout = layout
        self._vocab_size = vocab_size
        self._settings = np.full(layout.max_rows, NEUTRAL)
        # NumPy copies plain words many times as fast as records.
        self._words = self._settings[:, None].view(np.int32)
        self._empty = np.zeros(layout.size, np.int32)
        empty = layout.view(self._empty)
        empty.settings[:] = self._words
        empty.page_edits[1] = layout.max_rows  # no such slot, so the device drops the edit
        self._steady: tuple[object, StepInputs] | None = None

    def pack(self, plan: StepPlan) -> StepInputs:
        """Returns the last step's object again if the same rows just go on decoding. Their tokens
        and lengths are on the device, so nothing in the batch changes."""
        if plan.chunks or plan.setups or plan.page_edits:
            self._steady = None
            return self._pack(plan)
        rows = list(plan.decodes.items()), plan.proposing
        if not self._steady or self._steady[0] != rows:
            self._steady = rows, self._pack(plan)
        return self._steady[1]

    def _pack(self, plan: StepPlan) -> StepInputs:
        for setup in plan.setups:
            self._settings[setup.slot] = make_record(setup, self._vocab_size)
        edits = plan.page_edits
        starts = range(0, max(1, len(edits)), _EDITS_PER_BATCH)
        arrays = [self.with_edits(edits[i : i + _EDITS_PER_BATCH]) for i in starts]
        batch = self._layout.view(arrays[-1])

        decodes = slice(len(plan.decodes))
        batch.slot[decodes], batch.start[decodes] = list(plan.decodes), _FROM_DEVICE
        batch.num_nodes[decodes] = list(plan.decodes.values())
        batch.num_tokens[decodes] = batch.num_nodes[decodes]
        chunks = sorted(plan.chunks, key=lambda chunk: not chunk.samples)  # results come first
        at = int(batch.num_tokens.sum())
        for row, (slot, start, token_ids, samples, _, offsets) in enumerate(
            chunks, len(plan.decodes)
        ):
            batch.slot[row], batch.start[row] = slot, start
            batch.num_tokens[row], batch.num_nodes[row] = len(token_ids), samples
            batch.token_ids[at : at + len(token_ids)] = token_ids
            if offsets is not None:
                own = offsets.take(range(start, start + len(token_ids)), axis=0, mode="clip")
                batch.rope_offsets[at : at + len(token_ids)] = own
            at += len(token_ids)
        if plan.proposing:
            slots = batch.slot[: plan.num_rows].tolist()
            batch.proposes[: plan.num_rows] = [slot in plan.proposing for slot in slots]
        np.cumsum(batch.num_tokens, out=batch.token_end)
        np.cumsum(batch.num_nodes, out=batch.node_end)

        batch.settings[: plan.num_rows] = self._words[batch.slot[: plan.num_rows]]
        settings = batch.settings[: plan.num_rows].view(RECORD)[:, 0]
        num_results = int(np.count_nonzero(batch.num_nodes))
        is_short = max(at, plan.num_rows, len(edits)) < _SHORT
        return StepInputs(
            [arrays[0][self._layout.short.kept]] if is_short else arrays,
            num_tokens=int(batch.token_end[-1]),
            num_results=num_results,
            is_plain=bool(settings["is_plain"][:num_results].all()),
            has_processors=bool(settings["has_processors"][:num_results].any()),
            has_logprobs=bool((settings["logprobs"] >= 0).any()),
            has_adapters=bool((settings["adapter"] > NO_ADAPTER).any()),
            is_short=is_short,
            batch=batch,
        )

    def with_edits(self, edits: list[PageEdit]) -> np.ndarray:
        """Returns a full-size batch with these page edits and no rows."""
        # Always a fresh array: on a CPU the device may share it while the step runs.
        packed = self._empty.copy()
        view = packed[self._layout.edits_at :].reshape(4, -1)
        view[:, : len(edits)] = np.array(edits, np.int32).reshape(-1, 4).T
        return packed
