"""Opens a model by its name and the engine's options: its files, its devices and its tokenizer."""

from dataclasses import replace

from jaxllm.checks import Checks
from jaxllm.config import EngineOptions
from jaxllm.distributed import mesh
from jaxllm.errors import CheckpointError, ConfigError
from jaxllm.jax_settings import own_settings
from jaxllm.layers.sharding import Placement
from jaxllm.models.model import Model
from jaxllm.models.tensor_parallel import check_tensor_parallel_size
from jaxllm.runner import devices, memory
from jaxllm.tokenizer.tokenizer import Tokenizer
from jaxllm.weights.load import Checkpoint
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
) -> Model:
    """Loads the Flax model alone, with no engine. The arguments are those of `LLM`."""
    options = EngineOptions(
        dtype=dtype,
        quantization=quantization,
        tensor_parallel_size=tensor_parallel_size,
        revision=revision,
        load_format=load_format,
    )
    return load_without_engine(Checks(ConfigError).path("model", model), options)


@own_settings()
def load_without_engine(name: str, options: EngineOptions) -> Model:
    checkpoint, [placement, *_] = open_model(name, options)
    if not checkpoint.scheme:  # it can be trained
        placement = replace(placement, repeats_kv_heads=False)
    check_weights_fit(checkpoint.abstract_model(placement), [placement], options)
    return checkpoint.load(placement, options.load_format == "dummy")[0]


def open_model(name: str, options: EngineOptions) -> tuple[Checkpoint, list[Placement]]:
    """Returns the checkpoint, and a placement for each replica. No weight is read."""
    source = Source.find(name, options.revision, dummy=options.load_format == "dummy")
    checkpoint = Checkpoint.open(
        source, options.quantization, options.kv_cache_dtype, options.max_attention_window
    )
    device, size = devices.start_jax(options), mesh.tensor_parallel_size(options)
    check_tensor_parallel_size(checkpoint.config, checkpoint.scheme, size, Target.of(device))
    dtype = devices.choose_dtype(options, checkpoint.config, device)
    return checkpoint, [Placement(dtype, own) for own in mesh.choose_meshes(options)]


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
