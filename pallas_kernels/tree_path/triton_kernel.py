"""Path choice in Triton: one warp for each row."""

import jax
import triton
import triton.language as tl

from pallas_kernels.launch import launch
from pallas_kernels.target import Target


def choose_child(
    parent: jax.Array,
    node_tokens: jax.Array,
    num_nodes: jax.Array,
    node: jax.Array,
    token: jax.Array,
    target: Target,
) -> jax.Array:
    return launch(
        child_kernel,
        *(parent, node_tokens, num_nodes, node, token),
        target=target,
        name="tree_path",
        out_type=jax.ShapeDtypeStruct(node.shape, node.dtype),
        grid=(len(node),),
        num_warps=1,
        NODES=parent.shape[-1],
        TREE_STRIDE=parent.shape[-1] if parent.ndim > 1 else 0,
        BLOCK=triton.next_power_of_2(parent.shape[-1]),
    )


@triton.jit
def child_kernel(
    parent_ptr: tl.tensor,
    node_tokens_ptr: tl.tensor,
    num_nodes_ptr: tl.tensor,
    node_ptr: tl.tensor,
    token_ptr: tl.tensor,
    child_ptr: tl.tensor,
    NODES: tl.constexpr,
    TREE_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, index = tl.program_id(0), tl.arange(0, BLOCK)
    parent = tl.load(parent_ptr + row * TREE_STRIDE + index, index < NODES, -1)
    is_child = parent == tl.load(node_ptr + row)
    held = tl.load(node_tokens_ptr + row * NODES + index, index < NODES, 0)
    holds_it = is_child & (index < tl.load(num_nodes_ptr + row))
    holds_it &= held == tl.load(token_ptr + row)
    tl.store(child_ptr + row, tl.min(tl.where(holds_it, index, BLOCK), 0) % BLOCK)
