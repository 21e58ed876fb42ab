"""Answers a plan's `LogitsRequest`s from the hidden states that a step leaves.

They run in blocks of a fixed size, so a prompt of any length needs little device memory.
"""

from collections.abc import Callable, Sequence
from itertools import batched, groupby
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.runner.context import StepContext
from jaxllm.runner.input_batch import StepInputs
from jaxllm.runner.logits import apply_logits_processors, checked, without_padding
from jaxllm.runner.slot_settings import read_records
from jaxllm.runner.state import State, StepSpec, Weights
from jaxllm.sampling.logprobs import score
from jaxllm.sampling_params import MAX_BEAM_WIDTH
from jaxllm.scheduler.plan import LogitsRequest, LogitsResult, Logprobs
from pallas_kernels.top_k import top_k

type Head = Literal["scores", "beam", "pooled"]  # each has its own programs
type Answer[Array] = LogitsResult[Array] | Array  # the latter if pooled: [tokens, values]

HEADS: tuple[Head, ...] = "scores", "beam", "pooled"
BLOCK_SIZES = 8, 64
_HEAD_OF_KIND = {"prompt": "scores", "path": "scores", "beam": "beam", "pooled": "pooled"}
_CONTINUATIONS = 2 * MAX_BEAM_WIDTH  # of each beam; the spare ones replace those that end it
_MAX_PENDING_LOGITS = 2  # blocks of a step that may wait on the device


class Item(NamedTuple):
    """One token whose logits are needed. A block is an int32 array with a row for each."""

    row: int
    offset: int
    target: int
    logprobs: int  # -1: none


def compute_logits(
    spec: StepSpec, weights: Weights, state: State, block: jax.Array, *, head: Head
) -> Answer[jax.Array]:
    model, _, constants = weights
    batch, (row, offset, token, wanted) = spec.layout.view(state.packed), block.T
    hidden = state.hidden[(batch.token_end - batch.num_tokens)[row] + offset]
    hidden = jnp.asarray(model.norm(hidden))
    if head == "pooled":
        return model.pooled(hidden)
    raw = model.logits(hidden, StepContext(spec.target))
    if head == "scores":
        return LogitsResult(score(raw, token, wanted, spec.target), raw)

    # As in `transformers`, a beam's logits processors apply to log-probabilities, which are not
    # normalised again.
    logprobs, slot = jax.nn.log_softmax(raw), batch.slot[row]
    real = without_padding(logprobs, constants)
    penalties = read_records(batch.settings[row]).penalties
    allowed = apply_logits_processors(
        logprobs, constants, state, slot, slot, batch.start[row] + offset + 1, penalties
    )
    gains, ids, _ = top_k(allowed, min(_CONTINUATIONS, raw.shape[1]), spec.target)
    chosen = jnp.take_along_axis(logprobs, ids, axis=1, mode="clip")
    scores = score(raw, token, wanted, spec.target)._replace(logprob=chosen)
    return LogitsResult(scores, raw, ids.at[:, 0].set(checked(ids[:, 0], real)), gains)


def most_bytes(spec: StepSpec) -> int:
    """Bounds the logits on a device: those of the steps in flight, and the block being computed."""
    return (
        (max(2, spec.limits.num_stages) * _MAX_PENDING_LOGITS + 1)
        * BLOCK_SIZES[-1]
        * spec.config.vocab_size
        * 4
    )


def blank_block(size: int) -> np.ndarray:
    return np.full((size, len(Item._fields)), Item(0, 0, 0, -1), np.int32)


class PendingLogits:
    """Launches the blocks, and later splits their rows among the `LogitsRequest`s."""

    def __init__(
        self,
        logits_requests: list[LogitsRequest],
        inputs: StepInputs,
        launch: Callable[[np.ndarray, Head], Answer[jax.Array]],
    ) -> None:
        self._requests = logits_requests
        self._blocks: list[tuple[Sequence[int], Answer[Any]]] = []
        self._with_logits: list[int] = []  # blocks
        row_of = inputs.row_of() if logits_requests else {}
        for head in HEADS:
            items = [
                (owner, Item(row_of[r.slot], at, target, -1 if r.logprobs is None else r.logprobs))
                for owner, r in enumerate(logits_requests)
                if _HEAD_OF_KIND[r.kind] == head
                for at, target in enumerate(r.targets, r.offset)
            ]
            for group in batched(items, BLOCK_SIZES[-1]):
                block = blank_block(min(size for size in BLOCK_SIZES if size >= len(group)))
                owners, block[: len(group)] = zip(*group, strict=True)
                self._keep(owners, launch(block, head))

    def read(self) -> list[Answer[np.ndarray]]:
        pieces: list[list[Answer[np.ndarray]]] = [[] for _ in self._requests]
        for owners, pending in self._blocks:
            logits_result, start = jax.tree.map(np.asarray, pending), 0
            for owner, own in groupby(owners):
                rows = slice(start, start := start + len(list(own)))
                pieces[owner].append(_rows_of(logits_result, rows, self._requests[owner]))
        return [
            each[0] if len(each) == 1 else jax.tree.map(lambda *parts: np.concatenate(parts), *each)
            for each in pieces
        ]

    def _keep(self, owners: Sequence[int], logits_result: Answer[jax.Array]) -> None:
        if any(self._requests[owner].wants_logits for owner in owners):
            self._with_logits.append(len(self._blocks))
        elif isinstance(logits_result, LogitsResult):
            logits_result = logits_result._replace(logits=None)
        for array in jax.tree.leaves(logits_result):
            array.copy_to_host_async()
        self._blocks.append((owners, logits_result))
        if len(self._with_logits) > _MAX_PENDING_LOGITS:
            oldest = self._with_logits.pop(0)
            self._blocks[oldest] = jax.device_get(self._blocks[oldest])


def _rows_of(block: Answer[np.ndarray], rows: slice, request: LogitsRequest) -> Answer[np.ndarray]:
    if isinstance(block, np.ndarray):
        return block[rows]
    scores, logits, *beam = block
    # A view of the logits would keep those of the whole block alive.
    own = logits[rows].copy() if request.wants_logits and logits is not None else None
    continuations = (None if array is None else array[rows] for array in beam)
    return LogitsResult(Logprobs._make([array[rows] for array in scores]), own, *continuations)
