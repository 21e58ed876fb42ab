"""From hidden rows to the logits that a token is chosen by."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxllm.decoding.rules import Drafted, Rules, apply_rules, count
from jaxllm.models.decoder import Decoder
from jaxllm.models.sharding import sharding
from jaxllm.runtime.state import State, StepSpec, Tables
from jaxllm.types.plan import BAD_LOGITS, NO_CHOICE
from pallas_kernels.product import multiply_to_float32

_KERNEL_ROWS = 16  # the most at which the kernel is known to beat cuBLAS


def raw_logits(spec: StepSpec, model: Decoder, normed: jax.Array) -> jax.Array:
    """Whole on every device."""
    has_kernel = spec.target.is_hopper and spec.mesh.size == 1 and normed.itemsize == 2
    if has_kernel and len(normed) <= _KERNEL_ROWS:
        logits = multiply_to_float32(normed, model.projection, spec.target)
        return logits[:, : spec.config.vocab_size]
    return lax.with_sharding_constraint(model.logits(normed), sharding(spec.mesh))


def without_padding(logits: jax.Array, tables: Tables) -> jax.Array:
    return jnp.where(jnp.arange(logits.shape[1])[None] < tables.num_token_ids, logits, -jnp.inf)


def ruled(
    logits: jax.Array,
    state: State,
    slot: jax.Array,
    mask_index: jax.Array,
    position: jax.Array,
    rules: Rules,
    drafted: Drafted | None = None,
) -> jax.Array:
    """After each row's bias, penalties, bans and mask. Skipped if no row has any."""
    has_mask = state.masks.is_set[mask_index]

    def apply(logits: jax.Array) -> jax.Array:
        # Without the barrier XLA may judge this cheap, and run it whether the `cond` holds or not.
        rows = lax.optimization_barrier(slot)
        marks, bias = state.rules.marks[rows], state.rules.bias[rows]
        if drafted is not None:
            marks = count(marks, jnp.arange(len(slot)), drafted.token_ids)
        mask = jnp.where(has_mask[:, None], state.masks.bits[mask_index], -1)
        return apply_rules(logits, position, rules, marks, bias, mask)

    return lax.cond(rules.has_tables.any() | has_mask.any(), apply, lambda logits: logits, logits)


def checked(token: jax.Array, logits: jax.Array, allowed: jax.Array | None = None) -> jax.Array:
    """`token`, or why there is none. `allowed` is `logits` after the rules."""
    if allowed is not None:
        token = jnp.where(allowed.max(-1) > -jnp.inf, token, NO_CHOICE)
    largest = jnp.where(jnp.isnan(logits), jnp.inf, logits).max(-1)  # a CPU's `max` may skip NaN
    return jnp.where(jnp.isfinite(largest), token, BAD_LOGITS)
