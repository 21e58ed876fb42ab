from types import SimpleNamespace

from jaxllm.scheduler.plan import Limits, StepCosts
from jaxllm.speculative.tree import usual_tree
from jaxllm.speculative.tree_size import TreeSizer

TREE = usual_tree()
# About those of an 8B model on a GPU.
COSTS = StepCosts(0.0024, 0.09, (1, 8, 16, 32, 64, 128, 192, 256, 384, 512))


def sizer(costs=COSTS, max_num_nodes=256):
    return TreeSizer(TREE, Limits(4096, 256, 512, max_num_nodes, 64, 1000), costs)


def sequence():
    return SimpleNamespace(accepted=0.0, promised=0.0)


def sizes(sizer, steps, skill):
    """For one sequence whose drafts do `skill` times as well as the tree's chances."""
    chosen, credit = [], 0.0
    for _ in range(steps):
        chosen.append(sizer.choose(1, 0))
        if len(chosen) > 1 and min(chosen[-2:]) > 1:  # the step before has left drafts
            accepted, credit = divmod(credit + skill * sum(TREE.probability[1 : chosen[-1]]), 1)
            sizer.record(sequence(), chosen[-1], int(accepted))
    return chosen


def test_the_tree_shrinks_to_one_node_as_load_grows():
    by_load = [sizer().choose(load, 0) for load in (1, 2, 8, 32, 64, 128, 256)]
    assert by_load == sorted(by_load, reverse=True)
    assert (by_load[0] >= 32, by_load[-1]) == (True, 1)


def test_useless_drafts_are_given_up_and_good_ones_taken_up_again():
    adaptive = sizer()
    assert min(sizes(adaptive, 200, 1)) >= 32
    useless = sizes(adaptive, 2000, 0)
    assert 1 in useless[:100]
    assert sum(size > 1 for size in useless[100:]) < 0.04 * 2000
    assert min(sizes(adaptive, 300, 1)[-150:]) >= 16


def test_the_budget_goes_to_the_sequences_whose_drafts_are_accepted():
    shared, (good, new, bad) = sizer(), (sequence() for _ in range(3))
    assert shared.share(8, [good, new, bad]) == [8, 8, 8]
    for _ in range(30):
        shared.record(good, 8, 3)
        shared.record(bad, 8, 0)
    sizes = shared.share(8, [bad, new, good])
    assert sum(sizes) == 24
    assert sizes[0] < 4 < sizes[1] < sizes[2]
    for _ in range(200):  # with no drafts to judge it by, it gets another chance
        shared.record(bad, 1, 0)
    assert min(shared.share(8, [bad, new])) >= 7


def test_a_given_tree_is_whole_while_the_budget_allows():
    given = sizer(None, max_num_nodes=512)
    assert set(sizes(given, 200, 0)) == {64}
    assert [given.choose(load, 0) for load in (8, 9, 256)] == [64, 56, 2]
    assert [given.choose(load, 900) for load in (4, 8, 256)] == [64, 32, 1]
    assert [given.choose(load, 64) for load in (7, 8)] == [64, 56]
