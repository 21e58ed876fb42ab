"""Launches steps. No method here waits for the device; `PendingResult.read` does."""

import gc
from typing import NamedTuple

import jax
import numpy as np

from jaxllm.runtime.decide import Drawn
from jaxllm.runtime.memory import leave_gap
from jaxllm.runtime.packing import Packer
from jaxllm.runtime.programs import Decide, Forward, Programs, Stage
from jaxllm.runtime.state import State, StepSpec, Weights
from jaxllm.types.plan import StepPlan, StepResult


class PendingResult(NamedTuple):
    drawn: Drawn

    def read(self) -> StepResult:
        token_ids, scores, nodes = self.drawn
        paths = None if nodes is None else np.asarray(nodes).tolist()
        return StepResult(np.asarray(token_ids).tolist(), jax.device_get(scores), paths)


class Runner:
    def __init__(self, spec: StepSpec, weights: Weights, state: State) -> None:
        self.spec = spec
        self.programs = Programs(spec, weights)
        self.state = state
        self._fence = leave_gap(spec.mesh)
        self._packer = Packer(spec.layout, spec.config.vocab_size)

    def forward(self, plan: StepPlan, bucket: Forward | None = None) -> Decide:
        """Launch a step's first half, and return the program that is its second half."""
        programs, packed = self.programs, self._packer.pack(plan)
        for array in packed.arrays:
            self.state = programs[Stage()](self.state, array)
        num_rows = len(plan.decodes) + len(plan.chunks)
        forward = programs[bucket or programs.forward_for(packed.num_tokens, num_rows)]
        self.state = forward(self.state, programs.leaves)
        return programs.decide_for(packed.num_results, plan.drafts, packed.is_plain)

    def decide(self, key: Decide) -> PendingResult:
        self.state, drawn = self.programs[key](self.state, self.programs.leaves)
        for array in jax.tree.leaves(drawn):
            array.copy_to_host_async()
        return PendingResult(drawn)

    def warm_up(self) -> None:
        """Compile every program, and run each on a plan with no rows, which changes nothing."""
        keys = self.programs.all_keys()
        self.programs.compile(keys)
        for key in keys:
            if isinstance(key, Forward):
                self.forward(StepPlan(), key)
            elif isinstance(key, Decide):
                self.decide(key).read()
        gc.collect()  # tracing makes a full collection due, which would stall a step for 0.3 s
