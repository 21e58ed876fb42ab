"""The scheduler against a simulated device, which checks every KV entry that a step reads."""

import random

import pytest

from jaxllm import SamplingParams
from jaxllm.scheduling.pages import PagePool
from jaxllm.scheduling.scheduler import Scheduler
from jaxllm.scheduling.sequence import Sequence
from jaxllm.scheduling.tree_size import TreeSizer
from jaxllm.types.plan import Limits, StepCosts
from jaxllm.types.request import Request
from jaxllm.types.tree import Tree, usual_tree


def next_token(ids):
    return hash(tuple(ids)) % 3


def sequence(prompt, max_tokens, salt=None):
    return Sequence(
        Request("", None, prompt, SamplingParams(), max_tokens, 0, frozenset(), salt), 0
    )


class Device:
    """An entry's "KV" is the whole prefix that it was computed from."""

    def __init__(self, limits, rng):
        self.limits, self.rng = limits, rng
        self.kv, self.table, self.tokens = {}, {}, {}

    def entry(self, slot, index):
        page, offset = divmod(index, self.limits.page_size)
        if index >= self.limits.max_model_len:
            return 0, 0
        return self.table[slot][page], offset  # a page that was not reserved raises KeyError

    def read(self, slot, count):
        ids = list(self.kv[self.entry(slot, count - 1)])
        assert [self.kv[self.entry(slot, i)] for i in range(count)] == [
            tuple(ids[: i + 1]) for i in range(count)
        ]
        return ids

    def run(self, plan):
        assert len(plan.decodes) + len(plan.chunks) <= self.limits.max_num_seqs
        used = sum(d.num_nodes for d in plan.decodes) + sum(len(c.token_ids) for c in plan.chunks)
        assert used <= self.limits.max_num_batched_tokens
        assert all(chunk.is_last for chunk in plan.chunks[:-1])
        self.table |= {setup.slot: {} for setup in plan.setups}
        for slot, index, page in plan.page_edits:
            self.table[slot][index] = page

        results = []
        for slot, num_nodes in plan.decodes:
            ids = self.tokens[slot]
            root = len(ids) - 1
            assert self.read(slot, root) == ids[:-1]
            for node in range(num_nodes):
                self.kv[self.entry(slot, root + node)] = "rejected"
            for _ in range(self.rng.randint(1, num_nodes)):
                self.kv[self.entry(slot, len(ids) - 1)] = tuple(ids)
                ids.append(next_token(ids))
            results.append(ids[root + 1 :])
        for slot, start, token_ids, is_last in plan.chunks:
            ids = self.read(slot, start) if start else []
            for token in token_ids:
                ids.append(token)
                self.kv[self.entry(slot, len(ids) - 1)] = tuple(ids)
            if is_last:
                self.tokens[slot] = [*ids, next_token(ids)]
                results.append(self.tokens[slot][-1:])
        return results


def simulate(seed):
    rng = random.Random(seed)
    page_size, max_len, seqs = rng.choice([1, 3, 4]), rng.randint(8, 40), rng.randint(1, 6)
    pages = -(-max_len // page_size) + rng.choice([0, 3, 50])
    limits = Limits(max_len, seqs, seqs + rng.choice([0, 5, 40]), 16, page_size, pages)
    tree = Tree.from_paths([[0] * depth for depth in range(1, rng.choice([1, 5]))])
    sizer = TreeSizer(tree, limits, rng.choice([None, StepCosts(0.01, 0.6, (1, 4, 16, 64))]))
    scheduler, device = Scheduler(limits, sizer, rng.random() < 0.8), Device(limits, rng)

    prompts = [rng.choices([0, 1], [5, 1], k=rng.randint(1, max_len - 1)) for _ in range(12)]
    todo = [sequence(prompt, rng.randint(1, max_len - len(prompt))) for prompt in prompts]
    sequences, aborted, in_flight = list(todo), set(), []
    for _ in range(2000):
        while todo and rng.random() < 0.5:
            scheduler.add(todo.pop())
        if rng.random() < 0.03 and (live := [*scheduler.running, *scheduler.waiting]):
            aborted.add(victim := rng.choice(live))
            scheduler.release(victim)
        plan, tickets = scheduler.schedule()
        launched = list(zip(tickets, device.run(plan), strict=True))
        for ticket, token_ids in in_flight:
            if ticket.is_valid:
                current = ticket.sequence
                scheduler.advance(ticket, token_ids[: current.max_length - len(current.token_ids)])
                if len(current.token_ids) == current.max_length:
                    scheduler.release(current)
        in_flight = launched
        if not (todo or scheduler.running or scheduler.waiting):
            break

    assert (scheduler.pool.num_used, scheduler.pool.num_free) == (0, pages)
    for done in sequences:
        ids = list(done.request.prompt_token_ids)
        while len(ids) < done.max_length:
            ids.append(next_token(ids))
        assert done.token_ids == (ids[: len(done.token_ids)] if done in aborted else ids)
    return scheduler.num_preemptions, sum(s.num_cached_tokens or 0 for s in sequences), len(aborted)


def test_any_schedule_gives_the_right_tokens_and_leaks_nothing():
    preemptions, cached, aborted = map(sum, zip(*map(simulate, range(500)), strict=True))
    assert min(preemptions, cached, aborted) > 100


def rejected_drafts(num_pages, sequences):
    """Runs them with the usual tree, one step ahead, and gives each step's tree sizes."""
    limits = Limits(2048, 4, 256, 256, 16, num_pages)
    scheduler = Scheduler(limits, TreeSizer(usual_tree(), limits), prefix_caching=False)
    for each in sequences:
        scheduler.add(each)
    sizes, in_flight = [], []
    while scheduler.running or scheduler.waiting:
        plan, tickets = scheduler.schedule()
        sizes.append([decode.num_nodes for decode in plan.decodes])
        for ticket in (ticket for ticket in in_flight if ticket.is_valid):
            scheduler.advance(ticket, [0])
            if len(ticket.sequence.token_ids) == ticket.sequence.max_length:
                scheduler.release(ticket.sequence)
        in_flight = tickets
    return sizes, scheduler.num_preemptions


def test_pages_of_guesses_are_taken_back_before_anyone_is_preempted():
    sizes, preemptions = rejected_drafts(16, [sequence([1] * 20, 40) for _ in range(4)])
    assert (max(map(max, filter(None, sizes))) > 16, preemptions) == (True, 0)


def test_a_prompt_that_cannot_start_cuts_no_tree():
    sequences = [*(sequence([1] * 200, 30) for _ in range(3)), sequence([1] * 1900, 1)]
    sizes, _ = rejected_drafts(128, sequences)
    assert sizes[10] == [64, 64, 64]


@pytest.mark.parametrize(("salt", "cached"), [(None, 8), ("", 0), ("None", 0)])
def test_salt_separates_prefixes(salt, cached):
    limits = Limits(32, 4, 64, 4, 4, 32)
    scheduler = Scheduler(limits, TreeSizer(Tree(), limits), prefix_caching=True)
    first, second = sequence([1] * 10, 1), sequence([1] * 10, 1, salt)
    scheduler.add(first)
    scheduler.add(second)
    scheduler.schedule()
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, cached)


def test_blank_pages_go_first_then_the_oldest_tail():
    pool = PagePool(3)
    pages = pool.allocate(2)
    pool.publish(pages[0], b"head")
    pool.publish(pages[1], b"tail")
    pool.release(pages)
    pool.allocate(1)
    assert pool.find([b"head", b"tail"]) == pages
    assert pool.allocate(1) == pages[1:]
    assert pool.find([b"head", b"tail"]) == pages[:1]
