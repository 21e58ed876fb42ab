"""No key or call starves another, and ordinary overload is still first come, first served."""

import random
from collections import Counter
from itertools import groupby

import pytest

from jaxllm.scheduler.plan import Limits
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.speculative.tree import Tree
from jaxllm.speculative.tree_size import TreeSizer
from tests.support.simulated_device import Search, sequence


class Engine:
    def __init__(self, num_slots=64, num_pages=10**5, budget=256):
        limits = Limits(4096, num_slots, budget, 1, 4, num_pages, max_loras=1)
        self.scheduler = Scheduler(limits, TreeSizer(Tree(), limits), prefix_caching=False)
        self.slots, self.started = self.scheduler.slots, {}

    def add(self, count, max_tokens, length=2, **caller):
        added = [sequence([1] * length, max_tokens, **caller) for _ in range(count)]
        for each in added:
            self.slots.add(each)
        return added

    def run(self, num_steps):
        for _ in range(num_steps):
            for scheduled in self.scheduler.schedule().scheduled_sequences:
                self.scheduler.advance(scheduled, [0])
                each = scheduled.sequence
                self.started[each] = each.request.caller
                if len(each.token_ids) == each.max_length:
                    self.slots.release(each)

    def running_by_key(self):
        return Counter(each.request.caller.key for each in self.slots.running)


@pytest.mark.parametrize("key", [0, 1])
@pytest.mark.parametrize(("num_slots", "num_pages"), [(64, 10**5), (2, 10**5), (64, 300)])
def test_a_small_request_starts_at_once_beside_1024_long_outputs(key, num_slots, num_pages):
    engine = Engine(num_slots, num_pages)
    engine.add(1024, 400, call=1)
    engine.run(30)
    [small] = engine.add(1, 5, key=key, call=2)
    engine.run(7)
    assert len(small.token_ids) == small.max_length


def test_keys_share_the_slots_equally_and_then_preempt_no_more():
    engine = Engine(num_slots=12)
    for key in range(3):
        for call in range(100):
            engine.add(1, 300, key=key, call=call)
        engine.run(20)
    assert engine.running_by_key() == {0: 4, 1: 4, 2: 4}
    before = engine.slots.num_preemptions
    engine.run(2000)
    assert (engine.running_by_key(), engine.slots.num_preemptions) == ({0: 4, 1: 4, 2: 4}, before)


def test_a_key_with_long_prompts_gets_its_share_of_the_pool_and_not_of_the_slots():
    engine = Engine(num_slots=64, num_pages=1000)
    engine.add(50, 100, length=900, key=0)
    engine.run(30)
    engine.add(500, 20, key=1)
    engine.run(30)
    running = engine.running_by_key()
    assert running[0] == 3  # of 4. With 2 it would have half the pool, and key 1 more of the slots
    assert running[1] > 32


def test_keys_alternate_in_a_single_slot():
    engine = Engine(num_slots=1)
    engine.add(3, 2, key=0)
    engine.add(3, 2, key=1)
    engine.run(12)
    assert [caller.key for caller in engine.started.values()] == [0, 1] * 3


def test_priority_orders_only_its_own_keys_requests():
    engine = Engine(num_slots=1)
    for call, (key, priority) in enumerate([(0, 5), (0, 0), (1, -9), (1, -9), (0, -1), (0, 0)]):
        engine.add(1, 1, key=key, call=call, priority=priority)
    engine.run(6)
    assert [caller.call for caller in engine.started.values()] == [4, 2, 1, 3, 5, 0]


def test_a_lower_priority_preempts_nobody():
    engine = Engine()
    engine.add(64, 100, call=1)
    engine.run(2)
    engine.add(1, 1, call=2, priority=1)
    engine.run(10)
    assert (len(engine.slots.waiting), engine.slots.num_preemptions) == (1, 0)


def test_calls_of_a_few_outputs_start_in_order_and_whole():
    engine = Engine()
    for call in range(40):
        engine.add(8, 10 + call % 7, call=call)
    engine.run(200)
    calls = [call for call, _ in groupby(caller.call for caller in engine.started.values())]
    assert (calls[-36:], engine.slots.num_preemptions) == (list(range(4, 40)), 0)


def test_a_batch_of_long_prompts_gives_way_after_each():
    engine = Engine()
    engine.add(100, 1, length=1000, call=1)
    engine.run(1)
    [small] = engine.add(1, 1, call=2)
    engine.run(9)
    assert list(engine.started).index(small) <= 2


def test_a_large_call_is_not_starved_by_a_stream_of_small_ones():
    engine = Engine(num_slots=8)
    large = engine.add(100, 5, call=0)
    for call in range(1, 300):
        engine.add(1, 5, call=call)
        engine.run(1)
    assert all(len(each.token_ids) == each.max_length for each in large)


def test_a_large_call_gives_up_its_lora_slot_after_one_more_batch():
    engine = Engine()
    engine.add(1024, 20, adapter=b"a", call=1)
    engine.run(2)
    [small] = engine.add(1, 2, adapter=b"b", key=1, call=2)
    engine.run(45)
    assert small in engine.started


def test_a_lighter_key_cannot_keep_a_lora_slot_for_ever():
    engine = Engine()
    engine.add(8, 500, key=1)
    engine.add(1, 20, adapter=b"a")
    engine.run(1)
    [other] = engine.add(1, 2, adapter=b"b", key=1, call=1)
    for call in range(1, 6):
        engine.add(1, 20, adapter=b"ac"[call % 2 :][:1], call=call)
        engine.run(15)
    assert other in engine.started


def test_calls_that_alternate_between_adapters_still_run_in_batches():
    engine = Engine()
    added = [engine.add(1, 20, adapter=b"ab"[i % 2 :][:1], call=i)[0] for i in range(100)]
    engine.run(45)
    assert all(len(each.token_ids) == each.max_length for each in added)


def test_a_call_that_waits_for_a_lora_slot_hides_no_other():
    engine = Engine()
    engine.add(1, 2000, adapter=b"a", call=1)
    engine.add(2000, 10, adapter=b"b", call=2)
    [plain] = engine.add(1, 2, call=3)
    engine.run(1)
    assert plain in engine.started


def test_one_keys_preempted_beams_do_not_go_before_other_keys():
    engine, rng = Engine(num_slots=8), random.Random(0)
    firsts = engine.add(2, 300, beam_width=4)
    searches = {id(first.request): Search(first) for first in firsts}
    for key in range(5):
        others = engine.add(key > 0, 300, key=key)
        for _ in range(8):
            step = engine.scheduler.schedule()
            for beam in step.logits_owners:
                searches[id(beam.request)].report(engine.slots, rng)
            for scheduled in step.scheduled_sequences:
                engine.scheduler.advance(scheduled, [0])
        assert not any(each.is_fresh for each in others)
