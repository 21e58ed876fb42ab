"""A device for the scheduler alone, which checks every KV entry and state that a step reads."""

from itertools import permutations

from jaxllm import SamplingParams
from jaxllm.scheduler.plan import NO_TOKEN, HostProgress, StateColumn
from jaxllm.scheduler.request import Caller, PackedLora, Prompt, Request
from jaxllm.scheduler.sequence import BeamChoice, Sequence


def next_token(ids):
    return hash(tuple(ids)) % 3


def sequence(prompt, max_tokens, salt=None, adapter=None, key=0, call=0, **settings):
    lora = adapter and PackedLora(adapter, {})
    prompt = Prompt(None, prompt, prompt, lora=lora, cache_salt=salt)
    params, caller = SamplingParams(**settings), Caller(key, call)
    return Sequence(Request("", prompt, params, max_tokens, 0, frozenset(), caller=caller), 0)


def adapter_of(request):
    return request.prompt.lora and request.prompt.lora.digest


class Device:
    """An entry's "KV" is its table, its adapter, its LongRoPE factors and its whole prefix."""

    def __init__(self, limits, rng):
        self.limits, self.rng, self.num_shared = limits, rng, 0
        self.kv, self.table, self.tokens, self.adapter, self.bank = {}, {}, {}, {}, {-1: None}
        self.states, self.uses = {}, []  # a recurrent state is like the KV of its last token
        self.on_host, self.fetched = {}, {}  # by handle
        self.predictions = []  # for the newest plan's forks

    def entry(self, table, slot, index):
        page, offset = divmod(index, self.limits.page_size)
        if index >= self.limits.max_model_len:
            return 0, 0
        assert self.table[slot][table, page]  # a page that was not reserved raises KeyError
        return self.table[slot][table, page], offset

    def value(self, slot, index):
        place, adapter, is_long = self.adapter[slot]
        if not is_long and index < self.limits.max_model_len:
            assert index < (self.limits.short_context or index + 1)
        assert self.bank[place] == adapter
        return adapter, is_long, *self.tokens[slot][: index + 1]

    def write(self, slot, index, value=None):
        value = value or self.value(slot, index)
        for table in range(len(self.limits.windows)):
            self.kv[self.entry(table, slot, index)] = table, value

    def attend(self, slot, first, last):
        """The queries at these positions find what they should."""
        for table, window in enumerate(self.limits.windows):
            start = max(0, first - (window or first + 1) + 1)
            for index in range(start, min(last + 1, self.limits.max_model_len)):
                assert self.kv[self.entry(table, slot, index)] == (table, self.value(slot, index))

    def recur(self, slot, first, last, source):
        """Takes a state over these positions, and notes which states the row reads and writes."""
        if not self.limits.num_states:
            return
        size, table = self.limits.page_size, self.table[slot]
        source, own = (table[len(self.limits.windows), c] for c in (source, StateColumn.OWN))
        assert self.states.get(source) == (self.value(slot, first - 1) if first else None)
        written = [(own, last)] + [
            (table[len(self.limits.windows), StateColumn.SNAPSHOTS + index // size], index)
            for index in range(first, min(last, self.limits.max_model_len) + 1)
            if (index + 1) % size == 0
        ]
        self.states |= {state: self.value(slot, index) for state, index in written if state}
        self.uses.append(({source} - {0}, {state for state, _ in written} - {0}))

    def check_no_race(self):
        for (reads, writes), (_, others) in permutations(self.uses, 2):
            assert not (reads | writes) & others
        self.uses = []

    def progress(self):
        """Copies take a random time."""
        return HostProgress(self.rng.choice([0, 0, 9]), self.rng.randint(0, len(self.fetched)))

    def places(self, pool, page):
        offsets = range(self.limits.page_size)
        return (self.states, [page]) if pool else (self.kv, [(page, i) for i in offsets])

    def move(self, moves):
        for handle in moves.drops:
            del self.on_host[handle]
        for pool, page, handle in moves.landings:
            assert handle == next(iter(self.fetched))
            memory, places = self.places(pool, page)
            memory.update(zip(places, self.fetched.pop(handle), strict=True))
        for pool, page, handle in moves.stores.values():
            memory, places = self.places(pool, page)
            self.on_host[handle] = [memory[place] for place in places]
        self.fetched |= {handle: self.on_host.pop(handle) for _, _, handle in moves.fetches}

    def prepare(self, plan):
        if plan.host_moves:
            self.move(plan.host_moves)
        self.bank |= {place: lora.digest for place, lora in plan.adapter_loads}
        for slot, request, token_ids, _, place in plan.setups:
            self.table[slot], self.tokens[slot] = {}, list(token_ids)
            is_long = len(token_ids) > (self.limits.short_context or len(token_ids))
            self.adapter[slot] = place, adapter_of(request), is_long
        for source, destination in plan.page_copies:
            self.copy(source, destination)
        self.predictions = [self.fork(*fork[1:]) for fork in plan.forks]
        edits = {edit[:-1]: edit[-1] for edit in plan.page_edits}
        for table, slot, index, page in plan.page_edits:
            assert edits[table, slot, index] == page  # a device applies them in any order
            self.table.setdefault(slot, {})[table, index] = page

    def copy(self, source, destination):
        for offset in range(self.limits.page_size):
            self.kv[destination, offset] = self.kv.get((source, offset))

    def fork(self, slots, gains, position, pages):
        predicted = [[self.rng.randrange(len(slots)), self.rng.randrange(3)] for _ in slots]
        parents = [(self.table[slot], self.tokens[slot]) for slot in slots]
        index, offset = divmod(position, self.limits.page_size)
        for slot, (parent, token), own in zip(slots, predicted, pages, strict=True):
            self.table[slot] = dict(parents[parent][0])
            self.tokens[slot] = [*parents[parent][1], token]
            for table, page in enumerate(own):
                if offset:
                    self.copy(self.table[slot][table, index], page)
                self.table[slot][table, index] = page
        return predicted

    def run(self, plan):
        assert plan.num_rows <= self.limits.max_num_seqs
        used = sum(plan.decodes.values()) + sum(len(c.token_ids) for c in plan.chunks)
        assert used <= self.limits.max_num_batched_tokens
        self.prepare(plan)
        predicted = {(slot, fork.position) for fork in plan.forks for slot in fork.slots}
        for slot, start, token_ids, *_ in plan.chunks:
            own = self.tokens[slot][start : start + len(token_ids)]
            assert own and token_ids == ([NO_TOKEN] if (slot, start) in predicted else own)
            for index in range(start, start + len(token_ids)):
                self.write(slot, index)

        pasts = {slot: len(self.tokens[slot]) - 1 for slot in plan.decodes}
        pasts |= {chunk.slot: chunk.start for chunk in plan.chunks}
        for length, slots in plan.shared_prefixes:  # all read the first one's pages
            assert length <= min(pasts[slot] for slot in slots)
            assert len({self.value(slot, length - 1) for slot in slots}) == 1
            self.num_shared += 1

        results = []
        for slot, num_nodes in plan.decodes.items():
            ids = self.tokens[slot]
            root = len(ids) - 1
            for node in range(num_nodes):
                self.write(slot, root + node, "rejected")
            for _ in range(self.rng.randint(1, num_nodes)):
                self.write(slot, len(ids) - 1)
                ids.append(next_token(ids))
            self.attend(slot, root, len(ids) - 2)
            self.recur(slot, root, len(ids) - 2, StateColumn.OWN)
            results.append(ids[root + 1 :])
        for slot, start, token_ids, samples, *_ in plan.chunks:
            self.attend(slot, start, start + len(token_ids) - 1)
            self.recur(slot, start, start + len(token_ids) - 1, StateColumn.SOURCE)
            if samples:
                self.tokens[slot].append(next_token(self.tokens[slot]))
                results.append(self.tokens[slot][-1:])
        for slot in plan.proposing:  # a drafter writes from the newest token on
            newest = len(self.tokens[slot]) - 1
            for index in range(newest, newest + self.limits.lookahead):
                self.write(slot, index, "draft")
            self.attend(slot, newest, newest - 1)
        self.check_no_race()
        return results


class Search:
    """Forks its beams at random, and mostly as the device has predicted, if it has."""

    def __init__(self, first):
        self.beams, self.reported, self.is_done = [first], 0, False

    def report(self, slots, rng, predicted=None):
        self.reported += 1
        if self.reported == len(self.beams):
            first, self.reported = self.beams[0], 0
            self.is_done = len(first.token_ids) + 1 == first.max_length
            width = 0 if self.is_done else rng.choice([1, *[first.request.beam_width] * 4])
            choices = [(rng.randrange(len(self.beams)), rng.randrange(3)) for _ in range(width)]
            choices = predicted if predicted and rng.random() < 0.8 else choices
            self.beams = slots.fork(self.beams, [BeamChoice(*each, 0.0) for each in choices])
