"""Brings a step's token masks to the device, which keeps the recent ones."""

from collections.abc import Iterator
from itertools import batched

import numpy as np

from jaxllm.runner.input_batch import StepInputs
from jaxllm.runner.state import StepSpec
from jaxllm.runner.uploads import ROWS, Upload, padded
from jaxllm.scheduler.plan import Mask


class MaskUploader:
    """A grammar has few distinct masks, so most steps upload only which node has which."""

    def __init__(self, spec: StepSpec) -> None:
        self._num_slots, self._size = spec.limits.max_num_seqs, spec.num_masks
        self._cached: dict[bytes, int] = {}  # each one's row on the device

    def uploads(self, masks: list[Mask], inputs: StepInputs) -> Iterator[Upload]:
        slots, nodes, bits = zip(*masks, strict=True)
        cached, distinct = self._cached, dict.fromkeys(bits)
        if len(cached) + len(distinct.keys() - cached.keys()) > self._size:
            cached.clear()  # one step's masks always fit
        for new in batched([mask for mask in distinct if mask not in cached], ROWS["masks"]):
            rows = range(len(cached), len(cached) + len(new))
            cached.update(zip(new, rows, strict=True))
            words = np.frombuffer(b"".join(new).ljust(ROWS["masks"] * len(new[0])), np.int32)
            yield Upload("masks", padded("masks", rows), words.reshape(ROWS["masks"], -1))

        index = list(slots)
        if any(nodes):
            row_of, batch = inputs.row_of(), inputs.batch
            first = (self._num_slots + batch.node_end - batch.num_nodes).tolist()
            index = [first[row_of[slot]] + node if node else slot for slot, node, _ in masks]
        node_masks = np.full((1, self._size), -1, np.int32)
        node_masks[0, index] = list(map(cached.__getitem__, bits))
        yield Upload("node_masks", padded("node_masks", []), node_masks)
