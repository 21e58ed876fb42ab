"""Builds an engine. Whatever can be refused is refused before the weights are read."""

import logging
import time
from dataclasses import dataclass, replace
from typing import Any, cast

import jax

from jaxllm.checkpoint.generation_config import read_generation_config
from jaxllm.checkpoint.source import Source
from jaxllm.engine import collector
from jaxllm.engine.drafting import open_drafter
from jaxllm.engine.loop import EngineLoop
from jaxllm.engine.opening import check_weights_fit, load_tokenizer, load_weights, open_replicas
from jaxllm.engine.replicas import Replicas
from jaxllm.engine.upkeep import Upkeep
from jaxllm.engine.vision import open_images, tower_working_bytes
from jaxllm.frontend.prompts import PromptReader
from jaxllm.frontend.requests import RequestBuilder
from jaxllm.models.decoder import Decoder
from jaxllm.models.layers import Placement
from jaxllm.models.vision import VisionTower
from jaxllm.runtime import devices, links, memory
from jaxllm.runtime.compile_cache import enable_compile_cache
from jaxllm.runtime.costs import estimate_costs
from jaxllm.runtime.program_cache import code_digest
from jaxllm.runtime.runner import Runner
from jaxllm.runtime.state import StepSpec, Weights, make_tables
from jaxllm.runtime.team import Team
from jaxllm.scheduling.router import Router
from jaxllm.scheduling.scheduler import Scheduler
from jaxllm.scheduling.tree_size import TreeSizer
from jaxllm.types.checks import Checks
from jaxllm.types.drafters import Medusa
from jaxllm.types.errors import ConfigError
from jaxllm.types.model_config import ModelConfig
from jaxllm.types.options import EngineOptions
from jaxllm.types.tree import Tree

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engine:
    requests: RequestBuilder
    replicas: Replicas
    team: Team
    upkeep: Upkeep
    spec: StepSpec  # the first replica's
    load_seconds: float  # spent on the weights

    def warm_up(self) -> None:
        self.upkeep.warm_up()
        if images := self.requests.prompts.images:
            images.warm_up()

    def close(self) -> None:
        self.replicas.close()
        self.upkeep.close()
        self.requests.close()


@devices.own_settings()
def start_engine(model: object, options: EngineOptions) -> Engine:
    name = Checks(ConfigError).path("model", model)
    source, config, placements = open_replicas(name, options)
    team = Team()
    if placements[0].mesh.is_multi_process:
        team = Team(jax.process_index(), links.connect(options.coordinator_address))
    try:
        with team.together():
            requests, loops, tower, load_seconds = _load(
                name, source, config, placements, options, team
            )
    except BaseException:
        team.close()
        raise
    spec = loops[0].runner.spec
    collector.make_room(len(loops) * spec.limits.max_num_seqs)
    router = Router(len(loops), spec.limits, options.enable_prefix_caching)
    replicas = Replicas(loops, router, team)
    upkeep = Upkeep(replicas, team, tower, options)
    return Engine(requests, replicas, team, upkeep, spec, load_seconds)


def _load(
    name: str,
    source: Source,
    config: ModelConfig,
    placements: list[Placement],
    options: EngineOptions,
    team: Team,
) -> tuple[RequestBuilder, list[EngineLoop], VisionTower | None, float]:
    first, device = placements[0], placements[0].mesh.local_devices[0]
    target = devices.choose_target(device)
    memory.note_jax_limit(device, options)
    whole_trees = isinstance(options.drafter, Medusa) and options.drafter.choices is not None
    spare_bytes = min(team.gather(memory.bytes_beside(Decoder(config, first), device, options)))
    limits = memory.requested_limits(options, config, device, whole_trees, spare_bytes)
    generation = read_generation_config(source.folder)
    tokenizer = load_tokenizer(source, options)
    enable_compile_cache()

    started = time.perf_counter()
    check_weights_fit(Decoder(config, first), placements, options)  # before any download
    drafting = open_drafter(name, source, config, options)
    if (heads := drafting.abstract_weights(config, first)) is not None:
        check_weights_fit((Decoder(config, first), heads), placements, options)
    loaded = [
        (load_weights(source, config, p, options), drafting.load(config, p)) for p in placements
    ]
    images, tower = open_images(source, config, first, tokenizer, options.load_format == "dummy")
    load_seconds = time.perf_counter() - started
    _log.info("Loaded %s as %s in %.1f s", name, first.dtype, load_seconds)

    config, drafter = loaded[0][0].config, loaded[0][1]
    tree, keeps_history = (drafter.tree, drafter.reads_history) if drafter else (Tree(), False)
    specs = [
        StepSpec(config, p.dtype, p.mesh, target, limits, tree, keeps_history) for p in placements
    ]
    num_ids = tokenizer.num_ids if tokenizer else config.vocab_size
    weights = [Weights(*own, make_tables(s, num_ids)) for own, s in zip(loaded, specs, strict=True)]
    arrays = [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(weights)]
    team.agree(
        (code_digest(), replace(specs[0], mesh=cast(Any, None)), num_ids, arrays),
        ConfigError("the processes differ in their model, options, GPUs or packages"),
    )
    step_bytes, loops = memory.working_bytes(specs[0], weights[0]), []
    step_bytes += tower_working_bytes(tower) if tower else 0
    weight_bytes = memory.bytes_per_device((weights[0], tower))
    pools = memory.make_pools(specs, weight_bytes, step_bytes, options, team)
    for own, (spec, state) in zip(weights, pools, strict=True):
        runner = Runner(spec, own, state, step_bytes, team)
        team.replayer = runner if team.rank else None
        costs = None if whole_trees else estimate_costs(spec, own, runner.programs.token_buckets)
        sizer = TreeSizer(tree, spec.limits, costs)
        scheduler = Scheduler(spec.limits, sizer, options.enable_prefix_caching)
        loops.append(EngineLoop(runner, scheduler, tokenizer))

    end_ids = generation.end_token_ids
    if tokenizer and tokenizer.pretrained.eos_token_id is not None:
        end_ids |= {tokenizer.pretrained.eos_token_id}
    prompts = PromptReader(pools[0][0], tokenizer, images, options.max_lora_rank)
    return RequestBuilder(prompts, end_ids, generation.defaults), loops, tower, load_seconds
