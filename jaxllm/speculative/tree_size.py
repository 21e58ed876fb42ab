"""Chooses how many nodes of the tree each sequence verifies in a step."""

from itertools import accumulate

import numpy as np

from jaxllm.scheduler.plan import MOST_PROPOSING_ROWS, Limits, StepCosts
from jaxllm.scheduler.sequence import Sequence
from jaxllm.speculative.tree import TreeShape

_DECAY = 0.95  # of the record of acceptance, in each step that adds to it
_TRUST = 8.0  # at first, the tree's probabilities weigh as much as this many accepted drafts
_OWN_TRUST = 4.0  # likewise, the weight of all sequences' record in judging a single one
_PROBE_PERIOD = 96
_PROBE_STEPS = 3  # the first only drafts
_PROBE_SKILL = 2.0  # a probe is sized for drafts that beat the tree's probabilities by this factor


class TreeSizer:
    """Picks the size that promises most tokens for its cost; with no costs, the largest to fit.

    The tree's acceptance probabilities are scaled by the recent acceptance rate. Where that rules
    drafting out, a few steps still probe it now and then, since the requests may have changed. No
    clock is read, so equal work gets equal steps.
    """

    def __init__(self, tree: TreeShape, limits: Limits, costs: StepCosts | None = None) -> None:
        self.max_size = len(tree)
        self.most_tokens = [0, *(depth + 1 for depth in tree.deepest)]  # by size
        self._limits = limits
        self._costs = costs
        self._expected = [0.0, *accumulate(tree.probability[1:], initial=0.0)]  # drafts, by size
        self._probability = np.array(tree.probability[1:])
        self._accepted = self._promised = _TRUST
        self._has_news = False
        self._steps_ruled_out = 0

    def choose(self, num_sequences: int, prompt_tokens: int) -> int:
        """Returns this step's mean tree size. A ready prefill keeps up to half of the budget."""
        limits, rows = self._limits, max(1, num_sequences)
        tokens = limits.max_num_batched_tokens
        budget = min(limits.max_num_nodes, tokens - min(prompt_tokens, tokens // 2))
        largest = max(1, min(self.max_size, budget // rows))
        if self._costs is None or largest == 1:
            return largest
        if limits.lookahead and rows > MOST_PROPOSING_ROWS:
            return 1
        if self._has_news:
            self._accepted *= _DECAY
            self._promised *= _DECAY
            self._has_news = False
        size = self._best(self._costs, rows, largest, self._accepted / self._promised)
        if size > 1:
            return size
        self._steps_ruled_out += 1
        is_probe = self._steps_ruled_out % _PROBE_PERIOD >= _PROBE_PERIOD - _PROBE_STEPS
        return self._best(self._costs, rows, largest, _PROBE_SKILL) if is_probe else 1

    def share(self, size: int, sequences: list[Sequence]) -> list[int]:
        """Divides `size` nodes a sequence among them all. The nodes that are likeliest to be
        accepted go first, as judged by each sequence's recent acceptance."""
        if self._costs is None or len(sequences) < 2 or size == self.max_size:
            return [size] * len(sequences)
        prior, skills = _OWN_TRUST * self._accepted / self._promised, []
        for sequence in sequences:
            skills.append((sequence.accepted + prior) / (sequence.promised + _OWN_TRUST))
        # By node first, so that in a tie each sequence gets one before any gets two.
        chances = np.outer(self._probability, skills).ravel()
        best = np.argsort(-chances, kind="stable")[: (size - 1) * len(sequences)]
        return (1 + np.bincount(best % len(sequences), minlength=len(sequences))).tolist()

    def record(self, sequence: Sequence, size: int, num_accepted: int) -> None:
        """Records how many draft tokens a sequence accepted from a tree of `size` nodes. With none
        to accept, its record only fades, so that it gets another chance."""
        sequence.accepted = _DECAY * sequence.accepted + num_accepted
        sequence.promised = _DECAY * sequence.promised + self._expected[size]
        if size == 1:
            return
        self._accepted += num_accepted
        self._promised += self._expected[size]
        self._has_news = True

    def _best(self, costs: StepCosts, rows: int, largest: int, skill: float) -> int:
        best_size, best_rate = 1, 0.0
        for bucket in costs.token_buckets:
            if bucket < rows:
                continue
            cost = 1 + bucket * costs.per_token
            best_rate = best_rate or 1 / (cost + costs.of_experts(rows))  # plain decoding
            size = min(largest, bucket // rows)
            cost += costs.of_experts(rows * size)
            cost += costs.drafting + rows * costs.drafting_per_row
            rate = (1 + skill * self._expected[size]) / cost
            if rate > best_rate:
                best_size, best_rate = size, rate
            if size == largest:
                break
        return best_size
