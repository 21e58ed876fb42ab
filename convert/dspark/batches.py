"""Batches of packed texts and their anchors. An anchor is a token at which a block starts."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convert.training.corpus import Example
from convert.training.packing import in_groups, lay_out, pack


class Batch(NamedTuple):
    token_ids: np.ndarray  # [rows, width], like the next two
    positions: np.ndarray
    segment_ids: np.ndarray
    anchors: np.ndarray  # [rows, anchors] columns
    num_after: np.ndarray  # [rows, anchors] tokens of its text after each; 0 for padding


class Row(NamedTuple):
    examples: list[int]
    # Which of the row's possible anchors it has. They are numbered through its examples in order.
    anchors: np.ndarray


@dataclass(frozen=True)
class Batcher:
    """Makes batches of one shape."""

    examples: list[Example]
    num_rows: int
    width: int
    num_anchors: int  # in a row

    def packed(self, order: np.ndarray) -> list[list[int]]:
        """Packs the examples that have these indices. Returns the indices in each row."""
        rows, at = [], 0
        for group in in_groups([self.examples[index] for index in order]):
            rows += [order[at:][row].tolist() for row in pack(group, self.width)]
            at += len(group)
        return rows

    def with_random_anchors(self, examples: list[int], rng: np.random.Generator) -> Row:
        return Row(examples, rng.permutation(self._num_possible(examples))[: self.num_anchors])

    def with_all_anchors(self, examples: list[int]) -> list[Row]:
        """Repeats the row until each anchor has had its turn, in order."""
        every, size = np.arange(self._num_possible(examples)), self.num_anchors
        return [Row(examples, every[at : at + size]) for at in range(0, len(every), size)]

    def by_batch[T](self, rows: list[T]) -> list[list[T]]:
        return [rows[at : at + self.num_rows] for at in range(0, len(rows), self.num_rows)]

    def __call__(self, rows: list[Row]) -> Batch:
        indices = [row.examples for row in rows]
        inputs, places = lay_out(self.examples, indices, self.num_rows, self.width)
        anchors = np.zeros((2, self.num_rows, self.num_anchors), np.int32)
        for at, row in enumerate(rows):
            possible = []
            for index in row.examples:
                example = self.examples[index]
                own = np.arange(example.num_targets)
                possible.append([places[index][1] + example.start + own, example.num_targets - own])
            anchors[:, at, : len(row.anchors)] = np.concatenate(possible, axis=1)[:, row.anchors]
        return Batch(*inputs, *anchors)

    def _num_possible(self, examples: list[int]) -> int:
        return sum(self.examples[index].num_targets for index in examples)
