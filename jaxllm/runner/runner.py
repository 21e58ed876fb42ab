"""Launches steps. `PendingResult.read` waits for the device, and so does a step that returns many
logits; on a GPU, nothing else here does."""

import gc
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllm.distributed.process_group import ProcessGroup
from jaxllm.errors import EngineError
from jaxllm.layers.sharding import paced, sharding
from jaxllm.runner import routed_experts, uploads
from jaxllm.runner.allocation import allocate, leave_gap
from jaxllm.runner.commit_states import deferred_rows
from jaxllm.runner.host_copies import HostCopies
from jaxllm.runner.input_batch import InputBuilder, StepInputs
from jaxllm.runner.logits_requests import Answer, Head, PendingLogits, blank_block
from jaxllm.runner.masks import MaskUploader
from jaxllm.runner.memory import bytes_per_device
from jaxllm.runner.programs import (
    CommitStates,
    ComputeLogits,
    Forward,
    Key,
    Programs,
    ReadExperts,
    SampleAndDraft,
    Stage,
    Write,
    split_state,
)
from jaxllm.runner.sample_and_draft import Sampled
from jaxllm.runner.shared_prefixes import SharedPrefixUploader
from jaxllm.runner.state import State, StepSpec, Weights, state_shapes
from jaxllm.sampling.logprobs import unpack_logprobs
from jaxllm.scheduler.plan import HostLimits, HostMoves, Mask, StepPlan, StepResult


class HalfStep(NamedTuple):
    """A step whose `forward` is launched."""

    plan: StepPlan
    inputs: StepInputs


class PendingResult(NamedTuple):
    sampled: Sampled | None  # None in a step that has only beams and unfinished prompts
    logits_results: PendingLogits
    experts: routed_experts.PendingExperts
    weight_version: int

    def read(self) -> StepResult:
        token_ids, scores, nodes, next_trees = self.sampled or ([], None, None, None)
        return StepResult(
            np.asarray(token_ids).tolist(),
            None if scores is None else unpack_logprobs(np.asarray(scores)),
            None if nodes is None else np.asarray(nodes).tolist(),
            None if next_trees is None else np.asarray(next_trees),
            self.logits_results.read(),
            self.experts.read(),
            self.weight_version,
        )


class Runner:
    """Runs plans on the devices. A process group's workers replay the calls that are broadcast."""

    def __init__(
        self,
        spec: StepSpec,
        weights: Weights,
        state: State,
        step_bytes: int,
        process_group: ProcessGroup,
        host: HostLimits | None = None,
    ) -> None:
        self.spec = spec
        self.programs = Programs(spec, weights)
        self.state = state
        self.host_copies = host and HostCopies(spec, host)
        self.weight_version = 0  # counts the updates
        self._step_bytes, self._process_group = step_bytes, process_group
        self._fences = [leave_gap(d, step_bytes) for d in spec.mesh.local_devices if spec.on_gpu]
        self._input_builder = InputBuilder(spec.layout, spec.config.vocab_size)
        self._shared_prefixes = SharedPrefixUploader(spec.shared_tiling)
        self._masks = MaskUploader(spec)
        self._staged: StepInputs | None = None  # what the devices hold, unless they have masks too

    def forward(self, plan: StepPlan, bucket: Forward | None = None) -> HalfStep:
        inputs = self._input_builder.pack(plan)
        self._upload(uploads.before_forward(self.spec, plan, inputs))
        needs = inputs.num_tokens, plan.num_rows, inputs.has_adapters, plan.drafts
        shares = self._shared_prefixes.prepare(plan, inputs)
        bucket = bucket or self.programs.forward_for(*needs, shares)
        if bucket.shares_prefixes:
            self._upload(self._shared_prefixes.uploads())
        if inputs is not self._staged:
            self._staged = inputs
            for array in inputs.arrays:
                self.launch(Stage(inputs.is_short), array)
        self.launch(bucket)
        return HalfStep(plan, inputs)

    def sample_and_draft(
        self, half: HalfStep, masks: list[Mask], key: SampleAndDraft | None = None
    ) -> PendingResult:
        plan, inputs = half
        if masks:
            self._staged = None
            self._upload(self._masks.uploads(masks, inputs))
        sampled = None
        # With no row to sample, any result will do for the host to wait on.
        if inputs.num_results or not plan.logits_requests:
            key = key or self.programs.sampler_for(inputs.num_results, plan.drafts, inputs.is_plain)
            sampled = self.launch(key)
            sampled = sampled if inputs.has_logprobs else sampled._replace(scores=None)
        if plan.deferred:
            commit = self.programs.commit_for(len(plan.deferred))
            self.launch(commit, deferred_rows(plan, commit.num_rows))
        for array in jax.tree.leaves(sampled):
            array.copy_to_host_async()
        return PendingResult(
            sampled,
            PendingLogits(plan.logits_requests, inputs, self._compute_logits),
            routed_experts.PendingExperts(
                plan.experts_requests, partial(self.launch, ReadExperts())
            ),
            self.weight_version,
        )

    def launch(self, key: Key, *arguments: Any) -> Any:
        self._process_group.broadcast("launch", key, *arguments)
        if isinstance(key, Forward | SampleAndDraft | ComputeLogits):
            arguments = self.programs.leaves_for(key), *arguments
        written, result = self.programs[key](*split_state(key, self.state), *arguments)
        self.state = self.state._replace(**written)
        if not isinstance(key, Forward | SampleAndDraft):
            paced((written, result), self.spec.mesh)
        return result

    def move_pages(self, moves: HostMoves) -> None:
        self._process_group.broadcast("move_pages", moves)
        assert self.host_copies is not None
        self.state = self.host_copies.run(moves, self.state)

    def compile(self, keys: list[Key]) -> None:
        self._process_group.broadcast("compile", keys)
        self.programs.compile(keys)

    def warm_up(self, with_adapters: bool) -> None:
        """Compiles every program, and runs each on an empty plan, which changes no state."""
        keys = self.programs.all_keys(with_adapters)
        self.compile(keys)
        for key in keys:
            match key:
                case Forward():  # these come first
                    half = self.forward(StepPlan(), key)
                case SampleAndDraft():
                    self.sample_and_draft(half, [], key).read()
                case Stage(is_short=False):  # an empty plan is short
                    self._staged = None
                    self.launch(key, self._input_builder.with_edits([]))
                case CommitStates(num_rows):
                    self.launch(key, deferred_rows(StepPlan(), num_rows))
                case Write(field):
                    self._upload([uploads.blank(self.spec, field)])
                case ComputeLogits(size, head):
                    jax.block_until_ready(self._compute_logits(blank_block(size), head))
                case ReadExperts():
                    jax.block_until_ready(self.launch(key, routed_experts.blank_block()))
        gc.collect()  # tracing makes a full collection due, which would stall a step for 0.3 s

    def free_pool(self) -> None:
        """Frees the KV pool and any recurrent states."""
        for array in jax.tree.leaves((self.state.pool, self.state.states)):
            if not array.is_deleted():
                array.block_until_ready().delete()

    def restore_pool(self) -> None:
        shapes = list(state_shapes(self.spec)[:2])
        if not (made := allocate(shapes, self._step_bytes, self.spec.mesh)):
            raise EngineError(
                "the engine stays asleep, since no piece of free memory holds its KV pool of "
                f"{bytes_per_device(shapes) / 2**30:.2f} GiB beside a step; delete the arrays that "
                "were made since sleep(), or make them before the engine, which then takes only "
                "what they leave"
            )
        self.state = self.state._replace(pool=made[0], states=made[1])

    def free_weights(self) -> None:
        """Frees the parameters that an update fills. A drafter's and the constants stay."""
        for mapped in self.programs.weights.model.weight_map():
            if not (array := mapped.param.get_value()).is_deleted():
                array.block_until_ready().delete()

    def restore_weights(self) -> None:
        """Allocates zeros in the place of the parameters that were freed."""
        params = (mapped.param for mapped in self.programs.weights.model.weight_map())
        if not (freed := [param for param in params if param.get_value().is_deleted()]):
            return
        arrays = (param.get_value() for param in freed)
        shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for a in arrays]
        if not (made := allocate(shapes, self._step_bytes, self.spec.mesh)):
            raise EngineError(
                f"free memory does not hold the {bytes_per_device(shapes) / 2**30:.2f} GiB of "
                "weights that sleep(level=2) gave up; delete arrays that were made since"
            )
        for param, array in zip(freed, made, strict=True):
            param.set_value(array)
        self.programs.refresh_leaves()

    def _upload(self, each: Iterable[uploads.Upload]) -> None:
        for field, index, values in each:
            if isinstance(values, jax.Array):  # prompt embeddings, on one device
                whole = sharding(self.spec.mesh)
                values = (
                    jax.device_put(values, whole)
                    if self._process_group.is_alone
                    else np.asarray(values)
                )
            self.launch(Write(field), index, values)

    def _compute_logits(self, block: np.ndarray, head: Head) -> Answer[jax.Array]:
        return self.launch(ComputeLogits(len(block), head), block)
