"""Opens a model by its name and the engine's options: its files, its devices and its tokenizer."""

from dataclasses import replace

import jax

from jaxllm.checks import Checks
from jaxllm.config import EngineOptions
from jaxllm.distributed import mesh
from jaxllm.engine.live_checkpoint import LiveCheckpoint
from jaxllm.errors import CheckpointError, ConfigError
from jaxllm.inputs.generation_config import GenerationConfig, read_generation_config
from jaxllm.jax_settings import own_settings
from jaxllm.layers.sharding import Placement, make_mesh
from jaxllm.models.config import ModelConfig
from jaxllm.models.model import Model
from jaxllm.models.tensor_parallel import check_tensor_parallel_size
from jaxllm.models.user_model import build_initialized
from jaxllm.runner import devices, memory
from jaxllm.runner.sampler_logprobs import SamplerLogprobs
from jaxllm.sampling_params import SamplingParams
from jaxllm.tokenizer.tokenizer import Tokenizer
from jaxllm.weights.load import Checkpoint
from jaxllm.weights.origin import Origin, set_origin
from jaxllm.weights.source import Source
from pallas_kernels.target import Target


def load_model(
    model: object,
    *,
    dtype: str = "auto",
    quantization: str | None = None,
    tensor_parallel_size: int = 1,
    revision: str | None = None,
    load_format: str = "auto",
    batch_invariant: bool = False,
) -> Model:
    """Loads the Flax model alone, with no engine. The arguments are those of `LLM`."""
    options = EngineOptions(
        dtype=dtype,
        quantization=quantization,
        tensor_parallel_size=tensor_parallel_size,
        revision=revision,
        load_format=load_format,
        batch_invariant=batch_invariant,
    )
    return load_without_engine(Checks(ConfigError).path("model", model), options)


@own_settings()
def load_without_engine(name: str, options: EngineOptions) -> Model:
    checkpoint, [placement, *_] = open_model(name, options)
    if not checkpoint.scheme:  # it can be trained
        placement = replace(placement, repeats_kv_heads=False)
    scorer = _sampler_logprobs(checkpoint, placement, options) if options.batch_invariant else None
    check_weights_fit(checkpoint.abstract_model(placement), [placement], options)
    is_dummy = options.load_format == "dummy"
    model = checkpoint.load(placement, is_dummy)[0]
    set_origin(model, Origin.of(checkpoint.source, model.config, has_weights=not is_dummy))
    if scorer:
        model.jaxllm_scorer = scorer
    return model


def _sampler_logprobs(
    checkpoint: Checkpoint, placement: Placement, options: EngineOptions
) -> SamplerLogprobs:
    config, size = checkpoint.config, placement.mesh.size
    if checkpoint.scheme:
        raise ConfigError("load_model: batch_invariant needs a model that is not quantised")
    if any(kv and not kv.latent_size and kv.num_heads < size for kv in config.layer_kvs):
        raise ConfigError(
            f"load_model: batch_invariant needs a KV head for each of the {size} devices; "
            "lower tensor_parallel_size, in the engine too"
        )
    target = devices.choose_target(placement.mesh.local_devices[0], options)
    tokenizer = load_tokenizer(checkpoint.source, options)
    return SamplerLogprobs(target, tokenizer.num_ids if tokenizer else config.vocab_size)


@own_settings()
def init_model(
    config: ModelConfig, *, seed: int = 0, dtype: str = "float32", batch_invariant: bool = False
) -> Model:
    """Builds a model with new weights on the first device, to be trained from scratch."""
    check = Checks(ConfigError)
    if not isinstance(config, ModelConfig):
        check.refuse("config", "a ModelConfig", config)
    dtype = check.choice("dtype", dtype, ("float32", "bfloat16", "float16"))
    seed = check.integer("seed", seed, 0, 2**31 - 1)
    options, device = EngineOptions(batch_invariant=batch_invariant), jax.local_devices()[0]
    model = build_initialized(config, Placement(dtype, make_mesh([device]), False, seed))
    if options.batch_invariant:
        model.jaxllm_scorer = SamplerLogprobs(
            devices.choose_target(device, options), config.vocab_size
        )
    return model


def open_model(name: str, options: EngineOptions) -> tuple[Checkpoint, list[Placement]]:
    """Returns the checkpoint, and a placement for each stage of each replica. No weight is read."""
    source = Source.find(name, options.revision, dummy=options.load_format == "dummy")
    checkpoint = Checkpoint.open(
        source,
        options.quantization,
        options.kv_cache_dtype,
        options.max_attention_window,
        options.enable_expert_parallel,
    )
    return checkpoint, place(checkpoint, options)


def place(checkpoint: Checkpoint | LiveCheckpoint, options: EngineOptions) -> list[Placement]:
    device, size = devices.start_jax(options), mesh.tensor_parallel_size(options)
    check_tensor_parallel_size(checkpoint.config, checkpoint.scheme, size, Target.of(device))
    dtype = devices.choose_dtype(options, checkpoint.config, device)
    return [Placement(dtype, own) for own in mesh.choose_meshes(options)]


def check_weights_fit(weights: object, placements: list[Placement], options: EngineOptions) -> None:
    for placement in placements:
        for device in placement.mesh.local_devices:
            memory.check_weights_fit(weights, device, options)


def load_tokenizer(source: Source | None, options: EngineOptions) -> Tokenizer | None:
    if options.tokenizer is None:
        return Tokenizer.load(source.folder) if source else None
    if tokenizer := Tokenizer.load(Source.find(options.tokenizer).folder):
        return tokenizer
    raise CheckpointError(f"tokenizer: {options.tokenizer} has no tokenizer files")


def load_generation_config(source: Source | None, options: EngineOptions) -> GenerationConfig:
    """A model that is in memory takes the settings that lie beside its tokenizer."""
    if source is None and options.tokenizer is not None:
        source = Source.find(options.tokenizer)
    return (
        read_generation_config(source.folder)
        if source
        else GenerationConfig(frozenset(), SamplingParams())
    )
