"""Collects the experts of one output's tokens."""

import copy
from typing import Self

import numpy as np

from jaxllm.scheduler.request import Prompt


class RoutedExperts:
    def __init__(self, prompt: Prompt, token_shape: tuple[int, ...]) -> None:
        self._prompt = prompt
        self._pieces = [(0, np.empty((0, *token_shape), np.int16))]  # each after its first position

    def add(self, start: int, experts: np.ndarray) -> None:
        """Replaces all from `start` on. A step is asked for more tokens than it may accept."""
        self._pieces.append((start, experts))

    def result(self, num_generated: int) -> np.ndarray:
        """Leaves out the newest token, which has not run, and a prompt-tuning adapter's rows."""
        start, last = self._pieces[-1]
        whole = np.empty((start + len(last), *last.shape[1:]), last.dtype)
        for start, piece in self._pieces:
            whole[start : start + len(piece)] = piece[: len(whole) - start]
        end = len(self._prompt.token_ids) + max(0, num_generated - 1)
        return whole[self._prompt.first_shown : end]

    def fork(self) -> Self:
        other = copy.copy(self)
        other._pieces = list(self._pieces)
        return other
