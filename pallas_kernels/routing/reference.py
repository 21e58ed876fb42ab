"""Routing in `jax.numpy`. The weights are differentiable."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

NO_EXPERT = -1
LOWEST = -1e38  # stands for NaN and -inf, so that -inf can mark what may not be chosen
TINY = 1e-20  # keeps a sum of sigmoids from being zero


@dataclass(frozen=True)
class RoutingRule:
    top_k: int
    is_sigmoid: bool = False  # or else scores are a softmax over all experts
    renormalizes: bool = True  # so that the chosen scores add up to 1
    scale: float = 1.0  # multiplies the weights
    # Only the best groups of consecutive experts can be chosen from. A group counts by its best
    # softmax score, or by the sum of its best two sigmoids.
    num_groups: int = 1
    top_groups: int = 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Router:
    rule: RoutingRule = field(metadata={"static": True})
    choice_bias: jax.Array | None = None  # [experts] float32; is added to sigmoids, only to choose
    expert_scale: jax.Array | None = None  # [experts]; multiplies the weights


class Choice(NamedTuple):
    experts: jax.Array  # [tokens, top_k] int32, best first
    weights: jax.Array  # [tokens, top_k] float32


def route(
    logits: jax.Array, router: Router, is_real: jax.Array, given: jax.Array | None = None
) -> Choice:
    experts = choose(logits, router)
    if given is not None:
        experts = jnp.where((given >= 0).all(1, keepdims=True), given, experts)
    return Choice(
        jnp.where(is_real[:, None] != 0, experts, NO_EXPERT), weigh(logits, experts, router)
    )


def choose(logits: jax.Array, router: Router) -> jax.Array:
    rule, logits = router.rule, lax.stop_gradient(logits)
    ranking = jax.nn.sigmoid(logits) if rule.is_sigmoid else logits  # a softmax could underflow
    if router.choice_bias is not None:
        ranking += lax.stop_gradient(router.choice_bias)[None]
    ranking = jnp.where(ranking > LOWEST, ranking, LOWEST)
    if rule.top_groups < rule.num_groups:
        groups = ranking.reshape(len(ranking), rule.num_groups, -1)
        best = lax.top_k(lax.top_k(groups, 1 + rule.is_sigmoid)[0].sum(-1), rule.top_groups)[1]
        is_allowed = (best[..., None] == jnp.arange(rule.num_groups)[None, None]).any(1)
        ranking = jnp.where(is_allowed[..., None], groups, -jnp.inf).reshape(ranking.shape)
    return lax.top_k(ranking, rule.top_k)[1]


def weigh(logits: jax.Array, experts: jax.Array, router: Router) -> jax.Array:
    """Returns the weights of these experts, which need not be the ones that `choose` gives."""
    rule, chosen = router.rule, jnp.take_along_axis(logits, experts, axis=1)
    if rule.is_sigmoid:
        weights = jax.nn.sigmoid(chosen)
        weights /= weights.sum(1, keepdims=True) + TINY if rule.renormalizes else 1
    else:
        among = chosen if rule.renormalizes else logits
        weights = jnp.exp(chosen - jax.nn.logsumexp(among, axis=1, keepdims=True))
    if router.expert_scale is not None:
        weights *= router.expert_scale[experts].astype(jnp.float32)
    return weights * rule.scale
