"""The host's work for a step, counted and not timed."""

import gc
import sys

import pytest

from benchmarks.host_time import full_load
from jaxllm.engine.startup import _raise_gc_threshold


@pytest.fixture(autouse=True)
def default_collector():
    before = gc.get_threshold()
    gc.set_threshold(700, 10, 10)
    yield
    gc.set_threshold(*before)


def lines_a_step(step, num_steps):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        for _ in range(num_steps):
            step()
    finally:
        sys.settrace(before)
    return count / num_steps


def test_it_grows_with_the_batch_at_most_and_not_with_the_queue(tiny_folder):
    lines = {}
    for batch, queue in (200, 100), (200, 5000), (2000, 100):
        with full_load(str(tiny_folder), 300, batch, queue, num_steps=20) as step:
            lines[batch, queue] = lines_a_step(step, 4000 // batch)
    assert lines[200, 5000] < 1.05 * lines[200, 100]
    assert lines[200, 100] < lines[2000, 100] < 1.05 * 10 * lines[200, 100]


def test_a_large_batch_does_not_age_its_objects(tiny_folder):
    with full_load(str(tiny_folder), 300, 2000, 100, num_steps=20) as step:
        gc.collect()
        before = gc.get_stats()[1:]
        for _ in range(20):
            step()
        assert gc.get_stats()[1:] == before


@pytest.mark.parametrize("young", [0, 10**6])
def test_the_programs_own_higher_threshold_stands(young):
    gc.set_threshold(young, 5, 7)
    _raise_gc_threshold(2000)
    assert gc.get_threshold() == (young, 5, 7)
