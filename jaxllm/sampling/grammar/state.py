"""Works out which tokens may come next, where that depends on the tokens so far."""

import copy
from collections.abc import Sequence
from typing import Self

from jaxllm.sampling.grammar.matcher import Matcher
from jaxllm.sampling.grammar.token_mask import allows, allows_any, first_ids, without
from jaxllm.scheduler.request import Request


class GrammarState:
    """Tracks the allowed tokens of one output.

    Its grammar runs in another process. `push` and `masks` wait for that process, unless
    `look_ahead` has asked for the same tokens and a tree that starts alike, and has its answer.
    """

    def __init__(self, request: Request, vocab_size: int) -> None:
        grammar = request.grammar
        self._matcher: Matcher | None = grammar.matcher.for_new_output() if grammar else None
        self._ahead: Matcher | None = None
        self._num_pushed = 0  # of the tokens that `_ahead` has taken
        self._banned_after = request.banned_after or {}
        self._banned_first = [
            i for i in request.params.begin_suppress_tokens or () if i < vocab_size
        ]
        self._lengths = sorted({len(start) for start in self._banned_after})
        self._recent = self._trimmed(request.prompt.token_ids)
        self._vocab_size = vocab_size
        self._end_ids = request.end_token_ids
        self._puts_off_end = request.params.ignore_eos

    @property
    def is_complete(self) -> bool:
        """Whether the grammar is fulfilled, and allows nothing more."""
        return bool(self._matcher and self._matcher.is_complete)

    @property
    def error(self) -> str:
        """Why the grammar cannot go on, such as a limit of its parser."""
        return self._matcher.error if self._matcher else ""

    def look_ahead(
        self,
        token_ids: Sequence[int],
        draft_tokens: Sequence[int] = (0,),
        parent: Sequence[int] = (),
    ) -> Matcher | None:
        """Starts the grammar's work on the tokens that will be pushed next, and on the masks of
        the tree after them. Returns what to wait for, if anything."""
        taken = []
        for token_id in token_ids:
            if not self._goes_on(token_id):
                break
            taken.append(token_id)
        if self._matcher and taken:
            draft_tokens, parent = self._tree(draft_tokens, parent)
            self._ahead = self._matcher.after(taken, draft_tokens, parent)
        return self._ahead

    def push(self, token_id: int) -> None:
        self._banned_first = []
        if self._lengths:
            self._recent = self._trimmed((*self._recent, token_id))
        if self._matcher and not self._matcher.error:
            ahead = self._ahead or self._matcher.after([token_id])
            if not ahead.is_ready:
                ahead.wait()
            self._num_pushed += 1
            if self._num_pushed == ahead.num_taken:
                self._matcher, self._ahead, self._num_pushed = ahead, None, 0

    def fork(self) -> Self:
        if self._matcher:
            self._matcher.is_shared = True
        return copy.copy(self)

    def masks(self, draft_tokens: Sequence[int], parent: Sequence[int]) -> list[tuple[int, bytes]]:
        """Returns each node of a tree that needs a mask, with its bits. Node 0 is the newest token.

        A draft token that is ruled out is never reached, nor is anything after an end token.
        """
        if len(draft_tokens) == 1:  # this runs for every token, so it has a short path
            bits = self._mask(0, self._recent)
            return [(0, bits)] if bits else []
        draft_tokens, parent = self._tree(draft_tokens, parent)
        matcher, size = self._matcher, len(draft_tokens)
        known = matcher and (matcher.draft_tokens[:size], matcher.parent[:size])
        is_known = known == (draft_tokens, parent)
        if matcher and not matcher.error and not is_known:
            self._matcher = matcher.after((), draft_tokens, parent)
            self._matcher.wait()
        reached = {0: (self._recent, self._mask(0, self._recent))}
        for node in range(1, len(draft_tokens)):  # a parent comes before its children
            if (token := draft_tokens[node]) >= 0 and parent[node] in reached:
                recent, bits = reached[parent[node]]
                if bits is None or allows(bits, token):
                    reached[node] = (*recent, token), self._mask(node, (*recent, token))
        return [(node, bits) for node, (_, bits) in reached.items() if bits is not None]

    def _goes_on(self, token_id: int) -> bool:
        return 0 <= token_id < self._vocab_size and token_id not in self._end_ids

    def _tree(
        self, draft_tokens: Sequence[int], parent: Sequence[int]
    ) -> tuple[Sequence[int], Sequence[int]]:
        """Returns the tree with -1 for each draft token that no output can go on from."""
        if len(draft_tokens) == 1:
            return (0,), ()
        drafts = (token if self._goes_on(token) else -1 for token in draft_tokens[1:])
        return [0, *drafts], parent[: len(draft_tokens)]

    def _mask(self, node: int, recent: tuple[int, ...]) -> bytes | None:
        banned = [] if node else self._banned_first
        for length in self._lengths:
            banned = [*banned, *self._banned_after.get(recent[-length:], ())]
        if self._matcher:
            bits = self._matcher.masks.get(node) or first_ids(0, self._vocab_size)
        elif banned:
            bits = first_ids(self._vocab_size, self._vocab_size)
        else:
            return None
        bits = without(bits, banned) if banned else bits
        if self._puts_off_end and (going_on := without(bits, self._end_ids)) is not bits:
            return going_on if allows_any(going_on) else bits
        return bits

    def _trimmed(self, token_ids: Sequence[int]) -> tuple[int, ...]:
        return tuple(token_ids[-self._lengths[-1] :]) if self._lengths else ()
