"""Builds an engine. Whatever can be refused is refused before the weights are read."""

import gc
import logging
import time
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
from flax import nnx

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
from jaxllm.engine.replicas import Replicas
from jaxllm.engine.router import Router
from jaxllm.errors import ConfigError
from jaxllm.inputs.images.encoder import Images, open_images
from jaxllm.inputs.prompts import PromptReader
from jaxllm.inputs.requests import RequestBuilder
from jaxllm.jax_settings import own_settings
from jaxllm.layers.sharding import Placement
from jaxllm.models.config import Tower
from jaxllm.models.model import Model
from jaxllm.runner import devices, memory
from jaxllm.runner.compile_cache import enable_compile_cache
from jaxllm.runner.contract import check_contract
from jaxllm.runner.costs import WeightBytes, estimate_costs
from jaxllm.runner.host_copies import check_host_memory, host_limits
from jaxllm.runner.program_cache import code_digest
from jaxllm.runner.runner import Runner
from jaxllm.runner.state import StepSpec, Weights, make_constants
from jaxllm.scheduler.scheduler import Scheduler
from jaxllm.speculative.config import has_whole_trees
from jaxllm.speculative.drafter import DraftNeeds
from jaxllm.speculative.load import open_drafter
from jaxllm.speculative.tree import Tree
from jaxllm.speculative.tree_size import TreeSizer
from jaxllm.weights.load import Checkpoint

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
    if placements[0].mesh.is_multi_process:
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
    router = Router(len(loops), spec.limits, options.enable_prefix_caching)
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
    first, device = placements[0], placements[0].mesh.local_devices[0]
    source, config, dummy = checkpoint.source, checkpoint.config, options.load_format == "dummy"
    abstract, target = checkpoint.abstract_model(first), devices.choose_target(device)
    memory.note_jax_limit(device, options)
    whole_trees = has_whole_trees(options.drafter)
    spare_bytes = min(process_group.all_gather(memory.bytes_beside(abstract, device, options)))
    limits = memory.requested_limits(
        options, config, first.mesh.size, device, whole_trees, spare_bytes
    )
    check_host_memory(host_gib := options.kv_offloading_size or 0, first.mesh)
    generation = load_generation_config(source, options)
    tokenizer = load_tokenizer(source, options)
    enable_compile_cache()

    started = time.perf_counter()
    check_weights_fit(abstract, placements, options)  # before any download
    window = options.max_attention_window
    drafting = open_drafter(options.drafter, name, source, config, dummy, tokenizer, window)
    if (draft_weights := drafting.abstract_weights(config, first)) is not None:
        check_weights_fit((abstract, draft_weights), placements, options)
    models, fp8_kv = zip(*(checkpoint.load(p, dummy) for p in placements), strict=True)
    if not config.family.is_built_in():
        check_contract(models[0])
    drafters = [drafting.load(config, placement) for placement in placements]
    images, tower, tower_bytes = Images()
    if isinstance(checkpoint, Checkpoint) and not options.language_model_only:
        images, tower, tower_bytes = open_images(
            checkpoint, first, tokenizer, dummy, limits.max_model_len
        )
    load_seconds = time.perf_counter() - started
    _log.info("Loaded %s as %s in %.1f s", name, first.dtype, load_seconds)

    config, drafter = models[0].config, drafters[0]
    tree, needs = (drafter.tree, drafter.needs) if drafter else (Tree(), DraftNeeds())
    limits = memory.with_drafter(limits, config, needs, first.mesh.size)
    specs = [
        StepSpec(config, p.dtype, p.mesh, target, limits, tree, needs, fp8_kv[0])
        for p in placements
    ]
    num_ids = tokenizer.num_ids if tokenizer else config.vocab_size
    constants = [make_constants(spec, num_ids) for spec in specs]
    weights = [Weights(*own) for own in zip(models, drafters, constants, strict=True)]
    host = host_limits(specs[0], host_gib, len(specs)) if host_gib else None
    arrays = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(weights)]
    process_group.check_equal(
        (code_digest(), repr(replace(specs[0], mesh=cast(Any, None))), num_ids, arrays, host),
        ConfigError("the processes differ in their model, options, GPUs or packages"),
    )
    step_bytes, loops = memory.working_bytes(specs[0], weights[0]) + tower_bytes, []
    step_bytes += host.staging_bytes // first.mesh.size if host else 0
    weight_bytes = memory.bytes_per_device((weights[0], tower))
    pools = memory.make_pools(specs, weight_bytes, step_bytes, options, process_group)
    for own, (spec, state) in zip(weights, pools, strict=True):
        runner = Runner(spec, own, state, step_bytes, process_group, host)
        process_group.runner = runner if process_group.rank else None
        costs = None if whole_trees else estimate_costs(spec, own, runner.programs.token_buckets)
        sizer = TreeSizer(tree, spec.limits, costs)
        scheduler = Scheduler(spec.limits, sizer, options.enable_prefix_caching, host)
        loops.append(EngineLoop(runner, scheduler, tokenizer))

    end_ids = generation.end_token_ids
    if tokenizer and tokenizer.pretrained.eos_token_id is not None:
        end_ids |= {tokenizer.pretrained.eos_token_id}
    prompts = PromptReader(pools[0][0], tokenizer, images, options.max_lora_rank)
    requests = RequestBuilder(prompts, end_ids, generation.defaults, options.seed)
    return requests, loops, tower, load_seconds


def _raise_gc_threshold(num_sequences: int) -> None:
    """Makes garbage collections rarer. If many ran within a step, they would promote the step's
    objects to the oldest generation, and scan the whole heap every few steps."""
    young, *older = gc.get_threshold()
    if young:  # 0 has turned it off
        gc.set_threshold(max(young, _OBJECTS_A_SEQUENCE * num_sequences), *older)
