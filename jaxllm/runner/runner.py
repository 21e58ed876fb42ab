"""Launches steps. Reading a result waits for the device, and so does a step that returns many
logits; on a GPU, nothing else here does."""

import gc
from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxllm.distributed.process_group import ProcessGroup
from jaxllm.layers.sharding import sharding
from jaxllm.runner import fork_beams, routed_experts, uploads
from jaxllm.runner.commit_states import deferred_rows
from jaxllm.runner.executor import Executor
from jaxllm.runner.follow import blank_outcome, pack_outcome
from jaxllm.runner.handoff import Link
from jaxllm.runner.host_copies import HostCopies
from jaxllm.runner.input_batch import InputBuilder, StepInputs
from jaxllm.runner.logits_requests import Head, PackedAnswer, PendingLogits, blank_block
from jaxllm.runner.masks import MaskUploader
from jaxllm.runner.program_keys import (
    CommitStates,
    ComputeLogits,
    CopyPlan,
    Follow,
    ForkBeams,
    Forward,
    Key,
    MultiStep,
    ReadExperts,
    SampleAndDraft,
    Write,
    is_for_stage,
)
from jaxllm.runner.sample_and_draft import Sampled
from jaxllm.runner.shared_prefixes import SharedPrefixUploader
from jaxllm.runner.state import State
from jaxllm.sampling.logprobs import unpack_logprobs
from jaxllm.scheduler.plan import HostMoves, HostProgress, Mask, StepPlan, StepResult


class HalfStep(NamedTuple):
    """A step whose `forward` is launched."""

    plan: StepPlan
    inputs: StepInputs
    sampled: Sampled | None  # if the launch ran several steps, and so has sampled too
    forks: fork_beams.PendingForks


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
        self, executors: list[Executor], meshes: list[Mesh], process_group: ProcessGroup
    ) -> None:
        """`meshes` are those of all stages, and `executors` run the ones in this process. The
        last stage is among those of process 0."""
        self.executors, self._last = executors, executors[-1]
        self.spec = spec = self._last.spec
        self.programs = self._last.programs
        self.weight_version = 0  # counts the updates
        own = {each.spec.mesh: each for each in executors}
        links = [*(Link(pair, executors) for pair in pairwise(meshes)), None]
        self._stages = list(zip(map(own.get, meshes), links, strict=True))  # with the link onwards
        self._process_group = process_group
        self._input_builder = InputBuilder(spec.layout, spec.config.vocab_size)
        self._shared_prefixes = SharedPrefixUploader(spec.shared_tiling)
        self._masks = MaskUploader(spec)
        self._copied: StepInputs | None = None  # what the devices hold, unless they have masks too

    @property
    def state(self) -> State:
        return self._last.state

    def forward(self, plan: StepPlan, key: Forward | MultiStep | None = None) -> HalfStep:
        """Launches a step's first half, or all of several steps. A warm-up gives the `key`."""
        inputs = self._input_builder.pack(plan)
        self._upload(uploads.before_forward(self.spec, plan, inputs))
        forks = fork_beams.PendingForks(self.spec, plan.forks, self._fork_beams)
        may_share = self.programs.may_share_prefixes(inputs.num_tokens)
        shares_prefixes = self._shared_prefixes.prepare(plan, inputs, may_share)
        if plan.num_steps > 1:
            key = self.programs.multi_step_for(plan.num_rows, shares_prefixes, inputs.is_plain)
        key = key or self.programs.forward_for(
            inputs.num_tokens,
            plan.num_rows,
            has_adapters=inputs.has_adapters,
            has_trees=plan.drafts,
            shares_prefixes=shares_prefixes,
            has_chunks=bool(plan.chunks),
        )
        if (key.forward if isinstance(key, MultiStep) else key).shares_prefixes:
            self._upload(self._shared_prefixes.uploads())
        self._copy_plan(inputs)
        return HalfStep(plan, inputs, self.launch(key), forks)

    def edit_pages(self, plan: StepPlan) -> None:
        """Applies the page edits of a plan that has no rows."""
        self._copy_plan(self._input_builder.pack(plan))

    def sample_and_draft(
        self, half: HalfStep, masks: list[Mask], key: SampleAndDraft | None = None
    ) -> PendingResult:
        plan, inputs, sampled, _ = half
        if masks:
            self._copied = None
            self._upload(self._masks.uploads(masks, inputs))
        # With no row to sample, any result will do for the host to wait on.
        if plan.num_steps == 1 and (inputs.num_results or not plan.logits_requests):
            key = key or self.programs.sampler_for(
                inputs.num_results,
                drafts=plan.drafts,
                is_plain=inputs.is_plain,
                has_processors=inputs.has_processors or bool(masks),
            )
            sampled = self.launch(key)
        if sampled and not inputs.has_logprobs:
            sampled = sampled._replace(scores=None)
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

    def follow(self, plan: StepPlan, result: StepResult, roots: list[int], age: int) -> None:
        """Gives a pipeline's earlier stages the result of the batch before the newest `age`."""
        if roots:
            key = self.programs.follow_for(len(roots))
            self.launch(key, age, pack_outcome(self.spec, plan, result, roots, key.num_rows))

    def launch(self, key: Key, *arguments: Any) -> Any:
        """Launches a program on every stage that it is for, and returns the last one's result."""
        self._process_group.broadcast("launch", key, *arguments)
        result = None
        for executor, link in self._stages:
            if executor and is_for_stage(key, executor.spec):
                result = executor.launch(key, *arguments)
            if link and isinstance(key, Forward):
                link.send(key.num_tokens)
        return result

    def compile(self, keys: list[Key]) -> None:
        self._process_group.broadcast("compile", keys)
        for each in self.executors:
            each.programs.compile(keys)

    def move_pages(self, moves: HostMoves) -> None:
        self._process_group.broadcast("move_pages", moves)
        for each in self.executors:
            assert each.host_copies is not None
            each.state = each.host_copies.run(moves, each.state)

    def host_progress(self) -> HostProgress:
        """That of this process's slowest stage."""
        storing, arrived = zip(*(each.progress() for each in self._host_copies), strict=True)
        return HostProgress(max(storing), min(arrived))

    def wait_for_host_copies(self) -> None:
        for each in self._host_copies:
            each.wait()

    def clear_host_copies(self) -> None:
        for each in self._host_copies:
            each.clear()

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
                case MultiStep():
                    jax.block_until_ready(self.forward(StepPlan(), key).sampled)
                case CopyPlan(is_short=False):  # an empty plan is short
                    self._copied = None
                    self.launch(key, self._input_builder.with_edits([]))
                case CommitStates(num_rows):
                    self.launch(key, deferred_rows(StepPlan(), num_rows))
                case Follow(num_rows):
                    self.launch(key, 0, blank_outcome(self.spec, num_rows))
                case Write(field):
                    self._upload([uploads.blank(self.spec, field)])
                case ComputeLogits(size, head):
                    jax.block_until_ready(self._compute_logits(blank_block(size), head))
                case ForkBeams(size):
                    self._fork_beams(fork_beams.blank_block(self.spec, size))
                case ReadExperts():
                    jax.block_until_ready(self.launch(key, routed_experts.blank_block()))
        gc.collect()  # tracing makes a full collection due, which would stall a step for 0.3 s

    @property
    def _host_copies(self) -> list[HostCopies]:
        return [each.host_copies for each in self.executors if each.host_copies]

    def _copy_plan(self, inputs: StepInputs) -> None:
        if inputs is not self._copied:
            self._copied = inputs
            for array in inputs.arrays:
                self.launch(CopyPlan(inputs.is_short), array)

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

    def _fork_beams(self, block: np.ndarray) -> jax.Array:
        return self.launch(ForkBeams(len(block)), block)

    def _compute_logits(self, block: np.ndarray, head: Head) -> PackedAnswer:
        return self.launch(ComputeLogits(len(block), head), block)
