"""Chooses which beams go on. Widths, endings and scores follow the rules of `transformers`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxllm.frontend.completion import Completion
from jaxllm.types.outputs import CompletionOutput, FinishReason
from jaxllm.types.plan import Readout, Scores
from jaxllm.types.request import Request


class Beam(NamedTuple):
    completion: Completion
    gain: float = 0.0  # its log-probability after bias and penalties
    logprob: float = 0.0  # the sum of what `logprobs_mode` reports
    spelling: bytes = b""  # kept only under a grammar


class BeamSearch:
    def __init__(self, request: Request, start: Completion) -> None:
        self.live = [Beam(start)]
        self.ended: list[Beam] = []  # best first
        self._request, self._params = request, request.params
        self._readouts: dict[int, Readout[np.ndarray]] = {}

    def report(self, index: int, readout: Readout[np.ndarray]) -> bool:
        """Take a live beam's continuations. Returns whether all beams' are in."""
        self._readouts[index] = readout
        return len(self._readouts) == len(self.live)

    def advance(self) -> list[tuple[int, int]]:
        """For each beam that goes on, its parent's index and its token. None at the end."""
        width = self._params.beam_width
        readouts = [self._readouts.pop(index) for index in range(len(self.live))]
        gains = np.array([readout.best_gains for readout in readouts], np.float64)[:, 0]
        gains += [[beam.gain] for beam in self.live]
        is_last_token = self.live[0].completion.num_tokens + 1 == self._request.max_tokens
        live: list[Beam] = []
        choices = []
        for rank, flat in enumerate(np.argsort(-gains, axis=None, kind="stable").tolist()):
            index, at = divmod(flat, gains.shape[1])
            if (
                len(live) == width
                or gains[index, at] == -np.inf
                or (is_last_token and rank == width)
            ):
                break
            beam, token = self._extended(index, readouts[index], at, float(gains[index, at]))
            if beam.completion.finish_reason:
                self.ended += [beam] if rank < width else []
            elif not self._repeats(beam, live):
                live.append(beam)
                choices.append((index, token))
        self.ended = self._best(self.ended)
        if live and len(self.ended) == width:
            can_improve = self._score(live[0]) > self._score(self.ended[-1])
            if self._params.early_stopping or not can_improve:
                live, choices = [], []
        self.live = live
        return choices

    def finish(self, reason: FinishReason) -> None:
        for beam in self.live:
            beam.completion.finish(reason)
        self.live, self.ended = [], self._best(self.ended + self.live)

    def outputs(self) -> list[CompletionOutput]:
        """With `n` left at 1, all beams."""
        beams = self.ended[: self._params.n if self._params.n > 1 else None]
        return [
            replace(
                beam.completion.take(),
                index=index,
                cumulative_logprob=beam.logprob,
                beam_score=self._score(beam),
            )
            for index, beam in enumerate(beams)
        ]

    def _score(self, beam: Beam) -> float:
        return beam.gain / max(1, beam.completion.num_tokens) ** self._params.length_penalty

    def _best(self, beams: list[Beam]) -> list[Beam]:
        kept: list[Beam] = []
        for beam in sorted(beams, key=self._score, reverse=True):
            kept += [] if self._repeats(beam, kept) else [beam]
        return kept[: self._params.beam_width]

    def _repeats(self, beam: Beam, better: list[Beam]) -> bool:
        """A narrow grammar would otherwise fill the beams with one text in different tokens."""
        return bool(self._request.grammar) and any(b.spelling == beam.spelling for b in better)

    def _extended(
        self, index: int, readout: Readout[np.ndarray], at: int, gain: float
    ) -> tuple[Beam, int]:
        assert readout.best_ids is not None
        parent, token = self.live[index], int(readout.best_ids[0, at])
        scores, logits = self._scores(readout, at), readout.logits
        completion, spelling = parent.completion.fork(), parent.spelling
        completion.commit(
            [token], scores, 0, logits if self._params.return_generation_logits else None
        )
        if self._request.grammar and token not in self._request.end_token_ids:
            vocabulary = self._request.grammar.vocabulary
            mark = b"\xff" if vocabulary.is_special_token(token) else b""  # no text has this byte
            spelling += mark + vocabulary.decode_bytes([token])
        return Beam(completion, gain, parent.logprob + scores.logprob.item(), spelling), token

    def _scores(self, readout: Readout[np.ndarray], at: int) -> Scores[np.ndarray]:
        """Of one continuation, as those of a step with one row and one token."""
        (logprobs, _, top_ids, top), logits, ids, gains = readout
        assert ids is not None and gains is not None
        if self._params.logprobs_mode == "raw":
            rank = 0 if logits is None else 1 + (logits > logits[0, ids[0, at]]).sum()
        else:
            logprobs, rank, top_ids, top = gains, 1 + (gains > gains[0, at]).sum(), ids, gains
        return Scores(logprobs[:, at, None], np.full((1, 1), rank), top_ids[None], top[None])
