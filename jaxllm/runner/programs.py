"""Chooses and compiles a step's programs. Context lengths and sampling settings are data."""

import gc
import logging
import operator
import os
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from importlib import import_module
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Compiled, Lowered

from jaxllm.jax_settings import FOR_STEPS, own_settings
from jaxllm.layers.sharding import sharding
from jaxllm.runner import fork_beams, logits_requests, routed_experts, uploads
from jaxllm.runner.commit_states import commit_states
from jaxllm.runner.fixed_order import in_fixed_order
from jaxllm.runner.follow import blank_outcome, follow
from jaxllm.runner.forward import copy_plan, forward
from jaxllm.runner.multi_step import multi_step
from jaxllm.runner.program_cache import open_program_cache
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
    split_state,
)
from jaxllm.runner.sample_and_draft import sample_and_draft
from jaxllm.runner.state import State, StepSpec, Weights, state_shapes
from jaxllm.scheduler.plan import MOST_MULTI_STEP_ROWS
from pallas_kernels.paged_attention.tiles import SMALL_STEP

_log = logging.getLogger(__name__)
_CPU_TOKENS = (1, 4, 16, 32, 64, 128, *(256 << i for i in range(12)))
# Up to 128 tokens a GPU is bound by reading the weights. Past that, padding costs time.
_GPU_TOKENS = (1, 8, 16, 32, 64, *(size << i for i in range(12) for size in (128, 192)))
_ROWS = (1, 4, 16, *(64 << i for i in range(12)))
# A few large trees need other attention tiles than many single tokens do, so on a GPU these token
# buckets get a second program, for at most this many rows.
_FEW_ROWS = {size: size // 16 for size in (16, 32, 64, 128, 192, 256)}
# On a GPU, a pass over shared prefixes is one more launch in every layer, even if there are none.
# Only large steps can afford that, so small ones get a second program, from this many tokens on.
_FEWEST_TOKENS_TO_SHARE = 32
# Skipping the logits processors at run time takes five passes over the logits. So row buckets
# from this size on get a program without them.
_FEWEST_ROWS_UNPROCESSED = 128


class Programs:
    """Compiles each program on first use, or many at once."""

    def __init__(self, spec: StepSpec, weights: Weights) -> None:
        self._spec = spec
        self.weights = weights
        # Flattening a Flax model takes milliseconds, so programs take its leaves.
        self.leaves, self._structure = jax.tree.flatten(weights)
        # The parameters of other stages are abstract.
        self._absent = {
            i for i, x in enumerate(self.leaves) if spec.stage and not isinstance(x, jax.Array)
        }
        # A user's `logits` may read a layer's parameter.
        layers = weights.model.layers if weights.model.is_built_in() else ()
        in_layers = set(map(id, jax.tree.leaves(layers)))
        in_drafter = set(map(id, jax.tree.leaves(weights.drafter)))
        self._drafting = [i for i, leaf in enumerate(self.leaves) if id(leaf) not in in_layers]
        self._sampling = [i for i in self._drafting if id(self.leaves[i]) not in in_drafter]
        tokens = _GPU_TOKENS if spec.on_gpu else _CPU_TOKENS
        self.token_buckets = _up_to(tokens, spec.limits.max_num_batched_tokens)
        self._row_buckets = _up_to(_ROWS, spec.limits.max_num_seqs)
        self._few_rows = _FEW_ROWS if spec.target.uses_triton and len(spec.tree) > 1 else {}
        # These buckets can hold plain decoding.
        plain = self.token_buckets[: bisect_left(self.token_buckets, spec.limits.max_num_seqs) + 1]
        # Attention is faster if it need not expect trees.
        self._treeless = [size for size in plain if size <= SMALL_STEP and self._few_rows]
        # From this size on, prefill has kernels of its own.
        least = 2 if spec.config.recurrent else SMALL_STEP + 1
        self._decoding = [size for size in plain if size >= least and spec.target.uses_triton]
        self._compiled: dict[Key, Compiled] = {}
        self._has_announced = False
        arguments = [(leaf.shape, leaf.dtype, leaf.sharding) for leaf in self.leaves]
        if spec.target.is_hopper:  # only this import tells XLA how to load a stored Mosaic kernel
            import_module("pallas_kernels.mosaic")
        # No key covers a user's own code. JAX's cache still serves it, by the lowered program.
        description, self._cache = repr((spec, self._structure, arguments)), None
        if weights.model.is_built_in():
            self._cache = open_program_cache(list(spec.mesh.devices.flat), description)

    def __len__(self) -> int:
        return len(self._compiled)

    def __getitem__(self, key: Key) -> Compiled:
        if key not in self._compiled:
            if not self._has_announced:
                _log.info("Compiling or loading each program when it is first needed")
                self._has_announced = True
            # Not through `compile`: a thread pool takes no work once the main thread has returned.
            self._compiled[key] = self._prepare(key)()
        return self._compiled[key]

    def refresh_leaves(self) -> None:
        """Flattens the weights again, after parameters have been given new values."""
        self.leaves = jax.tree.leaves(self.weights)

    def leaves_for(self, key: Key) -> list[jax.Array]:
        """Returns only the weights that a program reads, since unused arguments slow a launch."""
        if isinstance(key, Forward | MultiStep) and not self._absent:
            return self.leaves
        return [self.leaves[i] for i in self._read_by(key) if i not in self._absent]

    def forward_for(
        self,
        num_tokens: int,
        num_rows: int,
        has_adapters: bool = False,
        has_trees: bool = True,
        shares_prefixes: bool = False,
        has_chunks: bool = True,
    ) -> Forward:
        spec, size = self._spec, self._token_bucket(num_tokens)
        rows, shares = min(size, spec.limits.max_num_seqs), self.may_share_prefixes(size)
        if spec.target.uses_triton and size <= SMALL_STEP:
            shares &= shares_prefixes
        if size in self._decoding and not (has_chunks or has_trees or has_adapters):
            return Forward(size, rows, False, False, shares, only_decodes=True)
        takes_trees = size not in self._treeless or (has_trees and size > 1)
        if takes_trees and not shares and num_rows <= self._few_rows.get(size, -1):
            rows = min(rows, self._few_rows[size])
        return Forward(size, rows, has_adapters, takes_trees, shares)

    def may_share_prefixes(self, num_tokens: int) -> bool:
        fewest = _FEWEST_TOKENS_TO_SHARE if self._spec.target.uses_triton else 0
        return self._spec.shared_tiling is not None and self._token_bucket(num_tokens) >= fewest

    def sampler_for(
        self, num_rows: int, drafts: bool, is_plain: bool, has_processors: bool = True
    ) -> SampleAndDraft:
        rows = self._row_bucket(num_rows)
        gains = rows >= _FEWEST_ROWS_UNPROCESSED and not (drafts or is_plain)
        return SampleAndDraft(rows, drafts, is_plain, has_processors or not gains)

    def multi_step_for(self, num_rows: int, shares_prefixes: bool, is_plain: bool) -> MultiStep:
        bucket = self.forward_for(
            num_rows, num_rows, has_trees=False, shares_prefixes=shares_prefixes, has_chunks=False
        )
        return MultiStep(bucket, self.sampler_for(bucket.num_rows, False, is_plain))

    def commit_for(self, num_rows: int) -> CommitStates:
        return CommitStates(self._row_bucket(num_rows))

    def follow_for(self, num_rows: int) -> Follow:
        return Follow(self._row_bucket(num_rows))

    def all_keys(self, with_adapters: bool = False) -> list[Key]:
        drafts = (False, True) if len(self._spec.tree) > 1 else (False,)
        kinds = product(self._row_buckets, drafts, (False, True), (False, True))
        samplers = dict.fromkeys(self.sampler_for(*kind) for kind in kinds)
        forwards = (
            self.forward_for(size, rows, has_adapters, *flags)
            for has_adapters in ((False, True) if with_adapters else (False,))
            for size in self.token_buckets
            for rows in (1, size)
            for flags in product((False, True), repeat=3)
        )
        limits = self._spec.limits
        most_rows = min(MOST_MULTI_STEP_ROWS, limits.max_num_seqs) * (limits.steps_a_launch > 1)
        forms = product(range(1, most_rows + 1), (False, True), (False, True))
        multi_steps = dict.fromkeys(self.multi_step_for(*form) for form in forms)
        is_used = {
            "adapters": with_adapters,
            "deepstack": self._spec.config.num_deepstack_layers,
            "shared_prefixes": self._spec.shared_tiling,
        }
        writes = [Write(field) for field in uploads.ROWS if is_used.get(field, True)]
        reads: list[Key] = [
            ComputeLogits(*key)
            for key in product(logits_requests.BLOCK_SIZES, logits_requests.HEADS)
        ]
        reads += map(ForkBeams, logits_requests.BLOCK_SIZES if limits.predicts_forks else ())
        reads += [ReadExperts()] if self._spec.config.moe else []
        reads += map(CommitStates, self._row_buckets if self._spec.config.recurrent else ())
        reads += map(Follow, self._row_buckets if self._spec.stage else ())
        return [
            *dict.fromkeys(forwards),
            *samplers,
            *multi_steps,
            *reads,
            *writes,
            CopyPlan(False),
            CopyPlan(True),
        ]

    def compile(self, keys: Iterable[Key]) -> None:
        """Compiles in threads. Lowering holds the GIL and compiling does not, so they overlap."""
        missing = [
            key for key in keys if key not in self._compiled and is_for_stage(key, self._spec)
        ]
        if missing:
            _log.info("Compiling or loading %d programs", len(missing))
        started = time.perf_counter()
        with _without_collections(), ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as threads:
            jobs = [threads.submit(self._prepare(key)) for key in missing]
            self._compiled.update(zip(missing, (job.result() for job in jobs), strict=True))
        _log.debug("Compiled %s in %.1f s", missing, time.perf_counter() - started)

    def lower(self, key: Key, platform: str | None = None) -> Lowered:
        """Lowers a program as one `shard_map`, in which all code sees a single device's shards."""
        spec, whole = self._spec, sharding(self._spec.mesh)
        written, read = split_state(key, state_shapes(spec))

        def with_weights(function: Callable[..., Any], **static: Any) -> Callable[..., Any]:
            def call(state: State, leaves: list[Any], *rest: jax.Array) -> Any:
                values = iter(leaves)
                given = {
                    i: _poison(self.leaves[i]) if i in self._absent else next(values)
                    for i in self._read_by(key)
                }
                leaves = [given.get(i) for i in range(len(self.leaves))]
                weights = jax.tree.unflatten(self._structure, leaves)
                return function(spec, weights, state, *rest, **static)

            return call

        arguments: tuple[Any, ...] = (self.leaves_for(key),)
        match key:
            case CopyPlan(is_short):
                function: Callable[..., Any] = partial(copy_plan, spec, is_short=is_short)
                size = len(spec.layout.short.kept) if is_short else spec.layout.size
                arguments = (jax.ShapeDtypeStruct((size,), np.int32, sharding=whole),)
            case Write(field):
                function = partial(uploads.write, spec, field=field)
                arguments = uploads.argument_shapes(spec, field)
            case Forward():
                function = with_weights(forward, **asdict(key))
            case SampleAndDraft():
                function = with_weights(sample_and_draft, **asdict(key))
            case MultiStep():
                function = with_weights(multi_step, key=key)
            case CommitStates(num_rows):
                function = partial(commit_states, spec)
                arguments = (np.zeros(num_rows, np.int32),)
            case ComputeLogits(size, head):
                function = with_weights(logits_requests.compute_logits, head=head)
                arguments += (logits_requests.blank_block(size),)
            case ForkBeams(size):
                function = partial(fork_beams.fork_beams, spec)
                arguments = (fork_beams.blank_block(spec, size),)
            case Follow(num_rows):
                function, arguments = partial(follow, spec), (blank_outcome(spec, num_rows),)
            case ReadExperts():
                function = partial(routed_experts.read_experts, spec)
                arguments = (routed_experts.blank_block(),)

        def program(written: dict[str, Any], read: State, *rest: Any) -> tuple[Any, Any]:
            output = function(read._replace(**written), *rest)
            if not written:
                return {}, output
            state, result = (output, None) if isinstance(output, State) else output
            written, kept = split_state(key, state)
            assert all(map(operator.is_, kept, read)), f"{key} writes more than it returns"
            return written, result

        program.__name__ = type(key).__name__  # for profiles
        shardings = jax.tree.map(lambda shape: shape.sharding, written), whole
        # The inner `jit` keeps constants out of the operands, where an empty one crashes XLA.
        sharded = jax.shard_map(
            jax.jit(in_fixed_order(program, spec.target)),
            mesh=spec.mesh,
            in_specs=jax.tree.map(_partition_spec, (written, read, *arguments)),
            out_specs=jax.tree.map(lambda layout: layout.spec, shardings),
            check_vma=False,  # JAX cannot see into the kernels
        )
        # `copy_plan` never reads the old plan, but must write the new one over it.
        keep_unused = isinstance(key, CopyPlan)
        jitted = jax.jit(
            sharded, donate_argnums=0, out_shardings=shardings, keep_unused=keep_unused
        )
        platforms = (platform,) if platform else None
        return jitted.trace(written, read, *arguments).lower(lowering_platforms=platforms)

    def _token_bucket(self, num_tokens: int) -> int:
        return self.token_buckets[bisect_left(self.token_buckets, num_tokens)]

    def _row_bucket(self, num_rows: int) -> int:
        return self._row_buckets[bisect_left(self._row_buckets, num_rows)]

    def _read_by(self, key: Key) -> Iterable[int]:
        if isinstance(key, Forward | MultiStep):
            return range(len(self.leaves))
        return self._drafting if isinstance(key, SampleAndDraft) and key.drafts else self._sampling

    def _prepare(self, key: Key) -> Callable[[], Compiled]:
        """Does the work that holds the GIL, and returns a function that does the rest."""
        cache, options = self._cache, FOR_STEPS if self._spec.on_gpu else {}
        if cache is None:
            return partial(self.lower(key).compile, options)
        name = cache.name(key)
        lowered = None if name in cache else self.lower(key)

        @own_settings()
        def finish() -> Compiled:
            program = None if lowered else cache.load(name)
            if program is None:
                program = (lowered or self.lower(key)).compile(options)
                cache.store(name, program)
            return program

        return finish


@contextmanager
def _without_collections() -> Iterator[None]:
    """Tracing makes so many lasting objects that scanning them would take a fifth of its time."""
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _poison(like: jax.ShapeDtypeStruct) -> jax.Array:
    """Stands for another stage's parameter. If a result did depend on it, that would show."""
    value = jnp.nan if jnp.issubdtype(like.dtype, jnp.floating) else 0
    return jnp.full(like.sharding.shard_shape(like.shape), value, like.dtype)


def _up_to(sizes: Iterable[int], largest: int) -> list[int]:
    return [*(size for size in sizes if size < largest), largest]


def _partition_spec(array: Any) -> PartitionSpec:
    layout = getattr(array, "sharding", None)
    return layout.spec if isinstance(layout, NamedSharding) else PartitionSpec()
