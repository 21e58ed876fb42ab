"""Launches the delta rule's Triton kernels. Each takes one kind of row, and skips the rest."""

from typing import Any

import jax
import jax.numpy as jnp
from triton import cdiv, next_power_of_2

from pallas_kernels.delta_rule.operands import Commits, DeltaInputs, StatePlan, Updates
from pallas_kernels.delta_rule.triton_decode import decode_kernel, token_by_token_kernel
from pallas_kernels.delta_rule.triton_prefill import scan_kernel, solve_kernel
from pallas_kernels.delta_rule.triton_tree import commit_kernel, tree_kernel
from pallas_kernels.launch import launch
from pallas_kernels.target import Target
from pallas_kernels.tuning import block_sizes

_CHUNKS_TOGETHER, _ROWS_TOGETHER = 4, 16
_SOLVING_WARPS, _SOLVING_REGISTERS = 4, 168  # three such programs fit a multiprocessor
_SMALLEST_BLOCK = 16  # that tensor cores take


def delta_rule(
    inputs: DeltaInputs,
    states: jax.Array,
    log: Updates,
    layer: jax.Array,
    plan: StatePlan,
    target: Target,
) -> tuple[jax.Array, jax.Array, Updates]:
    num_tokens, (pool, *logs) = len(inputs.v), map(jax.new_ref, (states, *log))
    read, in_pool = (layer.reshape(1), plan.source), (states.shape[1], pool)
    num_rows, (most_decodes, levels) = plan.rows.shape[1], plan.paths.shape
    logging, rows = (log.k.shape[1], *logs), (plan.rows, plan.chunk_rows, num_rows)
    has_trees, decode_rows = levels > 1 and num_tokens > 1, min(num_rows, most_decodes)
    num_programs, options = _sizes(states, block_sizes("delta_decode", target))
    by_token = *inputs, *read, plan.destinations, num_tokens, *in_pool, *logging, *rows
    decoded = launch(
        decode_kernel,
        *by_token,
        target=target,
        name="delta_decode",
        out_type=jax.ShapeDtypeStruct(inputs.v.shape, inputs.v.dtype),
        grid=(num_programs, decode_rows),
        HAS_TREES=has_trees,
        IS_INVARIANT=target.is_batch_invariant,
        **options,
    )
    out, has_chunks = jax.new_ref(decoded), num_tokens > 1 and not plan.only_decodes
    if target.is_batch_invariant and (has_trees or has_chunks):
        launch(
            token_by_token_kernel,
            *(*by_token, plan.paths, out),
            target=target,
            name="delta_token_by_token",
            out_type=(),
            grid=(num_programs, min(_ROWS_TOGETHER, num_rows)),
            num_stages=1,
            LEVELS=levels,
            **options,
        )
        has_trees = has_chunks = False
    if has_trees:
        blocks = block_sizes("delta_tree", target, input_bits=8 * decoded.itemsize)
        num_programs, options = _sizes(states, blocks)
        launch(
            tree_kernel,
            *(*inputs, *read, *in_pool, plan.paths, *logging, *rows, out),
            target=target,
            name="delta_tree",
            out_type=(),
            grid=(num_programs, decode_rows),
            num_stages=1,
            LEVELS=levels,
            NODE_BITS=_SMALLEST_BLOCK.bit_length() - 1,
            **options,
        )
    if has_chunks:
        blocks = block_sizes(
            "delta_prefill",
            target,
            input_bits=8 * decoded.itemsize,
            key_size=states.shape[-1],
            shared_memory=target.shared_memory_bytes // 1024,
        )
        (num_programs, options), tile = _sizes(states, blocks), blocks["tokens"]
        solved = _solve(inputs, plan, blocks, options, target)
        launch(
            scan_kernel,
            *(*inputs[:3], *solved, *read, plan.destinations, *in_pool, *rows, out),
            target=target,
            name="delta_scan",
            out_type=(),
            grid=(num_programs, min(_CHUNKS_TOGETHER, num_rows)),
            num_stages=blocks["stages"],
            PAGE=plan.page_size,
            TILE=tile,
            **options,
        )
    return jax.freeze(out), jax.freeze(pool), Updates._make(map(jax.freeze, logs))


def _solve(
    inputs: DeltaInputs,
    plan: StatePlan,
    blocks: dict[str, int],
    options: dict[str, Any],
    target: Target,
) -> tuple[jax.Array, ...]:
    num_tokens, num_rows, tile = len(inputs.v), plan.rows.shape[1], blocks["tokens"]
    square = jax.ShapeDtypeStruct((*inputs.beta.shape, tile), inputs.v.dtype)
    return launch(
        solve_kernel,
        *(inputs.q, inputs.k, inputs.log_decay, inputs.beta, plan.destinations, num_tokens),
        *(plan.rows, plan.chunk_rows, num_rows),
        target=target,
        name="delta_solve",
        out_type=(square, square, jax.ShapeDtypeStruct((*inputs.beta.shape, 4), jnp.float32)),
        grid=(options["HEADS"], cdiv(num_tokens, tile)),
        num_warps=_SOLVING_WARPS,
        num_stages=1,
        max_registers=_SOLVING_REGISTERS,
        PAGE=plan.page_size,
        TILE_BITS=tile.bit_length() - 1,
        BLOCK_R=next_power_of_2(num_rows),
        **{name: options[name] for name in ("HEADS", "GROUP", "KEY", "BLOCK_K")},
    )


def commit(states: jax.Array, log: Updates, commits: Commits, target: Target) -> jax.Array:
    num_programs, options = _sizes(states, block_sizes("delta_decode", target))
    launch(
        commit_kernel,
        *(*log, *commits, log.k.shape[1], states.shape[1], pool := jax.new_ref(states)),
        target=target,
        name="delta_commit",
        out_type=(),
        grid=(num_programs, len(states), len(commits.state)),
        LEVELS=commits.tokens.shape[1],
        **options,
    )
    return jax.freeze(pool)


def _sizes(states: jax.Array, blocks: dict[str, int]) -> tuple[int, dict[str, Any]]:
    """Returns the programs for one state in one layer, and the options that all kernels share."""
    heads, group, value_size, key_size = states.shape[2:]
    block_v = min(blocks["values"], max(_SMALLEST_BLOCK, next_power_of_2(value_size)))
    return heads * group * cdiv(value_size, block_v), {
        "num_warps": blocks["warps"],
        "HEADS": heads * group,
        "GROUP": group,
        "KEY": key_size,
        "VALUE": value_size,
        "BLOCK_K": max(_SMALLEST_BLOCK, next_power_of_2(key_size)),
        "BLOCK_V": block_v,
    }
