"""Builds an engine. Whatever can be refused is refused before the weights are read."""

import logging
import time
from dataclasses import dataclass

from jaxllm.checkpoint.config import read_config
from jaxllm.checkpoint.dummy import randomize
from jaxllm.checkpoint.generation_config import read_generation_config
from jaxllm.checkpoint.quantized.planning import apply_options
from jaxllm.checkpoint.source import Source
from jaxllm.checkpoint.weights import load_decoder
from jaxllm.engine.drafting import open_drafter
from jaxllm.engine.loop import EngineLoop
from jaxllm.engine.thread import EngineThread
from jaxllm.engine.vision import open_images
from jaxllm.frontend.prompts import PromptReader
from jaxllm.frontend.requests import RequestBuilder
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.models.decoder import Decoder
from jaxllm.models.layers import Placement
from jaxllm.models.sharding import check_tensor_parallel_size, make_mesh
from jaxllm.runtime import devices, memory
from jaxllm.runtime.costs import estimate_costs
from jaxllm.runtime.runner import Runner
from jaxllm.runtime.state import StepSpec, Weights, make_tables
from jaxllm.scheduling.scheduler import Scheduler
from jaxllm.scheduling.tree_size import TreeSizer
from jaxllm.types.checks import Checks
from jaxllm.types.drafters import Medusa
from jaxllm.types.errors import CheckpointError, ConfigError
from jaxllm.types.model_config import ModelConfig
from jaxllm.types.options import EngineOptions
from jaxllm.types.tree import Tree

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engine:
    requests: RequestBuilder
    thread: EngineThread
    spec: StepSpec
    options: EngineOptions
    load_seconds: float  # spent on the weights

    def warm_up(self) -> None:
        """Adapters double the programs to compile, so they count only if they were asked for."""
        self.thread.warm_up(with_adapters=bool(self.options.max_loras)).result()
        if images := self.requests.prompts.images:
            images.warm_up()


@devices.own_settings()
def start_engine(model: object, options: EngineOptions) -> Engine:
    name = Checks(ConfigError).path("model", model)
    source, config, placement = open_model(name, options)
    device = placement.mesh.devices.flat[0]
    target = devices.choose_target(device)
    whole_trees = isinstance(options.drafter, Medusa) and options.drafter.choices is not None
    limits = memory.requested_limits(options, config, device, whole_trees)
    generation = read_generation_config(source.folder)
    tokenizer = load_tokenizer(source, options)
    devices.enable_compile_cache()

    started = time.perf_counter()
    abstract = Decoder(config, placement)
    memory.check_weights_fit(abstract, device, options)  # before any download
    drafting = open_drafter(name, source, config, options)
    if (heads := drafting.abstract_weights(config, placement)) is not None:
        memory.check_weights_fit((abstract, heads), device, options)
    decoder = _load_weights(source, config, placement, options)
    drafter = drafting.load(config, placement)
    images = open_images(source, config, placement, tokenizer, options.load_format == "dummy")
    load_seconds = time.perf_counter() - started
    _log.info("Loaded %s as %s in %.1f s", model, placement.dtype, load_seconds)

    tree, keeps_history = (drafter.tree, drafter.reads_history) if drafter else (Tree(), False)
    spec = StepSpec(
        decoder.config, placement.dtype, placement.mesh, target, limits, tree, keeps_history
    )
    tables = make_tables(spec, tokenizer.num_ids if tokenizer else config.vocab_size)
    weights = Weights(decoder, drafter, tables)
    spec, state = memory.make_pool(spec, weights, options)
    runner = Runner(spec, weights, state)
    costs = None if whole_trees else estimate_costs(spec, weights, runner.programs.token_buckets)

    end_ids = generation.end_token_ids
    if tokenizer and tokenizer.pretrained.eos_token_id is not None:
        end_ids |= {tokenizer.pretrained.eos_token_id}
    prompts = PromptReader(spec, tokenizer, images, options.max_lora_rank)
    requests = RequestBuilder(prompts, end_ids, generation.defaults)
    scheduler = Scheduler(
        spec.limits, TreeSizer(tree, spec.limits, costs), options.enable_prefix_caching
    )
    loop = EngineLoop(runner, scheduler, tokenizer)
    return Engine(requests, EngineThread(loop), spec, options, load_seconds)


@devices.own_settings()
def load_model(
    model: object,
    *,
    dtype: str = "auto",
    quantization: str | None = None,
    tensor_parallel_size: int = 1,
    revision: str | None = None,
    load_format: str = "auto",
) -> Decoder:
    """The Flax model alone, with no engine. The arguments are those of `LLM`."""
    options = EngineOptions(
        dtype=dtype,
        quantization=quantization,
        tensor_parallel_size=tensor_parallel_size,
        revision=revision,
        load_format=load_format,
    )
    source, config, placement = open_model(Checks(ConfigError).path("model", model), options)
    memory.check_weights_fit(Decoder(config, placement), placement.mesh.devices.flat[0], options)
    return _load_weights(source, config, placement, options)


def open_model(name: str, options: EngineOptions) -> tuple[Source, ModelConfig, Placement]:
    is_dummy = options.load_format == "dummy"
    source = Source.find(name, options.revision, dummy=is_dummy)
    config = read_config(source.folder).within_window(options.max_attention_window)
    config = apply_options(config, source.folder, options)
    check_tensor_parallel_size(config, options.tensor_parallel_size)
    chosen = devices.choose_devices(options)
    dtype = devices.choose_dtype(options, config, chosen[0])
    return source, config, Placement(dtype, make_mesh(chosen))


def load_tokenizer(source: Source, options: EngineOptions) -> Tokenizer | None:
    if options.tokenizer is None:
        return Tokenizer.load(source.folder)
    if tokenizer := Tokenizer.load(Source.find(options.tokenizer).folder):
        return tokenizer
    raise CheckpointError(f"tokenizer: {options.tokenizer} has no tokenizer files")


def _load_weights(
    source: Source, config: ModelConfig, placement: Placement, options: EngineOptions
) -> Decoder:
    if options.load_format == "dummy":
        return randomize(Decoder(config, placement))
    return load_decoder(source, config, placement)
