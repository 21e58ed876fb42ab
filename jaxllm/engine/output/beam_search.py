"""Beam search: chooses which beams go on. Widths, endings and scores are as in `transformers`."""

from collections.abc import Generator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from jaxllm.engine.output.completion import Completion
from jaxllm.outputs import CompletionOutput, FinishReason
from jaxllm.sampling.grammar.matcher import Matcher
from jaxllm.scheduler.plan import LogitsResult, Logprobs
from jaxllm.scheduler.request import Request
from jaxllm.scheduler.sequence import BeamChoice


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
        self._logits_results: dict[int, LogitsResult] = {}
        self._weight_versions: dict[int, int] = {}  # those that gave these results

    def report(self, index: int, result: LogitsResult, weight_version: int) -> bool:
        """Records a live beam's continuations. Returns whether every beam has reported."""
        self._logits_results[index], self._weight_versions[index] = result, weight_version
        return len(self._logits_results) == len(self.live)

    def advance(self) -> Generator[Matcher, None, list[BeamChoice]]:
        """Returns the beams that go on. On the way, it yields each matcher that must be ready
        before it is resumed."""
        width = self._params.beam_width
        results = [self._logits_results.pop(index) for index in range(len(self.live))]
        gains = np.array([result.best_gains for result in results], np.float64)[:, 0]
        gains += [[beam.gain] for beam in self.live]
        is_last_token = self.live[0].completion.num_tokens + 1 == self._request.max_tokens
        order = np.argsort(-gains, axis=None, kind="stable")[: width if is_last_token else None]
        order = order[gains.flat[order] != -np.inf]
        ranked = enumerate(divmod(flat, gains.shape[1]) for flat in order.tolist())
        live: list[Beam] = []
        ended, choices = [], []
        # Each round takes as many candidates as could all go on, so their grammars work at once.
        while candidates := [
            (rank, index, at, *self._fork(index, results[index], at))
            for rank, (index, at) in islice(ranked, width - len(live))
        ]:
            for rank, index, at, completion, token, matcher in candidates:
                if matcher:
                    yield matcher
                parent = self.live[index]._replace(gain=float(gains[index, at]))
                version = self._weight_versions[index]
                beam = self._extended(parent, completion, token, results[index], at, version)
                if completion.finish_reason:
                    ended += [beam] if rank < width else []
                elif not self._repeats(beam, live):
                    live.append(beam)
                    choices.append(BeamChoice(index, token, beam.gain))
        self.ended += ended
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
        """Returns the best `n` beams, or all of them if `n` is 1."""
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
        """Whether a better beam has the same text. A narrow grammar would otherwise fill the beams
        with one text in different tokens."""
        return bool(self._request.grammar) and any(b.spelling == beam.spelling for b in better)

    def _fork(
        self, index: int, result: LogitsResult, at: int
    ) -> tuple[Completion, int, Matcher | None]:
        """Returns a copy of a beam's completion, its next token, and the matcher checking it."""
        assert result.best_ids is not None
        completion, token = self.live[index].completion.fork(), int(result.best_ids[0, at])
        return (
            completion,
            token,
            completion.grammar_state.look_ahead([token]) if completion.grammar_state else None,
        )

    def _extended(
        self,
        parent: Beam,
        completion: Completion,
        token: int,
        result: LogitsResult,
        at: int,
        weight_version: int,
    ) -> Beam:
        """Appends a token to a beam. `parent` has the new gain, and `completion` is a new fork."""
        scores, logits, spelling = self._scores(result, at), result.logits, parent.spelling
        logits = logits if self._params.return_generation_logits else None
        completion.commit([token], scores, 0, logits, weight_version)
        if self._request.grammar and token not in self._request.end_token_ids:
            vocabulary = self._request.grammar.vocabulary
            mark = b"\xff" if vocabulary.is_special_token(token) else b""  # no text has this byte
            spelling += mark + vocabulary.decode_bytes([token])
        return Beam(completion, parent.gain, parent.logprob + scores.logprob.item(), spelling)

    def _scores(self, result: LogitsResult, at: int) -> Logprobs[np.ndarray]:
        """Returns one continuation's log-probabilities, shaped as one row of one token."""
        (logprobs, _, top_ids, top), logits, ids, gains = result
        assert ids is not None and gains is not None
        if self._params.logprobs_mode == "raw":
            rank = 0 if logits is None else 1 + (logits > logits[0, ids[0, at]]).sum()
        else:
            logprobs, rank, top_ids, top = gains, 1 + (gains > gains[0, at]).sum(), ids, gains
        return Logprobs(logprobs[:, at, None], np.full((1, 1), rank), top_ids[None], top[None])
