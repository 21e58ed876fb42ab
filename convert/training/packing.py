"""Packs examples into rows of one width, so that one program serves them with little padding."""

import numpy as np

from convert.training.corpus import Example

_GROUP_TOKENS = 2**17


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


def row_width(examples: list[Example]) -> int:
    return -(-max(len(example.token_ids) for example in examples) // 256) * 256


def pack(examples: list[Example], width: int) -> list[list[int]]:
    """Returns the indices of each row's examples. The longest goes first, wherever it fits."""
    rows: list[list[int]] = []
    lengths: list[int] = []
    for index in sorted(range(len(examples)), key=lambda i: -len(examples[i].token_ids)):
        size = len(examples[index].token_ids)
        fits = (row for row, used in enumerate(lengths) if used + size <= width)
        if (row := next(fits, len(rows))) == len(rows):
            rows.append([])
            lengths.append(0)
        rows[row].append(index)
        lengths[row] += size
    return rows


def lay_out(
    examples: list[Example], rows: list[list[int]], num_rows: int, width: int
) -> tuple[np.ndarray, dict[int, tuple[int, int]]]:
    """Returns token ids, positions and segment ids as `[3, num_rows, width]`, and the row and
    column at which each example starts. Padding is zeros."""
    inputs, places = np.zeros((3, num_rows, width), np.int32), {}
    for row, indices in enumerate(rows):
        at = 0
        for index in indices:
            ids, places[index] = examples[index].token_ids, (row, at)
            inputs[:, row, at : at + len(ids)] = ids, range(len(ids)), np.full(len(ids), index + 1)
            at += len(ids)
    return inputs, places
