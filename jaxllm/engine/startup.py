"""Builds an engine. Whatever can be refused is refused before the weights are read."""

import logging
import time
from dataclasses import dataclass

import jax

from jaxllm.checkpoint.config import read_config
from jaxllm.checkpoint.dummy import random_decoder
from jaxllm.checkpoint.generation_config import read_generation_config
from jaxllm.checkpoint.source import Source
from jaxllm.checkpoint.weights import load_decoder
from jaxllm.decoding.drafter import Drafter
from jaxllm.engine.loop import EngineLoop
from jaxllm.engine.thread import EngineThread
from jaxllm.frontend.requests import RequestBuilder
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.models.decoder import Decoder
from jaxllm.models.layers import Placement
from jaxllm.models.sharding import check_tensor_parallel_size, make_mesh
from jaxllm.runtime import devices, memory
from jaxllm.runtime.runner import Runner
from jaxllm.runtime.state import StepSpec, Weights, make_tables
from jaxllm.scheduling.scheduler import Scheduler
from jaxllm.types.errors import CheckpointError
from jaxllm.types.model_config import ModelConfig
from jaxllm.types.options import EngineOptions, path_or_name
from jaxllm.types.tree import Tree

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Engine:
    requests: RequestBuilder
    thread: EngineThread
    spec: StepSpec
    load_seconds: float  # spent on the weights


@devices.own_settings()
def start_engine(model: object, options: EngineOptions, drafter: Drafter | None = None) -> Engine:
    source, config, placement = _open(model, options)
    device = placement.mesh.devices.flat[0]
    target = devices.choose_target(device)
    limits = memory.requested_limits(options, config, device)
    generation = read_generation_config(source.folder)
    tokenizer = _load_tokenizer(source, options)
    devices.enable_compile_cache()

    started = time.perf_counter()
    decoder = _load_weights(source, config, placement, options)
    load_seconds = time.perf_counter() - started
    _log.info("Loaded %s as %s in %.1f s", model, placement.dtype, load_seconds)

    tree = drafter.tree if drafter else Tree()
    spec = StepSpec(decoder.config, placement.dtype, placement.mesh, target, limits, tree)
    tables = make_tables(spec, tokenizer.num_ids if tokenizer else config.vocab_size)
    weights = Weights(decoder, drafter, tables)
    spec = memory.size_pool(spec, weights, options)

    end_ids = generation.end_token_ids
    if tokenizer and tokenizer.pretrained.eos_token_id is not None:
        end_ids |= {tokenizer.pretrained.eos_token_id}
    requests = RequestBuilder(
        tokenizer, config.vocab_size, spec.limits.max_model_len, end_ids, generation.defaults
    )
    scheduler = Scheduler(spec.limits, tree, options.enable_prefix_caching)
    loop = EngineLoop(Runner(spec, weights), scheduler, tokenizer)
    return Engine(requests, EngineThread(loop), spec, load_seconds)


@devices.own_settings()
def load_model(
    model: object,
    *,
    dtype: str = "auto",
    tensor_parallel_size: int = 1,
    revision: str | None = None,
    load_format: str = "auto",
) -> Decoder:
    """The Flax model alone, with no engine. The arguments are those of `LLM`."""
    options = EngineOptions(
        dtype=dtype,
        tensor_parallel_size=tensor_parallel_size,
        revision=revision,
        load_format=load_format,
    )
    return _load_weights(*_open(model, options), options)


def _open(model: object, options: EngineOptions) -> tuple[Source, ModelConfig, Placement]:
    is_dummy = options.load_format == "dummy"
    source = Source.find(path_or_name("model", model), options.revision, dummy=is_dummy)
    config = read_config(source.folder)
    check_tensor_parallel_size(config, options.tensor_parallel_size)
    chosen = devices.choose_devices(options)
    dtype = devices.choose_dtype(options, config, chosen[0])
    return source, config, Placement(dtype, make_mesh(chosen))


def _load_tokenizer(source: Source, options: EngineOptions) -> Tokenizer | None:
    if options.tokenizer is None:
        return Tokenizer.load(source.folder)
    if tokenizer := Tokenizer.load(Source.find(options.tokenizer).folder):
        return tokenizer
    raise CheckpointError(f"tokenizer: {options.tokenizer} has no tokenizer files")


def _load_weights(
    source: Source, config: ModelConfig, placement: Placement, options: EngineOptions
) -> Decoder:
    memory.check_weights_fit(Decoder(config, placement), placement.mesh.devices.flat[0], options)
    if options.load_format == "dummy":
        return jax.block_until_ready(random_decoder(config, placement))
    return load_decoder(source, config, placement)
