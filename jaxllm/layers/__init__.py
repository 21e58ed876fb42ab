"""The layers that models are built from. Only the names exported here are public."""

from jaxllm.layers.activation import gelu_and_mul, silu_and_mul
from jaxllm.layers.attention import attention
from jaxllm.layers.context import Context
from jaxllm.layers.linear import (
    ColumnParallelLinear,
    GateUpParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from jaxllm.layers.norm import RMSNorm
from jaxllm.layers.rope import Rope, rotation_at
from jaxllm.layers.sharding import Placement

__all__ = [
    "ColumnParallelLinear",
    "Context",
    "GateUpParallelLinear",
    "Placement",
    "QKVParallelLinear",
    "RMSNorm",
    "Rope",
    "RowParallelLinear",
    "attention",
    "gelu_and_mul",
    "rotation_at",
    "silu_and_mul",
]
