from itertools import product

import numpy as np
import pytest

from jaxllm.runner import input_batch
from jaxllm.runner.input_batch import InputBuilder, Layout
from jaxllm.scheduler.plan import Chunk, StepPlan

AROUND = 0, input_batch._SHORT - 1, input_batch._SHORT


@pytest.mark.parametrize("layout", [Layout(200, 300), Layout(4, 300), Layout(72, 72)])
def test_a_short_packet_loses_nothing(layout):
    packer, kinds = InputBuilder(layout, 100), set()
    for decodes, tokens, edits in product(AROUND, AROUND, (*AROUND, 1025)):
        plan = StepPlan(
            page_edits=[(0, 1, index, index + 5) for index in range(edits)],
            decodes=dict.fromkeys(range(1, 1 + decodes), 1),
            chunks=[Chunk(0, 9, list(range(1, 1 + tokens)), True)] if tokens else [],
        )
        if decodes >= layout.max_rows or decodes + tokens > layout.max_tokens:
            continue
        step = packer.pack(plan)
        sent = step.arrays[-1][layout.short.source_index] if step.is_short else step.arrays[-1]
        np.testing.assert_equal(layout.view(sent), step.batch)
        assert step.is_short == (max(decodes + tokens, edits) < input_batch._SHORT)
        kinds.add(step.is_short)
    assert kinds == {False, True}


def test_a_short_packet_does_not_grow_with_the_limits():
    assert len(Layout(2048, 8192).short.kept) == len(Layout(256, 256).short.kept)
