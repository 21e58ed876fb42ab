"""Launches steps. `PendingResult.read` waits for the device, and so does a step that returns many
logits; nothing else here does."""

import gc
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from jaxllm.runtime import uploads
from jaxllm.runtime.decide import Drawn
from jaxllm.runtime.memory import leave_gap
from jaxllm.runtime.packing import PackedStep, Packer
from jaxllm.runtime.programs import Decide, Forward, Programs, Read, Stage, Write
from jaxllm.runtime.readings import PendingReadouts, blank_block
from jaxllm.runtime.state import State, StepSpec, Weights
from jaxllm.types.plan import Mask, Readout, StepPlan, StepResult


class HalfStep(NamedTuple):
    """A step whose `forward` is launched."""

    plan: StepPlan
    packed: PackedStep


class PendingResult(NamedTuple):
    drawn: Drawn
    readouts: PendingReadouts

    def read(self) -> StepResult:
        token_ids, scores, nodes, guesses = self.drawn
        return StepResult(
            np.asarray(token_ids).tolist(),
            jax.device_get(scores),
            None if nodes is None else np.asarray(nodes).tolist(),
            None if guesses is None else np.asarray(guesses),
            self.readouts.read(),
        )


class Runner:
    def __init__(self, spec: StepSpec, weights: Weights, state: State) -> None:
        self.spec = spec
        self.programs = Programs(spec, weights)
        self.state = state
        self._fence = leave_gap(spec.mesh)
        self._packer = Packer(spec.layout, spec.config.vocab_size)

    def forward(self, plan: StepPlan, bucket: Forward | None = None) -> HalfStep:
        programs, packed = self.programs, self._packer.pack(plan)
        self._upload(uploads.before_forward(self.spec, plan, packed))
        for array in packed.arrays:
            self.state = programs[Stage()](self.state, array)
        needs = packed.num_tokens, plan.num_rows, packed.has_adapters, plan.drafts
        key = bucket or programs.forward_for(*needs)
        self.state = programs[key](self.state, programs.leaves)
        return HalfStep(plan, packed)

    def decide(self, half: HalfStep, masks: list[Mask], key: Decide | None = None) -> PendingResult:
        programs, (plan, packed) = self.programs, half
        if masks:
            self._upload(uploads.before_decide(self.spec, masks, packed))
        key = key or programs.decide_for(packed.num_results, plan.drafts, packed.is_plain)
        self.state, drawn = programs[key](self.state, programs.leaves)
        if not packed.has_logprobs:
            drawn = drawn._replace(scores=None)
        for array in jax.tree.leaves(drawn):
            array.copy_to_host_async()
        return PendingResult(drawn, PendingReadouts(plan.readings, packed, self._read))

    def warm_up(self, with_adapters: bool) -> None:
        """Compile every program, and run each on nothing, which changes nothing."""
        keys = self.programs.all_keys(with_adapters)
        self.programs.compile(keys)
        for key in keys:
            match key:
                case Forward():  # these come first
                    half = self.forward(StepPlan(), key)
                case Decide():
                    self.decide(half, [], key).read()
                case Write(field):
                    self._upload([uploads.blank(self.spec, field)])
                case Read(size, is_beam):
                    jax.block_until_ready(self._read(blank_block(size), is_beam))
        gc.collect()  # tracing makes a full collection due, which would stall a step for 0.3 s

    def _upload(self, each: Iterable[uploads.Upload]) -> None:
        for field, index, values in each:
            self.state = self.programs[Write(field)](self.state, index, values)

    def _read(self, block: np.ndarray, is_beam: bool) -> Readout[jax.Array]:
        return self.programs[Read(len(block), is_beam)](self.state, self.programs.leaves, block)
