"""`Model` is what the engine needs of a family. `llama.py` is the example to follow."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.errors import ConfigError
from jaxllm.layers.context import Context, TrainingContext
from jaxllm.layers.lazy import Activation
from jaxllm.layers.sharding import Placement, by_compiler, padded_vocab_size, tensor_parallel_size
from jaxllm.weights.formats.json_file import ConfigSection
from jaxllm.weights.weight_map import WeightMap, WeightNames
from pallas_kernels.matmul import matmul_to_float32
from pallas_kernels.routing import NO_EXPERT

if TYPE_CHECKING:
    from jaxllm.models.config import ModelConfig

PREFIX = "model"  # of a decoder's tensors in a checkpoint of text alone
LM_HEAD = "lm_head.weight"


class Model(nnx.Module):
    """A causal language model. It is built abstract: each parameter is a shape, a type and a
    sharding until a checkpoint fills it.

    Trainers save these parameters under their paths, so a released family's must not change.
    """

    # How `config.json` names the family. The first architecture is the usual one.
    architectures: ClassVar[tuple[str, ...]] = ()
    model_types: ClassVar[tuple[str, ...]] = ()
    weight_names: ClassVar[WeightNames] = {}
    ignored_tensors: ClassVar[tuple[str, ...]] = ()  # in checkpoints; `*` matches any text
    # Regular expressions for other spellings of tensors' names, and what `weight_names` has there.
    other_names: ClassVar[Mapping[str, str]] = {}
    has_partial_rope: ClassVar[bool] = False  # whether it honours `partial_rotary_factor`
    overflows_float16: ClassVar[bool] = False
    has_equal_layers: ClassVar[bool] = True  # in their parameters' shapes
    vocab_tables: ClassVar[tuple[str, ...]] = ("embedding", "lm_head")  # whose rows are padded

    layers: nnx.List[Any]
    norm: Any  # the final one. The engine applies it only to the rows that need logits

    def __init__(self, config: "ModelConfig", placement: Placement) -> None:
        self.config, self.num_shards = config, tensor_parallel_size(placement.mesh)
        rows = padded_vocab_size(config.vocab_size, placement.mesh)
        table = {"vocab": rows, "hidden": config.hidden_size}
        self.embedding = placement.param(**table)
        self.lm_head = nnx.data(None) if config.tied_embeddings else placement.param(**table)

    @classmethod
    def read_config(cls, hf: ConfigSection) -> "ModelConfig":
        """Reads `config.json`. A setting that would change the output is honoured or refused."""
        raise ConfigError(f"{cls.__name__} has no read_config, so it cannot load a checkpoint")

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("jaxllm.")

    def embed(self, token_ids: jax.Array, ctx: Context) -> jax.Array:
        return ctx.embed(self.embedding[...], token_ids)

    def forward(self, x: Activation, ctx: Context) -> Activation:
        """Runs the layers, and returns the residual stream before the final norm."""
        raise NotImplementedError("a model must define forward(x, ctx)")

    def logits(self, hidden: jax.Array, ctx: Context) -> jax.Array:
        """Maps normed `[..., hidden]` to float32 `[..., vocab]`. Nothing else computes logits."""
        logits = matmul_to_float32(
            hidden.reshape(-1, hidden.shape[-1]), self.projection, ctx.target
        ).total()
        return ctx.all_gather(logits)[:, : self.config.vocab_size].reshape(*hidden.shape[:-1], -1)

    @property
    def projection(self) -> jax.Array:
        """The weight that gives the logits, `[padded vocab, hidden]`."""
        return (self.embedding if self.lm_head is None else self.lm_head).get_value()

    def weight_map(self, prefix: str = PREFIX) -> WeightMap:
        """`prefix` replaces `model` in the names, for a decoder within a larger checkpoint."""
        names = {
            path: tuple(
                type(name)(prefix + name.removeprefix(PREFIX))
                if name.startswith(f"{PREFIX}.")
                else name
                for name in ([stored] if isinstance(stored, str) else stored)
            )
            for path, stored in self.weight_names.items()
        }
        tables = {path: getattr(self, path, None) for path in self.vocab_tables}
        rows = self.config.vocab_size
        unpadded = {path: (rows, t.shape[1]) for path, t in tables.items() if t is not None}
        return WeightMap.of(self, names, unpadded)

    def __call__(self, token_ids: jax.Array, routed_experts: jax.Array | None = None) -> jax.Array:
        """Maps `[..., tokens]` to float32 logits `[..., tokens, vocab]`, with no KV cache.

        `routed_experts`, `[..., tokens, layers, top-k]`, replace the routers' choices. Where they
        are negative, or past their end, the routers choose.
        """
        return by_compiler(_logits, self, *self._inputs(token_ids, routed_experts))

    def hidden_states(
        self, token_ids: jax.Array, routed_experts: jax.Array | None = None
    ) -> jax.Array:
        """Maps `[..., tokens]` to `[..., tokens, hidden]`, after the final norm.

        An id outside the vocabulary, or of no expert, gives NaN, since traced code cannot raise.
        """
        return by_compiler(_hidden_states, self, *self._inputs(token_ids, routed_experts))

    def _inputs(self, token_ids: jax.Array, experts: jax.Array | None) -> tuple[jax.Array, ...]:
        token_ids = jnp.asarray(token_ids)
        if experts is None:
            return (token_ids,)
        if self.config.moe is None:
            raise ValueError("routed_experts were given, but this model has no experts")
        experts, (*batch, length) = jnp.asarray(experts), token_ids.shape
        each = self.config.routed_shape
        given = experts.shape[-3] if experts.ndim > 2 else 0
        is_integer = jnp.issubdtype(experts.dtype, jnp.integer)
        if experts.shape != (*batch, min(given, length), *each) or not is_integer:
            raise ValueError(
                f"routed_experts must be integers of shape {(*batch, length, *each)}, or have "
                f"fewer tokens, not {experts.dtype} of shape {experts.shape}"
            )
        return token_ids, experts


def _logits(model: Model, *inputs: jax.Array) -> jax.Array:
    return model.logits(_hidden_states(model, *inputs), TrainingContext())


def _hidden_states(
    model: Model, token_ids: jax.Array, experts: jax.Array | None = None
) -> jax.Array:
    positions = jnp.broadcast_to(jnp.arange(token_ids.shape[-1]), token_ids.shape)
    if experts is not None:
        padding = [(0, 0)] * experts.ndim
        padding[-3] = 0, token_ids.shape[-1] - experts.shape[-3]
        experts = jnp.pad(experts.astype(jnp.int32), padding, constant_values=NO_EXPERT)
    return hidden_states_at(model, token_ids, positions, routed_experts=experts)


def hidden_states_at(
    model: Model,
    token_ids: jax.Array,
    positions: jax.Array,
    segment: jax.Array | None = None,
    routed_experts: jax.Array | None = None,
) -> jax.Array:
    """Runs a model with no KV cache. `segment` numbers the texts that share a row."""
    ctx = TrainingContext(
        positions,
        segment,
        token_ids,
        model.config.layer_kvs,
        routed_experts=routed_experts,
        reuses_traces=model.is_built_in(),
    )
    is_valid = (token_ids >= 0) & (token_ids < model.config.vocab_size)
    x = jnp.where(is_valid[..., None], model.embed(token_ids, ctx), jnp.nan)
    return jnp.asarray(model.norm(model.forward(x, ctx)))
