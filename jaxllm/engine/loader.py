"""From a model's name and the options to its config, its devices and its weights."""

from dataclasses import replace

from jaxllm.checks import Checks
from jaxllm.config import EngineOptions
from jaxllm.distributed import mesh
from jaxllm.errors import CheckpointError, ConfigError
from jaxllm.jax_settings import own_settings
from jaxllm.layers.linear import Placement
from jaxllm.models.config import ModelConfig
from jaxllm.models.llama import Decoder
from jaxllm.models.registry import read_config
from jaxllm.models.tensor_parallel import check_tensor_parallel_size
from jaxllm.quantization.load import apply_options
from jaxllm.runner import devices, memory
from jaxllm.tokenizer.tokenizer import Tokenizer
from jaxllm.weights.dummy import randomize
from jaxllm.weights.load import load_decoder
from jaxllm.weights.source import Source
from pallas_kernels.target import Target


@own_settings()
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
    device = devices.start_jax(options)
    check_tensor_parallel_size(config, mesh.tensor_parallel_size(options), Target.of(device))
    dtype = devices.choose_dtype(options, config, device)
    return source, config, [Placement(dtype, mesh) for mesh in mesh.choose_meshes(options)]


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
