"""Builds a user's own model, whose parameters may be Flax's as well as those of our layers."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.errors import ConfigError
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.sharding import Placement, sharding
from jaxllm.models.model import Model
from jaxllm.weights.weight_map import dotted, parameters

if TYPE_CHECKING:
    from jaxllm.models.config import ModelConfig

_INITIAL_DEVIATION = 0.02
_SET_BY_TRAIN = ("deterministic", "use_running_average")


def build_abstract(config: "ModelConfig", placement: Placement) -> Model:
    """Runs the constructor, but none of its initialisers. Flax's parameters get the placement's
    type, and are replicated. Dropout is off."""

    def abstract(value: Any) -> jax.ShapeDtypeStruct:
        if isinstance(value, jax.ShapeDtypeStruct):
            return value
        return jax.ShapeDtypeStruct(value.shape, placement.dtype, sharding=sharding(placement.mesh))

    def construct() -> None:
        model = _construct(config, placement)
        model.eval()
        for _, dropout in _dropouts(model):
            dropout.rngs = None
        graph, state = nnx.split(model)
        made.append((graph, jax.tree.map(abstract, state)))

    made: list[tuple[Any, Any]] = []
    jax.eval_shape(construct)
    return nnx.merge(*made[0], copy=True)


def build_initialized(config: "ModelConfig", placement: Placement) -> Model:
    """Flax's parameters keep the values of their own initialisers."""
    model, key = _construct(config, placement), jax.random.key(placement.seed)
    nodes: dict[Any, Any] = dict(nnx.iter_graph(model))
    for number, (path, param) in enumerate(parameters(model)):
        value, owner, layout = param.get_value(), nodes[path[:-1]], sharding(placement.mesh)
        if isinstance(value, jax.ShapeDtypeStruct):
            if isinstance(owner, RMSNorm) or path[-1] == "bias":
                value = jnp.full(value.shape, isinstance(owner, RMSNorm) and not owner.adds_one)
            else:
                noise = jax.random.normal(jax.random.fold_in(key, 2**20 + number), value.shape)
                value = _INITIAL_DEVIATION * noise
            layout = param.get_value().sharding
        param.set_value(jax.device_put(jnp.asarray(value, placement.dtype), layout))
    return model


def _construct(config: "ModelConfig", placement: Placement) -> Model:
    name = config.family.__name__
    try:
        hash(config)
    except TypeError as error:
        raise ConfigError(f"{name}'s config must be frozen, and hold no list: {error}") from error
    model = config.family(config, placement)
    if not hasattr(model, "embedding"):
        raise ConfigError(f"{name}.__init__ must call super().__init__(config, placement)")
    if not callable(getattr(model, "norm", None)):
        raise ConfigError(f"{name} must keep its final norm in self.norm")
    layers = getattr(model, "layers", None)
    if not isinstance(layers, nnx.List) or len(layers) != config.num_layers:
        raise ConfigError(f"{name}.layers must be an nnx.List of config.num_layers layers")
    state: Any = nnx.to_flat_state(nnx.state(model))
    dropouts = [path for path, _ in _dropouts(model)]
    for path, leaf in state:
        is_param = isinstance(leaf, nnx.Param) and jnp.issubdtype(leaf.dtype, jnp.floating)
        if not is_param and not any(path[: len(owner)] == owner for owner in dropouts):
            raise ConfigError(
                f"{name}.{dotted(path)} is not an nnx.Param of floats, and the engine keeps no "
                "other state; compute a constant where it is used"
            )
        if path[-1] == "kv_scale":
            raise ConfigError(f"{name}.{dotted(path)} has a name that the engine uses itself")
    return model


def _dropouts(model: Model) -> list[tuple[Any, nnx.Dropout]]:
    return [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Dropout)]


def plain_attributes(model: Model) -> dict[str, object]:
    """Lists the numbers and strings that a model's modules hold, but for those of `train()`."""
    modules: Any = nnx.iter_graph(model)
    return {
        dotted((*path, name)): value
        for path, module in modules
        if isinstance(module, nnx.Module)
        for name, value in vars(module).items()
        if isinstance(value, int | float | str) and name not in _SET_BY_TRAIN
    }
