"""Runs the frozen model over examples, for the hidden states that heads read.

They are computed a group at a time and never stored: a million tokens of an 8B model are 8 GB.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from convert.training import frozen
from convert.training.corpus import Example
from convert.training.packing import lay_out, pack, row_width
from jaxllm.models.model import Model, hidden_states_at

NO_LABEL = -1
_GPU_CALL_TOKENS, _CPU_CALL_TOKENS = 8192, 1024


class Batch(NamedTuple):
    hidden: np.ndarray  # [tokens, hidden]
    labels: np.ndarray  # [tokens, heads]; `NO_LABEL` past an example's end

    def pieces(self, size: int, order: np.ndarray | None = None) -> Iterator["Batch"]:
        """Yields batches of one size, so one program serves them. The last is padded unlabelled."""
        order = np.arange(len(self.labels)) if order is None else order
        for at in range(0, len(order), size):
            index = order[at : at + size]
            rows = np.resize(index, size)
            labels = self.labels[rows]
            labels[len(index) :] = NO_LABEL
            yield Batch(self.hidden[rows], labels)


class Features:
    def __init__(self, model: Model, examples: list[Example], num_heads: int) -> None:
        self.model = model
        self._num_heads = num_heads
        self._width = row_width(examples)
        call_tokens = _GPU_CALL_TOKENS if frozen.is_on_gpu(model) else _CPU_CALL_TOKENS
        self._rows_per_call = max(1, call_tokens // self._width)
        self.jit = partial(frozen.jit, model)
        self.hidden_states_at = self.jit(hidden_states_at)

    def __call__(self, examples: list[Example]) -> Batch:
        """Returns the targets' hidden states and labels, in order. Examples are packed into rows,
        so little is padding."""
        rows, size = pack(examples, self._width), self._rows_per_call
        inputs, places = lay_out(examples, rows, len(rows) + -len(rows) % size, self._width)
        wanted, labels = [], []
        for index, example in enumerate(examples):
            ids = np.array(example.token_ids, np.int32)
            targets = example.start - 1 + np.arange(example.num_targets)
            padded = np.pad(ids, (0, self._num_heads), constant_values=NO_LABEL)
            row, column = places[index]
            wanted.append(row * self._width + column + targets)
            labels.append(padded[targets[:, None] + 2 + np.arange(self._num_heads)])

        calls = inputs.reshape(3, -1, size, self._width).swapaxes(0, 1)
        hidden = np.concatenate(jax.device_get([self.hidden_states_at(*call) for call in calls]))
        states = hidden.reshape(-1, hidden.shape[-1])[np.concatenate(wanted)]
        return Batch(states, np.concatenate(labels))
