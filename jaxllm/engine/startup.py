"""Builds an engine. Whatever can be refused is refused before the weights are read."""

import gc
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, cycle
from typing import Any, NamedTuple, cast

import jax
from flax import nnx
from jax.sharding import Mesh

from jaxllm.checks import Checks
from jaxllm.config import EngineOptions
from jaxllm.distributed import channel
from jaxllm.distributed.process_group import ProcessGroup
from jaxllm.engine.control import EngineControl
from jaxllm.engine.live_checkpoint import LiveCheckpoint
from jaxllm.engine.loader import (
    check_weights_fit,
    load_generation_config,
    load_tokenizer,
    open_model,
    place,
)
from jaxllm.engine.loop import EngineLoop
from jaxllm.engine.pipelined_loop import PipelinedLoop
from jaxllm.engine.replicas import Replicas
from jaxllm.engine.router import Router
from jaxllm.errors import ConfigError
from jaxllm.inputs.images.encoder import Images, open_images
from jaxllm.inputs.prompts import PromptReader
from jaxllm.inputs.requests import RequestBuilder
from jaxllm.jax_settings import own_settings
from jaxllm.layers.sharding import Placement
from jaxllm.layers.stages import Stage, samples, split_layers
from jaxllm.models.config import ModelConfig, Tower
from jaxllm.models.model import Model
from jaxllm.runner import devices, memory
from jaxllm.runner.compile_cache import enable_compile_cache
from jaxllm.runner.contract import check_contract
from jaxllm.runner.costs import WeightBytes, estimate_costs, steps_a_launch
from jaxllm.runner.executor import Executor
from jaxllm.runner.host_copies import check_host_memory, host_limits, staging_bytes
from jaxllm.runner.program_cache import code_digest
from jaxllm.runner.runner import Runner
from jaxllm.runner.state import StepSpec, Weights, make_constants
from jaxllm.scheduler.plan import HostLimits, Limits
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.speculative.config import has_whole_trees
from jaxllm.speculative.load import open_drafter
from jaxllm.speculative.tree_size import TreeSizer
from jaxllm.tokenizer.tokenizer import Tokenizer
from jaxllm.weights.load import Checkpoint
from jaxllm.weights.weight_map import parameters

_log = logging.getLogger(__name__)
_OBJECTS_A_SEQUENCE = 16  # about twice what two steps in flight hold


@dataclass(frozen=True)
class Engine:
    requests: RequestBuilder
    replicas: Replicas
    process_group: ProcessGroup
    control: EngineControl
    spec: StepSpec  # the first replica's
    load_seconds: float  # spent on the weights
    weight_bytes: WeightBytes

    def warm_up(self) -> None:
        self.control.warm_up()
        if images := self.requests.prompts.images:
            images.warm_up()

    def close(self) -> None:
        self.replicas.close()
        self.control.close()
        self.requests.close()


class _Stages(NamedTuple):
    """Says where the stages lie. Without a pipeline, a replica has the one stage `None`."""

    all: Sequence[Stage | None]  # of one replica
    meshes: list[Mesh]  # of each, replica after replica
    local: list[tuple[Placement, Stage | None]]  # likewise, those with devices in this process

    @classmethod
    def of(cls, config: ModelConfig, placements: list[Placement], count: int) -> "_Stages":
        stages = split_layers(config.layer_kvs, count) if count > 1 else [None]
        local = [(p, stage) for p, stage in zip(placements, cycle(stages)) if p.mesh.local_devices]
        return cls(stages, [placement.mesh for placement in placements], local)

    @property
    def num_replicas(self) -> int:
        return len(self.meshes) // len(self.all)

    @property
    def main(self) -> Placement:
        """That of the first replica's last local stage. In process 0, this one samples."""
        return self.local[len(self.local) // self.num_replicas - 1][0]

    def by_replica(self, local: list[Executor]) -> Iterator[tuple[list[Executor], list[Mesh]]]:
        executors = map(list, batched(local, len(local) // self.num_replicas))
        return zip(executors, map(list, batched(self.meshes, len(self.all))), strict=True)


@own_settings()
def start_engine(model: object, options: EngineOptions) -> Engine:
    checkpoint: Checkpoint | LiveCheckpoint
    if isinstance(model, Model):
        name, checkpoint = f"<{type(model).__name__}>", LiveCheckpoint.open(model, options)
        placements = place(checkpoint, options)
    elif isinstance(model, nnx.Module):
        raise ConfigError(f"model is a {type(model).__name__}, which must subclass jaxllm.Model")
    else:
        name = Checks(ConfigError).path("model", model)
        checkpoint, placements = open_model(name, options)
    process_group = ProcessGroup()
    if len({d.process_index for p in placements for d in p.mesh.devices.flat}) > 1:
        process_group = ProcessGroup(
            jax.process_index(), channel.connect(options.coordinator_address)
        )
    try:
        with process_group.sharing_errors():
            requests, loops, tower, load_seconds = _load(
                name, checkpoint, placements, options, process_group
            )
    except BaseException:
        process_group.close()
        raise
    spec = loops[0].runner.spec
    _raise_gc_threshold(len(loops) * spec.limits.max_num_seqs)
    copies = loops[0].runner.executors[0].host_copies
    router = Router(
        len(loops), spec.limits, options.enable_prefix_caching, copies.limits if copies else None
    )
    replicas = Replicas(loops, router, process_group)
    control = EngineControl(replicas, process_group, tower, options)
    weight_bytes = WeightBytes.of(loops[0].runner.programs.weights.model)
    return Engine(requests, replicas, process_group, control, spec, load_seconds, weight_bytes)


def _load(
    name: str,
    checkpoint: Checkpoint | LiveCheckpoint,
    placements: list[Placement],
    options: EngineOptions,
    process_group: ProcessGroup,
) -> tuple[RequestBuilder, list[EngineLoop], Tower | None, float]:
    source, config, dummy = checkpoint.source, checkpoint.config, options.load_format == "dummy"
    stages = _Stages.of(config, placements, options.pipeline_parallel_size)
    own, first = stages.local, stages.main
    device = first.mesh.local_devices[0]
    abstract, target = checkpoint.abstract_model(first), devices.choose_target(device, options)
    devices.log_target(target, device)
    memory.note_jax_limit(device, options)
    shapes = [[param for _, param in parameters(abstract, stage)] for _, stage in own]
    limits = _requested_limits(config, shapes, first.mesh, options, process_group)
    check_host_memory(host_gib := options.kv_offloading_size or 0, stages.meshes)
    generation = load_generation_config(source, options)
    tokenizer = load_tokenizer(source, options)
    enable_compile_cache()

    started = time.perf_counter()
    _check_stages_fit(stages, shapes, (), options)  # before any download
    window = options.max_attention_window
    drafting = open_drafter(options.drafter, name, source, config, dummy, tokenizer, window)
    if (draft_weights := drafting.abstract_weights(config, first)) is not None:
        _check_stages_fit(stages, shapes, draft_weights, options)
    models, fp8_kv = zip(*(checkpoint.load(p, dummy, stage) for p, stage in own), strict=True)
    if not config.family.is_built_in():
        check_contract(models[0], list(filter(None, stages.all)), options.batch_invariant)
    drafters = [drafting.load(config, p) if samples(stage) else None for p, stage in own]
    images, tower, tower_bytes = Images()
    if isinstance(checkpoint, Checkpoint) and not options.language_model_only:
        images, tower, tower_bytes = open_images(
            checkpoint, first, tokenizer, dummy, limits.max_model_len
        )
    load_seconds = time.perf_counter() - started
    _log.info("Loaded %s as %s in %.1f s", name, first.dtype, load_seconds)

    config, (tree, needs) = models[0].config, drafting.shape
    limits = memory.with_drafter(limits, config, needs, first.mesh.size)
    common = StepSpec(config, first.dtype, first.mesh, target, limits, tree, needs, fp8_kv[0])
    limits = replace(limits, steps_a_launch=steps_a_launch(common, models[0]))
    common = replace(common, limits=limits)
    specs = [replace(common, mesh=p.mesh, stage=stage) for p, stage in own]
    num_ids = tokenizer.num_ids if tokenizer else config.vocab_size
    constants = [make_constants(spec, num_ids) for spec in specs]
    weights = [Weights(*each) for each in zip(models, drafters, constants, strict=True)]
    all_specs = [replace(common, stage=stage) for stage in stages.all]
    host = host_limits(all_specs, host_gib, stages.num_replicas) if host_gib else None
    arrays = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves((models[0], draft_weights))]
    process_group.check_equal(
        (code_digest(), repr(replace(common, mesh=cast(Any, None))), num_ids, arrays, host),
        ConfigError("the processes differ in their model, options, GPUs or packages"),
    )
    executors = _make_executors(specs, weights, tower, tower_bytes, host, options, process_group)
    loops = [
        _make_loop(Runner(its_own, meshes, process_group), tokenizer, host, options)
        for its_own, meshes in stages.by_replica(executors)
    ]
    process_group.runner = loops[0].runner if process_group.rank else None

    end_ids = generation.end_token_ids
    if tokenizer and tokenizer.pretrained.eos_token_id is not None:
        end_ids |= {tokenizer.pretrained.eos_token_id}
    prompts = PromptReader(loops[0].runner.spec, tokenizer, images, options.max_lora_rank)
    requests = RequestBuilder(prompts, end_ids, generation.defaults, options.seed)
    return requests, loops, tower, load_seconds


def _requested_limits(
    config: ModelConfig,
    shapes: list[list[Any]],
    mesh: Mesh,
    options: EngineOptions,
    process_group: ProcessGroup,
) -> Limits:
    """Returns limits that suit the stage whose weights leave the least memory, in any process."""
    device, whole_trees = mesh.local_devices[0], has_whole_trees(options.drafter)
    spare_bytes = min(memory.bytes_beside(each, device, options) for each in shapes)
    spare_bytes = min(process_group.all_gather(spare_bytes))
    return memory.requested_limits(options, config, mesh.size, device, whole_trees, spare_bytes)


def _check_stages_fit(
    stages: _Stages, shapes: list[list[Any]], draft_weights: object, options: EngineOptions
) -> None:
    """Refuses weights that are too large. A stage that samples holds the drafter too."""
    for each, (placement, stage) in zip(shapes, stages.local, strict=True):
        check_weights_fit((each, draft_weights if samples(stage) else ()), [placement], options)


def _make_executors(
    specs: list[StepSpec],
    weights: list[Weights],
    tower: Tower | None,
    tower_bytes: int,
    host: HostLimits | None,
    options: EngineOptions,
    process_group: ProcessGroup,
) -> list[Executor]:
    """Sizes the KV pools by what the weights and the largest step leave, and allocates them."""
    pairs = list(zip(specs, weights, strict=True))
    distinct = {spec.stage: (spec, own) for spec, own in reversed(pairs)}  # the first replica's
    step_bytes = tower_bytes + max(
        memory.working_bytes(spec, own) + (staging_bytes(spec, host) if host else 0)
        for spec, own in distinct.values()
    )
    held = (
        [leaf for leaf in jax.tree.leaves(own) if isinstance(leaf, jax.Array)] for own in weights
    )
    weight_bytes = [memory.bytes_per_device((arrays, tower)) for arrays in held]
    pools = memory.make_pools(specs, weight_bytes, step_bytes, options, process_group)
    return [
        Executor(spec, own, state, step_bytes, host)
        for own, (spec, state) in zip(weights, pools, strict=True)
    ]


def _make_loop(
    runner: Runner, tokenizer: Tokenizer | None, host: HostLimits | None, options: EngineOptions
) -> EngineLoop:
    spec, programs, costs = runner.spec, runner.programs, None
    if not has_whole_trees(options.drafter):
        costs = estimate_costs(spec, programs.weights, programs.token_buckets)
    sizer = TreeSizer(spec.tree, spec.limits, costs)
    scheduler = Scheduler(spec.limits, sizer, options.enable_prefix_caching, host)
    return (PipelinedLoop if spec.stage else EngineLoop)(runner, scheduler, tokenizer)


def _raise_gc_threshold(num_sequences: int) -> None:
    """Makes garbage collections rarer. If many ran within a step, they would promote the step's
    objects to the oldest generation, and scan the whole heap every few steps."""
    young, *older = gc.get_threshold()
    if young:  # 0 has turned it off
        gc.set_threshold(max(young, _OBJECTS_A_SEQUENCE * num_sequences), *older)
