"""Adds a LoRA to a trainable model, and merges it into the weights."""

import logging
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jaxllm.checks import Checks
from jaxllm.errors import CheckpointError, ConfigError
from jaxllm.jax_settings import WITH_CUBLAS, own_settings
from jaxllm.layers.linear import Linear
from jaxllm.layers.lora import LoraFactors, factors_of
from jaxllm.lora.bank import is_adaptable, layer_of, projection_name
from jaxllm.lora.config import Targets
from jaxllm.models.model import Model
from jaxllm.models.multimodal import decoder_prefix, prefix_in_transformers
from jaxllm.quantization.linear import quantized_linears
from jaxllm.weights.live import is_traced, to_host
from jaxllm.weights.origin import origin_of, set_origin
from jaxllm.weights.tensors import some
from jaxllm.weights.weight_map import ModulePath, stored_shapes
from pallas_kernels.matmul.reference import einsum

_log = logging.getLogger(__name__)
_ALL = "all-linear"
_MAX_RANK = 256  # the engine's limit


class PeftModule(NamedTuple):
    """A linear layer as PEFT sees it, where one of ours may fuse several."""

    name: str  # such as `model.layers.0.mlp.up_proj`
    path: ModulePath
    linear: Linear
    projections: tuple[int, ...]
    shape: tuple[int, ...]  # of its weight


def add_lora[M: Model](
    model: M,
    *,
    rank: int = 8,
    alpha: float | None = None,
    target_modules: str | Collection[str] = _ALL,
    seed: int = 0,
) -> M:
    """Returns the model with a new adapter, whose parameters are float32 `nnx.LoRAParam`s.

    The result shares the given model's arrays, and computes the same until it is trained. As in
    PEFT, the adapter is scaled by `alpha / rank`, and `target_modules` lists the ends of modules'
    names, or is a pattern for whole names. `alpha` defaults to the rank.
    """
    check = Checks(ConfigError, "add_lora: ")
    _check_model(check, model)
    rank = check.integer("rank", rank, 1, _MAX_RANK)
    alpha = check.positive("alpha", rank if alpha is None else alpha)
    random = np.random.default_rng(check.integer("seed", seed, 0))
    if factors_of(model):
        raise ConfigError("add_lora: the model has an adapter already; merge_lora it first")
    if any(linear.scheme.activations for linear in quantized_linears(model)):
        raise ConfigError(
            "add_lora: the model quantises its activations to FP8, so it has no useful gradient"
        )
    adapted, origin = nnx.clone(model), origin_of(model)
    factors = []
    for module in _selected(check, adapted, target_modules):
        (outputs, inputs), weight = module.shape, module.linear.weight.get_value()
        a = random.uniform(-1, 1, (rank, inputs)) / inputs**0.5  # PEFT's distribution
        factors.append((module, _beside(weight, a), _beside(weight, np.zeros((outputs, rank)))))
    attach_factors(factors, alpha, origin.name if origin else None)
    return adapted


def attach_factors(
    factors: Iterable[tuple[PeftModule, jax.Array, jax.Array]], alpha: float, base_model: str | None
) -> None:
    """Puts each module's A and B on the linear layer that holds its weight."""
    by_linear = dict[Linear, dict[str, LoraFactors]]()
    for module, a, b in factors:
        name = projection_name(module.name)
        by_linear.setdefault(module.linear, {})[name.replace(".", "_")] = LoraFactors(
            a, b, alpha=alpha, name=name, projections=module.projections, base_model=base_model
        )
    for linear, own in by_linear.items():
        linear.lora_factors = nnx.data(nnx.Dict(own))


def merge_lora[M: Model](model: M) -> M:
    """Returns the model with its adapter added to its weights, and with no adapter."""
    _check_model(Checks(ConfigError, "merge_lora: "), model)
    if quantized_linears(model):
        raise ConfigError("merge_lora: the model is quantised, so its weights cannot change")
    if not factors_of(model):
        raise ConfigError("merge_lora: the model has no adapter from add_lora")
    merged = nnx.clone(model)
    for _, linear in list(nnx.iter_modules(merged)):
        if isinstance(linear, Linear) and linear.lora_factors is not None:
            _merge(linear)
    if origin := origin_of(model):
        set_origin(merged, replace(origin, name=None))  # no checkpoint holds these weights
    return merged


def peft_modules(model: Model) -> Iterator[PeftModule]:
    """Lists the linear layers, with each routed expert's, under their names in `transformers`."""
    origin = origin_of(model)
    prefix = prefix_in_transformers(decoder_prefix(origin.layout if origin else ()))
    for mapped in model.weight_map(prefix):
        if mapped.linear and is_adaptable(mapped.path, model.config):
            parts = mapped.separate()[:2] if mapped.separate else mapped.parts  # expert 0 will do
            for name, shape in stored_shapes(parts).items():
                own = tuple(index for index, part in enumerate(parts) if part.name == name)
                module = name.removesuffix(".weight")
                yield PeftModule(module, mapped.path[:-1], mapped.linear, own, shape)


def _selected(check: Checks, model: Model, given: object) -> list[PeftModule]:
    if not isinstance(given, str):
        if not isinstance(given, list | tuple | set | frozenset) or not given:
            check.refuse("target_modules", "a list of names, or a pattern", given)
        given = tuple(check.text("each of target_modules", name) for name in given)
    modules = list(peft_modules(model))
    trainable = [m for m in modules if not (m.linear.has_experts or m.linear.is_router)]

    def among(modules: list[PeftModule], names: str | tuple[str, ...]) -> list[PeftModule]:
        targets = Targets(names, (), frozenset(), ())
        try:
            return [m for m in modules if targets.selects(m.name, layer_of(m.path))]
        except CheckpointError as error:
            raise ConfigError(f"add_lora: {error}") from error

    for own in [given] if isinstance(given, str) else [(name,) for name in given]:
        if not among(trainable, own):
            known = ", ".join(sorted({m.name.rpartition(".")[2] for m in trainable}))
            found = "only routed experts or routers" if among(modules, own) else "no linear layer"
            raise ConfigError(
                f"add_lora: target_modules={own if isinstance(own, str) else list(own)!r} selects "
                f"{found}; a list may name these: {known or 'none'}"
            )
    selected = among(trainable, given)
    names = {m.name for m in among(modules, given)} - {m.name for m in selected}
    if names and given != _ALL:
        _log.warning("add_lora leaves out routed experts and routers, such as %s", some(names))
    return selected


def _check_model(check: Checks, model: object) -> None:
    if not isinstance(model, Model):
        check.refuse("model", "a model from load_model or init_model", type(model))
    if is_traced(model):
        raise ConfigError(f"{check.prefix}the model is being traced; call this outside jit")


@own_settings()
def _merge(linear: Any) -> None:
    weight = linear.weight.get_value()
    # A trainer may have sharded the factors in any way. They are small.
    linear.lora_factors = jax.tree.map(lambda x: _beside(weight, to_host(x)), linear.lora_factors)
    linear.weight.set_value(
        jax.device_put(_merged_weight(linear), getattr(weight, "sharding", None))
    )
    del linear.lora_factors


@own_settings()
def _beside(weight: Any, values: np.ndarray) -> jax.Array:
    """Replicates a factor on the devices that hold its weight."""
    values, layout = values.astype(np.float32), getattr(weight, "sharding", None)
    if not isinstance(layout, NamedSharding):
        return jax.device_put(values, layout)
    whole = NamedSharding(layout.mesh, PartitionSpec())
    return jax.make_array_from_callback(values.shape, whole, lambda _: values)


@jax.jit(compiler_options=WITH_CUBLAS)
def _merged_weight(linear: Any) -> jax.Array:
    a, b = linear.own_lora(jnp.float32)
    weight = linear.weight[...]
    return (weight.astype(jnp.float32) + einsum("ri,r...->...i", a, b)).astype(weight.dtype)
