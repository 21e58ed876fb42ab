"""Launches the delta rule's Triton kernels: one for decodes, one for chunks, and the commit."""

from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv, next_power_of_2

from pallas_kernels.delta_rule.operands import Commits, DeltaInputs, StatePlan, Updates
from pallas_kernels.delta_rule.triton_kernel import commit_kernel, decode_kernel, prefill_kernel
from pallas_kernels.launch import launch
from pallas_kernels.target import Target
from pallas_kernels.tuning import block_sizes

_CHUNKS_TOGETHER = 4
_SMALLEST_BLOCK = 16  # that tensor cores take


def delta_rule(
    inputs: DeltaInputs,
    states: jax.Array,
    log: Updates,
    layer: jax.Array,
    plan: StatePlan,
    target: Target,
) -> tuple[jax.Array, jax.Array, Updates]:
    out, pool, *logs = map(jax.new_ref, (jnp.zeros_like(inputs.v), states, *log))
    places = layer.reshape(1), plan.source, plan.destinations
    shared = *inputs, *places, len(inputs.v), states.shape[1], out, pool
    num_programs, options = _sizes(states, block_sizes("delta_decode", target))
    launch(
        decode_kernel,
        *(*shared, plan.paths, log.k.shape[1], *logs),
        target=target,
        name="delta_decode",
        grid=(num_programs, len(plan.paths)),
        LEVELS=plan.paths.shape[1],
        **options,
    )
    blocks = block_sizes(
        "delta_prefill",
        target,
        input_bits=8 * inputs.v.itemsize,
        key_size=states.shape[-2],
        shared_memory=target.shared_memory_bytes // 1024,
    )
    num_programs, options = _sizes(states, blocks)
    launch(
        prefill_kernel,
        *(*shared, plan.rows, plan.chunk_rows, plan.rows.shape[1]),
        target=target,
        name="delta_prefill",
        grid=(num_programs, min(_CHUNKS_TOGETHER, plan.rows.shape[1])),
        num_stages=1,
        PAGE=plan.page_size,
        PRECISION="ieee" if inputs.v.dtype == jnp.float32 else "tf32",
        TILE_BITS=blocks["tokens"].bit_length() - 1,
        **options,
    )
    return jax.freeze(out), jax.freeze(pool), Updates._make(map(jax.freeze, logs))


def commit(states: jax.Array, log: Updates, commits: Commits, target: Target) -> jax.Array:
    num_programs, options = _sizes(states, block_sizes("delta_decode", target))
    launch(
        commit_kernel,
        *(*log, *commits, log.k.shape[1], states.shape[1], pool := jax.new_ref(states)),
        target=target,
        name="delta_commit",
        grid=(num_programs, len(states), len(commits.state)),
        LEVELS=commits.tokens.shape[1],
        **options,
    )
    return jax.freeze(pool)


def _sizes(states: jax.Array, blocks: dict[str, int]) -> tuple[int, dict[str, Any]]:
    """Returns the programs for one state in one layer, and the options that all kernels share."""
    heads, group, key_size, value_size = states.shape[2:]
    block_v = min(blocks["values"], max(_SMALLEST_BLOCK, next_power_of_2(value_size)))
    return heads * group * cdiv(value_size, block_v), {
        "out_type": (),
        "num_warps": blocks["warps"],
        "HEADS": heads * group,
        "GROUP": group,
        "KEY": key_size,
        "VALUE": value_size,
        "BLOCK_K": max(_SMALLEST_BLOCK, next_power_of_2(key_size)),
        "BLOCK_V": block_v,
    }
