"""From a model's name and the options to its config, its devices and its weights."""

from dataclasses import replace

from jaxllm.checkpoint.config import read_config
from jaxllm.checkpoint.dummy import randomize
from jaxllm.checkpoint.quantized.planning import apply_options
from jaxllm.checkpoint.source import Source
from jaxllm.checkpoint.weights import load_decoder
from jaxllm.frontend.tokenizer import Tokenizer
from jaxllm.models.decoder import Decoder
from jaxllm.models.divisibility import check_tensor_parallel_size
from jaxllm.models.layers import Placement
from jaxllm.runtime import devices, memory, meshes
from jaxllm.types.checks import Checks
from jaxllm.types.errors import CheckpointError, ConfigError
from jaxllm.types.model_config import ModelConfig
from jaxllm.types.options import EngineOptions
from pallas_kernels.target import Target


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
    if config.schemes:
        devices.check_kernels_are_installed(placement.mesh.local_devices[0])
    else:  # it can be trained
        placement = replace(placement, repeats_kv_heads=False)
    check_weights_fit(Decoder(config, placement), [placement], options)
    return load_weights(source, config, placement, options)


def open_model(name: str, options: EngineOptions) -> tuple[Source, ModelConfig, Placement]:
    source, config, placements = open_replicas(name, options)
    return source, config, placements[0]


def open_replicas(name: str, options: EngineOptions) -> tuple[Source, ModelConfig, list[Placement]]:
    source = Source.find(name, options.revision, dummy=options.load_format == "dummy")
    config = read_config(source.folder).within_window(options.max_attention_window)
    config = apply_options(config, source.folder, options)
    device = meshes.start_jax(options)
    check_tensor_parallel_size(config, meshes.tensor_parallel_size(options), Target.of(device))
    dtype = devices.choose_dtype(options, config, device)
    return source, config, [Placement(dtype, mesh) for mesh in meshes.choose_meshes(options)]


def check_weights_fit(weights: object, placements: list[Placement], options: EngineOptions) -> None:
    for placement in placements:
        for device in placement.mesh.local_devices:
            memory.check_weights_fit(weights, device, options)


def load_tokenizer(source: Source, options: EngineOptions) -> Tokenizer | None:
    if options.tokenizer is None:
        return Tokenizer.load(source.folder)
    if tokenizer := Tokenizer.load(Source.find(options.tokenizer).folder):
        return tokenizer
    raise CheckpointError(f"tokenizer: {options.tokenizer} has no tokenizer files")


def load_weights(
    source: Source, config: ModelConfig, placement: Placement, options: EngineOptions
) -> Decoder:
    if options.load_format == "dummy":
        return randomize(Decoder(replace(config, is_fp8_kv_optional=False), placement))
    return load_decoder(source, config, placement)
