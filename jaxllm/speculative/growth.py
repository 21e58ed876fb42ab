"""Builds each sequence's tree level by level, for drafters whose tokens depend on their parents.

It is a beam search. The likeliest nodes of a level are expanded, and in the end the likeliest of
all that were seen make the tree. A fixed tree names those nodes itself.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxllm.sampling.sampler import gumbel_noise
from jaxllm.speculative.drafter import DraftInputs, Drafts
from jaxllm.speculative.tree import Tree, TreeShape
from pallas_kernels.top_k import top_k

# A drafter's best token is accepted more often than its probability says. This temperature
# corrects that. It was fitted for SmolLM2-135M drafting for SmolLM2-1.7B, greedy and sampled.
_TEMPERATURE = 0.8
_NEVER = -1e9  # the log-probability of a candidate that cannot be accepted

# Takes the state, the depth of some nodes, and for each of those `[rows, width]` its parent's index
# in the level before and its token. Returns the state, and logits `[rows, width or 1, outputs]`.
type Expand[State] = Callable[[State, jax.Array, jax.Array, jax.Array], tuple[State, jax.Array]]


def grow[State](
    tree: TreeShape,
    inputs: DraftInputs,
    token_map: jax.Array | None,
    start: tuple[State, jax.Array],
    expand: Expand[State],
    unroll: bool,
) -> tuple[State, Drafts]:
    """`start` is like a result of `expand`, for the root. `token_map` has the id of each output."""
    rows, width, num_ranks = len(inputs.token), tree.width, tree.num_ranks
    per_level = width * num_ranks  # a *candidate* is numbered by its level, parent and rank
    fixed = _fixed_candidates(tree) if isinstance(tree, Tree) else None

    def children(logits: jax.Array, depth: jax.Array, above: jax.Array) -> tuple[jax.Array, ...]:
        logprobs, tokens = best_tokens(logits, depth, num_ranks, inputs, token_map)
        tokens = jnp.broadcast_to(tokens, (rows, width, num_ranks))
        return (above[..., None] + logprobs).reshape(rows, -1), tokens.reshape(rows, -1)

    def descend(
        carry: tuple[State, jax.Array, jax.Array], depth: jax.Array
    ) -> tuple[tuple[State, jax.Array, jax.Array], tuple[jax.Array, ...]]:
        state, scores, tokens = carry
        if fixed:
            beam = jnp.broadcast_to(jnp.asarray(fixed[0])[depth], (rows, width))
        else:
            beam = _likeliest(scores, width)
        state, logits = expand(state, depth, beam // num_ranks, _take(tokens, beam))
        scores, tokens = children(logits, depth + 1, _take(scores, beam))
        return (state, scores, tokens), (scores, tokens, beam + (depth - 1) * per_level)

    state, logits = start
    only_root = jnp.where(jnp.arange(width) == 0, 0.0, _NEVER)[None]
    scores, tokens = children(logits, jnp.int32(1), only_root)
    expanded = jnp.full((rows, width), -1)  # the candidates that have children; -1 is the root
    if tree.max_depth > 1:
        depths = jnp.arange(1, tree.max_depth, dtype=jnp.int32)
        (state, _, _), deeper = lax.scan(descend, (state, scores, tokens), depths, unroll=unroll)
        scores, tokens, expanded = (
            jnp.hstack([first, rest.swapaxes(0, 1).reshape(rows, -1)])
            for first, rest in zip((scores, tokens, expanded), deeper, strict=True)
        )
    if fixed:
        return state, Drafts(tokens[:, fixed[1]])
    # No child is likelier than its parent, and in a tie the parent is first.
    chosen = _likeliest(scores, len(tree) - 1)
    is_parent = _take(expanded, chosen // num_ranks)[..., None] == chosen[:, None]
    parent = jnp.where(is_parent, jnp.arange(1, len(tree))[None, None], 0).max(-1)
    parent = jnp.pad(parent, ((0, 0), (1, 0)), constant_values=-1)
    return state, Drafts(_take(tokens, chosen), parent)


def best_tokens(
    logits: jax.Array,
    depth: jax.Array,
    count: int,
    inputs: DraftInputs,
    token_map: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the log of the acceptance probability and the id of each node's best children.

    The model will sample the token with the highest sum of logit and noise, and that noise is known
    already. So the drafter adds it to its own logits.
    """
    *nodes, size = logits.shape
    ids = jnp.arange(size) if token_map is None else token_map
    if sampling := inputs.sampling:
        noise = gumbel_noise(sampling, inputs.position + depth, inputs.model.config.vocab_size)
        noise = noise[:, :size] if token_map is None else noise[:, token_map]
        heat = sampling.temperature[:, None, None]
        logits = logits / jnp.maximum(heat, 1) + noise[:, None] * jnp.minimum(heat, 1)
    is_token = (ids < inputs.num_token_ids)[None]
    logits = jnp.where(is_token, logits.reshape(-1, size) / _TEMPERATURE, -jnp.inf)
    values, best, normalizer = top_k(logits, min(count, size), inputs.ctx.target)
    logprobs = values - normalizer
    logprobs = jnp.where(logprobs > _NEVER, jnp.minimum(logprobs, 0), _NEVER)  # NaN too
    padding = (0, 0), (0, max(0, count - size))
    logprobs = jnp.pad(logprobs, padding, constant_values=_NEVER)
    tokens = jnp.pad(ids.at[best].get(mode="clip"), padding)
    return logprobs.reshape(*nodes, count), tokens.reshape(*nodes, count)


def _likeliest(scores: jax.Array, count: int) -> jax.Array:
    return jnp.argsort(-scores, axis=1, stable=True)[:, :count]


def _take(array: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(array, index, axis=1, mode="clip")


def _fixed_candidates(tree: Tree) -> tuple[np.ndarray, np.ndarray]:
    """Returns by depth the candidates to expand, counted within their level, and then the candidate
    of each node but the root."""
    inner, per_level = tree.inner_nodes, tree.width * tree.num_ranks
    parent, depth, rank = tree.parent, tree.depth, tree.rank
    within = [0] + [
        inner[depth[node] - 1].index(parent[node]) * tree.num_ranks + rank[node]
        for node in range(1, len(tree))
    ]
    beams = [np.resize([within[node] for node in nodes], tree.width) for nodes in inner]
    return np.array(beams, np.int32), (np.add(within, per_level * (np.array(depth) - 1)))[1:]
