"""Keeps the device's tiles of shared prefixes in step with the batch."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxllm.runner.input_batch import StepInputs
from jaxllm.runner.uploads import Upload
from jaxllm.scheduler.plan import SharedPrefix, StepPlan
from pallas_kernels.paged_attention import SharedPrefixes
from pallas_kernels.paged_attention.shared import SharedTiling


class SharedPrefixUploader:
    """A batch usually stays the same for many steps, which then pack and upload nothing."""

    def __init__(self, tiling: SharedTiling | None) -> None:
        self._tiling = tiling
        self._batch: tuple[list[SharedPrefix], list[int], list[int]] | None = None
        self._packed: SharedPrefixes[np.ndarray] | None = None
        self._on_device: SharedPrefixes[np.ndarray] | None = None

    def prepare(self, plan: StepPlan, inputs: StepInputs, may_share: bool) -> bool:
        """Returns whether this step gains by a shared pass."""
        if not (may_share and self._tiling and plan.shared_prefixes):
            self._batch = self._packed = None
            return False
        slots = inputs.batch.slot[: plan.num_rows].tolist()
        counts = inputs.batch.num_tokens[: plan.num_rows].tolist()
        if (batch := (plan.shared_prefixes, slots, counts)) != self._batch:
            num_tokens = dict(zip(slots, counts, strict=True))
            self._batch, self._packed = batch, self._tiling.pack(plan.shared_prefixes, num_tokens)
        return self._packed is not None

    def uploads(self) -> Iterator[Upload]:
        """Yields what a program that has the shared pass needs for the prepared step."""
        if self._tiling and self._packed is not self._on_device:
            self._on_device = self._packed
            values = jax.tree.map(lambda array: array[None], self._packed or self._tiling.empty())
            yield Upload("shared_prefixes", np.zeros(1, np.int32), values)
