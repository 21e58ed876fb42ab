"""Runs the frozen model over examples, for the hidden states that heads read.

They are computed a group at a time and never stored: a million tokens of an 8B model are 8 GB.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from convert.medusa.corpus import Example
from jaxllm.jax_settings import FOR_STEPS
from jaxllm.layers.sharding import Placement, paced
from jaxllm.models.model import Model, hidden_states_at

NO_LABEL = -1
_GROUP_TOKENS = 2**17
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
        self._on_gpu = next(iter(model.projection.devices())).platform == "gpu"
        self._width = -(-max(len(example.token_ids) for example in examples) // 256) * 256
        call_tokens = _GPU_CALL_TOKENS if self._on_gpu else _CPU_CALL_TOKENS
        self._rows_per_call = max(1, call_tokens // self._width)
        self.hidden_states_at = self.jit(hidden_states_at)

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """Compiles `function(model, ...)`. Flattening a model is slow, so it is done only here."""
        leaves, structure = jax.tree.flatten(self.model)
        mesh = Placement.of(self.model.embedding).mesh
        jitted = jax.jit(
            lambda leaves, *arguments: function(jax.tree.unflatten(structure, leaves), *arguments),
            compiler_options=FOR_STEPS if self._on_gpu else None,
            **options,
        )
        return lambda *arguments: paced(jitted(leaves, *arguments), mesh)

    def __call__(self, examples: list[Example]) -> Batch:
        """Returns the targets' hidden states and labels, in order. Examples are packed into rows,
        so little is padding."""
        row_lengths: list[int] = []
        places = {}
        for index in sorted(range(len(examples)), key=lambda i: -len(examples[i].token_ids)):
            size = len(examples[index].token_ids)
            fits = (row for row, used in enumerate(row_lengths) if used + size <= self._width)
            if (row := next(fits, len(row_lengths))) == len(row_lengths):
                row_lengths.append(0)
            places[index] = row * self._width + row_lengths[row]
            row_lengths[row] += size

        shape = -(-len(row_lengths) // self._rows_per_call), self._rows_per_call, self._width
        inputs, wanted, labels = np.zeros((3, np.prod(shape)), np.int32), [], []
        for index, example in enumerate(examples):
            ids, at = np.array(example.token_ids, np.int32), places[index]
            inputs[:, at : at + len(ids)] = ids, range(len(ids)), np.full(len(ids), index + 1)
            targets = example.start - 1 + np.arange(example.num_targets)
            padded = np.pad(ids, (0, self._num_heads), constant_values=NO_LABEL)
            wanted.append(at + targets)
            labels.append(padded[targets[:, None] + 2 + np.arange(self._num_heads)])

        calls = inputs.reshape(3, *shape).swapaxes(0, 1)
        hidden = np.concatenate(jax.device_get([self.hidden_states_at(*call) for call in calls]))
        rows = hidden.reshape(-1, hidden.shape[-1])[np.concatenate(wanted)]
        return Batch(rows, np.concatenate(labels))


def in_groups(examples: list[Example]) -> list[list[Example]]:
    groups: list[list[Example]] = []
    tokens = _GROUP_TOKENS
    for example in examples:
        if tokens >= _GROUP_TOKENS:
            groups.append([])
            tokens = 0
        groups[-1].append(example)
        tokens += len(example.token_ids)
    return groups
