"""Starts an engine from a model that is in memory, as it would start from files."""

from dataclasses import dataclass, replace

from jaxllm.config import EngineOptions
from jaxllm.errors import ConfigError
from jaxllm.layers.lora import factors_of
from jaxllm.layers.sharding import SHAPES_ONLY, Placement
from jaxllm.layers.stages import Stage
from jaxllm.models.config import ModelConfig
from jaxllm.models.model import Model
from jaxllm.quantization.config import Scheme
from jaxllm.quantization.linear import quantized_linears
from jaxllm.quantization.quantize import own_scheme
from jaxllm.weights.dummy import randomize
from jaxllm.weights.load import abstract_model
from jaxllm.weights.update import WeightUpdate


@dataclass(frozen=True)
class LiveCheckpoint:
    """The engine gets a copy of the weights, so a trainer may go on to change or donate them."""

    model: Model
    config: ModelConfig
    scheme: Scheme | None
    has_fp8_kv: bool
    window: int | None

    source = None

    @classmethod
    def open(cls, model: Model, options: EngineOptions) -> "LiveCheckpoint":
        if quantized_linears(model):
            raise ConfigError("the model is quantised; give it unquantised, and set quantization")
        if factors_of(model):
            raise ConfigError(
                "the model has a LoRA adapter; start from the model without it, and give this one "
                "as a prompt's adapter, or start from merge_lora(model)"
            )
        if options.revision or options.load_format != "auto":
            raise ConfigError("revision and load_format do not apply to a model that is in memory")
        config = replace(
            model.config.within_window(options.max_attention_window),
            stored_dtype=str(model.embedding.dtype),
            vision=None,  # `load_model` leaves the tower out
        ).with_expert_parallelism(options.enable_expert_parallel)
        scheme = None
        if options.quantization:
            scheme = own_scheme(options.quantization, config.build_sample(SHAPES_ONLY).weight_map())
        return cls(
            model, config, scheme, options.kv_cache_dtype == "fp8", options.max_attention_window
        )

    def abstract_model(self, placement: Placement) -> Model:
        return abstract_model(self.config, self.scheme, placement)

    def load(
        self, placement: Placement, dummy: bool = False, stage: Stage | None = None
    ) -> tuple[Model, bool]:
        copy = randomize(self.abstract_model(placement), 0, stage)
        update = WeightUpdate(self.model, copy, None, self.window, self.has_fp8_kv)
        update.dry_run(copy)
        update.apply(copy)
        return copy, self.has_fp8_kv
