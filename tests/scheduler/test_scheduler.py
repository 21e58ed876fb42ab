"""The scheduler against a simulated device, which checks every KV entry that a step reads."""

import random
from collections import deque
from dataclasses import replace
from unittest import mock

import pytest

from jaxllm.cache.layout import CacheLayout
from jaxllm.cache.page_pool import PagePool
from jaxllm.models.registry import read_config
from jaxllm.scheduler.plan import HostLimits, HostMoves, HostProgress, Limits, StepCosts
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.scheduler.sequence import BeamChoice
from jaxllm.speculative.tree import Tree, usual_tree
from jaxllm.speculative.tree_size import TreeSizer
from jaxllm.weights.source import Source
from tests.support.simulated_device import Device, Search, next_token, sequence


def random_world(rng):
    page_size, max_len, seqs = rng.choice([1, 3, 4]), rng.randint(8, 40), rng.randint(1, 6)
    windows = rng.choice([(None,), (None,), (1,), (6,), (None, 5, 5), (None, None, 9, 2), (7, 3)])
    tokens = seqs + rng.choice([0, 5, 40])
    limits = Limits(max_len, seqs, tokens, 16, page_size, 0, windows, rng.choice([1, 2]))
    pages = limits.pages_to_hold(max_len, 2 * page_size + 6) + rng.choice([0, 3, 50])
    limits = replace(limits, num_pages=pages, lookahead=rng.choice([0, 0, 1, 7]))
    limits = replace(limits, short_context=rng.choice([None, None, rng.randint(1, 30)]))
    limits = replace(limits, num_states=rng.choice([0, 0, 0, seqs + 1, seqs + 4, seqs + 30]))
    limits = replace(limits, num_stages=rng.choice([1, 1, 2, 4]))
    todo = []
    for _ in range(12):
        prompt = rng.choices([0, 1], [5, 1], k=rng.randint(1, max_len - 1))
        todo.append(
            sequence(
                prompt,
                rng.randint(1, max_len - len(prompt)),
                adapter=rng.choice([None, None, None, b"a", b"b", b"c"]),
                beam_width=rng.choice([1, 1, 1, rng.randint(1, seqs)]),
                prompt_logprobs=rng.choice([None, None, None, 0]),
                key=rng.choice([0, 0, 0, 1, 2]),
                call=rng.choice([0, 0, 1, 2]),
                priority=rng.choice([0, 0, 0, -1]),
            )
        )
    return limits, todo


def simulate(seed):
    rng = random.Random(seed)
    limits, todo = random_world(rng)
    tree = Tree.from_paths([[0] * depth for depth in range(1, rng.choice([1, 5]))])
    sizer = TreeSizer(tree, limits, rng.choice([None, StepCosts(0.01, 0.6, (1, 4, 16, 64))]))
    host = HostLimits(rng.choice([4, 30, 999]), rng.choice([8, 40]), (1, 2), (2, 1))
    scheduler = Scheduler(limits, sizer, rng.random() < 0.8, rng.choice([None, host]))
    device, tier = Device(limits, rng), scheduler.host
    slots, sequences, aborted = scheduler.slots, list(todo), set()
    searches, scored = {id(s.request): Search(s) for s in todo}, {s: [] for s in todo}

    in_flight, copies, confirmed, predicted = deque(), 0, 0, {}

    def commit(rows, logits_requests):
        for logits_request, reader in logits_requests:
            if logits_request.kind == "prompt":
                scored[reader] += logits_request.targets
            elif id(reader.request) not in aborted:
                searches[id(reader.request)].report(slots, rng, predicted.get(id(reader.request)))
        for scheduled, token_ids in rows:
            if scheduled.is_valid:
                current, length = scheduled.sequence, len(scheduled.sequence.token_ids)
                if limits.num_stages > 1:  # earlier stages compact the tree's KV only now
                    assert current.max_tokens_in_flight == scheduled.most_tokens
                    assert length - 1 + scheduled.num_nodes <= current.num_pages * limits.page_size
                scheduler.advance(scheduled, token_ids[: current.max_length - length])
                if len(current.token_ids) == current.max_length:
                    slots.release(current)

    for _ in range(5000):
        while todo and rng.random() < 0.5:
            slots.add(todo.pop())
        if rng.random() < 0.02 and (live := [*slots.running, *slots.waiting]):
            aborted.add(victim := id(rng.choice(live).request))
            for each in searches[victim].beams:
                slots.release(each)
        if tier:
            tier.note_progress(device.progress())
        plan, scheduled_sequences, logits_owners, *_ = step = scheduler.schedule()
        launched = list(zip(scheduled_sequences, device.run(plan), strict=True))
        predicted = {id(f.request): p for f, p in zip(plan.forks, device.predictions, strict=True)}
        assert not tier or len(device.on_host) <= tier.num_bytes <= host.num_bytes
        copies += len(plan.page_copies)
        if plan.num_rows:
            in_flight.append((launched, zip(plan.logits_requests, logits_owners, strict=True)))
        if in_flight and (not plan.num_rows or len(in_flight) == max(2, limits.num_stages)):
            commit(*in_flight.popleft())
        num_planned = len(logits_owners)
        scheduler.confirm_forks(step, device.predictions)
        confirmed += len(logits_owners) - num_planned
        is_restoring = tier and tier.is_restoring
        if not (todo or slots.running or slots.waiting or in_flight or is_restoring):
            break

    assert (scheduler.pool.num_used, scheduler.pool.num_free) == (0, limits.num_pages)
    assert scheduler.pool.num_extra_refs == 0
    assert not scheduler.states or scheduler.states.pool.num_free == limits.num_states
    assert not scheduler.states or not scheduler.states.pool.protected
    for done in (each for each in sequences if id(each.request) not in aborted):
        ids = list(done.request.prompt.token_ids)
        assert scored[done][:-1] == (ids[1:] if done.request.scores_prompt else [])
        while len(ids) < done.max_length:
            ids.append(next_token(ids))
        assert searches[id(done.request)].is_done if done.is_beam else done.token_ids == ids
    cached = sum(s.num_cached_tokens or 0 for s in sequences)
    restored = tier.num_restored_pages if tier else 0
    counts = copies, confirmed, device.num_shared, restored
    return slots.num_preemptions, cached, len(aborted), *counts


@pytest.mark.parametrize("full_batch", [2, 256])
def test_any_schedule_gives_the_right_tokens_and_leaks_nothing(full_batch, monkeypatch):
    monkeypatch.setattr("jaxllm.scheduler.slots._FULL_BATCH", full_batch)
    counts = [simulate(seed) for seed in range(600)]
    assert min(map(sum, zip(*counts, strict=True))) > 100


@pytest.mark.parametrize(("num_pages", "most_running"), [(3000, 300), (2700, 270), (2560, 256)])
def test_a_full_batch_grows_only_as_far_as_the_pool_holds_its_outputs(num_pages, most_running):
    limits = Limits(64, 1024, 1024, 1, 4, num_pages)
    scheduler = Scheduler(limits, TreeSizer(Tree(), limits), prefix_caching=False)
    slots, sizes = scheduler.slots, []
    for _ in range(600):
        slots.add(sequence([1] * 7, 33))  # ten pages in the end
    while slots.running or slots.waiting:
        for scheduled in scheduler.schedule().scheduled_sequences:
            scheduler.advance(scheduled, [0])
            if len(scheduled.sequence.token_ids) == scheduled.sequence.max_length:
                slots.release(scheduled.sequence)
        sizes.append(len(slots.running))
    assert (max(sizes), slots.num_preemptions) == (most_running, 0)


@pytest.mark.parametrize(("width", "is_admitted"), [(1, True), (4, False)])
def test_a_full_batch_foresees_every_beam_of_a_search(width, is_admitted):
    limits = Limits(64, 1024, 4096, 1, 4, 2580)
    scheduler = Scheduler(limits, TreeSizer(Tree(), limits), prefix_caching=False)
    for each in [1] * 256 + [width]:
        scheduler.slots.add(sequence([1] * 7, 33, beam_width=each))
    scheduler.schedule()
    assert len(scheduler.slots.running) == 256 + is_admitted


def batches_of(sequences, later=(), max_loras=1):
    """The requests of each step, while `later` arrive one by one."""
    limits = Limits(32, 4, 64, 4, 4, 64, max_loras=max_loras)
    scheduler = Scheduler(limits, TreeSizer(Tree(), limits), prefix_caching=False)
    slots, later, steps = scheduler.slots, list(later), []
    for each in sequences:
        slots.add(each)
    while slots.running or slots.waiting:
        scheduled_sequences = scheduler.schedule().scheduled_sequences
        steps.append([scheduled.sequence for scheduled in scheduled_sequences])
        for scheduled in scheduled_sequences:
            scheduler.advance(scheduled, [0])
            if len(scheduled.sequence.token_ids) == scheduled.sequence.max_length:
                slots.release(scheduled.sequence)
        if later:
            slots.add(later.pop())
    return steps


def test_a_full_bank_neither_holds_up_others_nor_starves_anyone():
    a, b, again, plain = (sequence([1], 3, adapter=name) for name in (b"a", b"b", b"a", None))
    steps = batches_of([a, b, again, plain], [sequence([1], 3, adapter=b"a") for _ in range(20)])
    assert steps[:4] == [[a, again, plain]] * 3 + [[b]]


def test_only_one_adapter_is_drained_for_one_that_waits():
    first = [sequence([1], 20, adapter=name) for name in (b"a", b"b", b"c")]
    late = [sequence([1], 1, adapter=name) for name in (b"a", b"b")]
    assert [*late[1:]] == [s for step in batches_of(first, late, 2)[:5] for s in step if s in late]


def test_a_search_that_outgrows_the_pool_goes_on_beside_a_long_request():
    limits, rng = Limits(512, 8, 64, 8, 4, 110), random.Random(0)
    scheduler = Scheduler(limits, TreeSizer(Tree(), limits), prefix_caching=False)
    long, first = sequence([1] * 300, 100), sequence([2] * 60, 4, beam_width=4)
    search, slots = Search(first), scheduler.slots
    slots.add(long)
    slots.add(first)
    for _ in range(60):
        _, scheduled_sequences, logits_owners, *_ = scheduler.schedule()
        for scheduled in scheduled_sequences:
            scheduler.advance(scheduled, [0])
        for beam in logits_owners:
            if beam is first:  # so that its children share no page
                slots.preempt(first)
            search.report(slots, rng)
    assert (search.is_done, long.admission) == (True, 1)


def steps_beside_a_search(limits):
    """Counts the steps that a prompt takes beside eight beams, and the forks predicted so far."""
    scheduler = Scheduler(limits, TreeSizer(Tree(), limits), prefix_caching=False)
    slots, beams = scheduler.slots, [sequence([2] * 9, 200, beam_width=8)]
    slots.add(beams[0])
    in_flight, num_reported, num_forks = [], 0, 0
    for number in range(-20, 400):
        if number == 0:
            slots.add(sequence([1] * 100, 1, call=1))
        step, choices = scheduler.schedule(), [[0, token] for token in range(8)]
        if step.scheduled_sequences:
            break
        if (num_reported := num_reported + len(in_flight)) == len(beams):
            beams, num_reported = slots.fork(beams, [BeamChoice(*c, 0.0) for c in choices]), 0
        scheduler.confirm_forks(step, [choices] * len(step.plan.forks))
        in_flight, num_forks = step.logits_owners, num_forks + len(step.plan.forks)
    return number, num_forks


@pytest.mark.parametrize(("window", "num_pages"), [(16, 19), (16, 22), (16, 26), (None, 26)])
def test_predicted_forks_make_no_newcomer_wait(window, num_pages):
    limits = Limits(256, 16, 32, 16, 16, num_pages, (window,))
    with mock.patch.object(Limits, "predicts_forks", False):
        usual, _ = steps_beside_a_search(limits)
    steps, num_forks = steps_beside_a_search(limits)
    assert steps <= usual < 20 and num_forks > 5


def rejected_drafts(num_pages, sequences):
    """Runs them with the usual tree, one step ahead, and gives each step's tree sizes."""
    limits = Limits(2048, 4, 256, 256, 16, num_pages)
    scheduler = Scheduler(limits, TreeSizer(usual_tree(), limits), prefix_caching=False)
    for each in sequences:
        scheduler.slots.add(each)
    sizes, in_flight = [], []
    while scheduler.slots.running or scheduler.slots.waiting:
        plan, scheduled_sequences, *_ = scheduler.schedule()
        sizes.append(list(plan.decodes.values()))
        for scheduled in (scheduled for scheduled in in_flight if scheduled.is_valid):
            scheduler.advance(scheduled, [0])
            if len(scheduled.sequence.token_ids) == scheduled.sequence.max_length:
                scheduler.slots.release(scheduled.sequence)
        in_flight = scheduled_sequences
    return sizes, scheduler.slots.num_preemptions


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
    scheduler.slots.add(first)
    scheduler.slots.add(second)
    scheduler.schedule()
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, cached)


def test_blank_pages_go_first_then_the_oldest_tail():
    pool = PagePool(3)
    pages = pool.allocate(2)
    pool.cache_page(pages[0], (0, b"head"))
    pool.cache_page(pages[1], (0, b"tail"))
    pool.release(pages)
    pool.allocate(1)
    assert pool.find([(0, b"head"), (0, b"tail")]) == pages
    assert pool.allocate(1) == pages[1:]
    assert pool.find([(0, b"head"), (0, b"tail")]) == pages[:1]


def run_in_turn(scheduler, prompt, max_tokens=1):
    """Runs one request to its end, and returns its prefix hit and the pages it held last."""
    scheduler.slots.add(one := sequence(prompt, max_tokens))
    while len(one.token_ids) < one.max_length:
        for scheduled in scheduler.schedule().scheduled_sequences:
            scheduler.advance(scheduled, [0])
    used = scheduler.pool.num_used
    scheduler.slots.release(one)
    return one.num_cached_tokens, used


def test_pages_behind_a_window_do_not_evict_other_conversations():
    limits = Limits(512, 4, 16, 1, 4, 300, (None, 8, 8, 8))
    scheduler = Scheduler(limits, TreeSizer(Tree(), limits), prefix_caching=True)
    run_in_turn(scheduler, [1] * 41, 30)
    assert run_in_turn(scheduler, [2] * 400, 2) == (0, 101 + 3 * 3)  # it has used 404 pages
    assert run_in_turn(scheduler, [1] * 41 + [0] * 30 + [5])[0] == 68
    assert run_in_turn(scheduler, [1] * 39 + [7] * 9)[0] == 36  # its answer is rewritten


def test_a_prefix_that_two_long_requests_shared_is_kept_for_the_others():
    limits = Limits(512, 4, 16, 1, 4, 300, (None, 8, 8, 8))
    scheduler = Scheduler(limits, TreeSizer(Tree(), limits), prefix_caching=True)
    hits = [run_in_turn(scheduler, [1] * 40 + [n] * 300)[0] for n in range(2, 6)]
    assert hits[2:] == [40, 40]


def test_a_recomputed_page_replaces_its_idle_twin():
    pool = PagePool(2)
    for _ in range(2):
        pool.cache_page(*(pages := pool.allocate(1)), (0, b"same"))
        pool.release(pages)
    assert pool.allocate(1) != pages == pool.find([(0, b"same")])


def test_a_long_gemma_4_request_holds_only_its_windows_and_its_global_layers():
    layout = CacheLayout.of(read_config(Source.find("gemma-4-31b", dummy=True)).layer_kvs, 1)
    limits = Limits(2**15, 4, 4096, 1, 64, 1600, layout.windows)
    scheduler = Scheduler(limits, TreeSizer(Tree(), limits), prefix_caching=True)
    _, num_pages = run_in_turn(scheduler, [1] * 32000, 8)
    in_global, in_windows = 10 * 4 * 512 * (32000 + 64), 50 * 16 * 256 * (1024 + 64)
    assert num_pages * 64 * layout.num_planes * layout.width == 2 * (in_global + in_windows)


def hybrid_scheduler(num_states=24):
    limits = Limits(4096, 8, 256, 1, 16, 2000, num_states=num_states)
    return Scheduler(limits, TreeSizer(Tree(), limits), prefix_caching=True)


def test_a_second_request_with_a_shared_start_hits_a_snapshot_and_a_third_hits_all_of_it():
    scheduler = hybrid_scheduler()
    hits = [run_in_turn(scheduler, [1] * 2000 + [n] * 150)[0] for n in range(2, 5)]
    assert (hits[0], hits[2]) == (0, 2000)
    assert 2000 - hits[1] <= 150 + 16


def test_outputs_wait_one_step_for_their_prompts_snapshot_and_hold_up_no_other():
    scheduler = hybrid_scheduler()
    sequences = [sequence([prompt] * 70, 5) for prompt in (1, 1, 1, 2, 2, 2)]
    for each in sequences:
        scheduler.slots.add(each)
    steps = [[len(chunk.token_ids) for chunk in scheduler.schedule().plan.chunks] for _ in range(2)]
    assert steps == [[70, 70], [6] * 4]


def test_a_long_answer_does_not_evict_the_snapshots_of_other_conversations():
    scheduler = hybrid_scheduler()
    run_in_turn(scheduler, [1] * 100, 30)
    run_in_turn(scheduler, [2] * 2000, 2000)
    assert run_in_turn(scheduler, [1] * 100 + [0] * 30 + [5])[0] == 128


def run_clients(limits, prompts_of, num_clients, num_turns, answer_tokens):
    """Each client sends its next prompt when its answer ends. Returns what each turn computed."""
    scheduler = Scheduler(limits, TreeSizer(Tree(), limits), prefix_caching=True)
    turns, computed = {}, []

    def send(client, turn):
        scheduler.slots.add(one := sequence(prompts_of(client, turn), answer_tokens + 7 * client))
        turns[one] = client, turn

    for client in range(num_clients):
        send(client, 0)
    while turns:
        for scheduled in scheduler.schedule().scheduled_sequences:
            scheduler.advance(scheduled, [0])
            if len((one := scheduled.sequence).token_ids) == one.max_length:
                scheduler.slots.release(one)
                client, turn = turns.pop(one)
                computed += [one.prompt_length - one.num_cached_tokens] * (turn > 0)
                if turn + 1 < num_turns:
                    send(client, turn + 1)
    return computed


def test_long_answers_do_not_age_out_the_snapshots_of_their_prompts():
    limits = Limits(4096, 20, 256, 1, 16, 9000, num_states=30)
    chats = run_clients(limits, lambda c, turn: [c + 1] * (203 + 48 * turn) + [99, 99], 8, 4, 300)
    assert max(chats) <= 50 + 16
    shared = run_clients(limits, lambda c, turn: [1] * 512 + [2 + 9 * c + turn] * 40, 20, 3, 300)
    assert max(shared) == 40


def test_queued_outputs_all_start_from_their_prompts_snapshot():
    limits = Limits(4096, 20, 256, 1, 16, 9000, num_states=30)
    scheduler = Scheduler(limits, TreeSizer(Tree(), limits), prefix_caching=True)
    sequences = [sequence([1 + i // 8] * 100, 90) for i in range(160)]
    for each in sequences:
        scheduler.slots.add(each)
    while scheduler.slots.running or scheduler.slots.waiting:
        for scheduled in scheduler.schedule().scheduled_sequences:
            scheduler.advance(scheduled, [0])
            if len(scheduled.sequence.token_ids) == scheduled.sequence.max_length:
                scheduler.slots.release(scheduled.sequence)
    assert [each.num_cached_tokens for each in sequences] == [0, *[96] * 7] * 20


def test_beams_take_turns_when_states_are_short():
    limits, rng = Limits(512, 8, 64, 8, 4, 400, num_states=9), random.Random(0)
    scheduler = Scheduler(limits, TreeSizer(Tree(), limits), prefix_caching=True)
    search = Search(sequence([1] * 50, 30, beam_width=8))
    scheduler.slots.add(search.beams[0])
    for _ in range(300):
        for _ in scheduler.schedule().logits_owners:
            search.report(scheduler.slots, rng)
    assert (search.is_done, scheduler.slots.num_preemptions) == (True, 0)


class Tiered:
    """A scheduler whose copies to and from the host take one step."""

    def __init__(self, host_bytes=999, num_states=0):
        limits = Limits(512, 8, 64, 1, 4, 320, num_states=num_states)
        host = HostLimits(host_bytes, 32, (1, 1), (4, 1))
        self.scheduler = Scheduler(limits, TreeSizer(Tree(), limits), True, host)
        self.moves, self.schedule = [HostMoves()], self.scheduler.schedule
        self.scheduler.schedule = self.step

    def step(self):
        self.scheduler.host.note_progress(HostProgress(0, len(self.moves[-1].fetches)))
        self.moves.append((step := self.schedule()).plan.host_moves)
        return step

    def hits(self, *tokens, length=121, max_tokens=1):
        return [run_in_turn(self.scheduler, [t] * length, max_tokens)[0] for t in tokens]


def test_copying_ahead_keeps_each_steps_evictions_within_the_staging_memory():
    tiered = Tiered()
    tiered.hits(*range(30), length=161)  # each takes 41 pages at once
    assert 0 < max(len(moves.stores) for moves in tiered.moves) <= 32
    assert tiered.hits(0, 15, length=161) == [160, 160]


def test_a_full_host_tier_drops_the_oldest_tail():
    tiered = Tiered(host_bytes=40)
    tiered.hits(*range(12))
    assert 60 <= tiered.hits(0)[0] < 120


def test_outputs_of_one_prompt_restore_it_once():
    tiered = Tiered()
    tiered.hits(*range(14))
    others = [sequence([0] * 121, 9) for _ in range(4)]
    for each in others:
        tiered.scheduler.slots.add(each)
    assert [*tiered.hits(0), *(each.num_cached_tokens for each in others)] == [120] * 5
    assert tiered.scheduler.host.num_restored_pages == 30


def test_the_snapshots_that_an_answer_outdates_stay_off_the_host():
    tiered = Tiered(num_states=12)
    tiered.hits(*range(1, 6), length=9, max_tokens=400)
    states = [copy for moves in tiered.moves for copy in moves.stores.values() if copy.pool]
    assert 0 < len(states) <= 5 * 4
    assert run_in_turn(tiered.scheduler, [1] * 9 + [0] * 400)[0] == 408
