"""Chooses how many nodes of the tree each sequence verifies in a step."""

from itertools import accumulate

from jaxllm.scheduler.plan import Limits, StepCosts
from jaxllm.speculative.tree import Tree

_DECAY = 0.95  # of the record of acceptance, in each step that adds to it
_TRUST = 8.0  # at first, the tree's probabilities weigh as much as this many accepted drafts
_PROBE_PERIOD = 96
_PROBE_STEPS = 3  # the first only drafts
_PROBE_SKILL = 2.0  # a probe is sized for drafts that beat the tree's probabilities by this factor


class TreeSizer:
    """Picks the size that promises most tokens for its cost; with no costs, the largest to fit.

    The tree's acceptance probabilities are scaled by the recent acceptance rate. Where that rules
    drafting out, a few steps still probe it now and then, since the requests may have changed. No
    clock is read, so equal work gets equal steps.
    """

    def __init__(self, tree: Tree, limits: Limits, costs: StepCosts | None = None) -> None:
        self.max_size = len(tree)
        self.most_tokens = [0, *(depth + 1 for depth in accumulate(tree.depth, max))]  # by size
        self._limits = limits
        self._costs = costs
        self._expected = [0.0, *accumulate(tree.probability[1:], initial=0.0)]  # drafts, by size
        self._accepted = self._promised = _TRUST
        self._has_news = False
        self._steps_ruled_out = 0

    def choose(self, num_sequences: int, prompt_tokens: int) -> int:
        """Returns this step's tree size. A ready prefill keeps up to half of the token budget."""
        limits, rows = self._limits, max(1, num_sequences)
        tokens = limits.max_num_batched_tokens
        budget = min(limits.max_num_nodes, tokens - min(prompt_tokens, tokens // 2))
        largest = max(1, min(self.max_size, budget // rows))
        if self._costs is None or largest == 1:
            return largest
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

    def record(self, size: int, num_accepted: int) -> None:
        """Records how many draft tokens one sequence accepted from a tree of `size` > 1 nodes."""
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
            rate = (1 + skill * self._expected[size]) / (cost + costs.drafting)
            if rate > best_rate:
                best_size, best_rate = size, rate
            if size == largest:
                break
        return best_size
