"""A mixture of experts (MoE): a router, the experts' MLPs, and any shared MLP beside them.

Tensor parallelism shards each expert's width, and expert parallelism the experts themselves. In
both, every device sees all tokens, and the layer ends in one all-reduce.
"""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxllm.layers.activation import silu_and_mul
from jaxllm.layers.context import Context
from jaxllm.layers.lazy import Activation
from jaxllm.layers.linear import GateUpParallelLinear, Linear, RowParallelLinear
from jaxllm.layers.sharding import Placement
from pallas_kernels.experts import ExpertMatmul, Glu, run_experts
from pallas_kernels.lora import Lora, expand, shrink
from pallas_kernels.matmul import MatmulInput, SplitKOutput, matmul_to_float32
from pallas_kernels.routing import Choice, Router, RoutingRule
from pallas_kernels.target import Target


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    num_experts: int
    ffn_size: int  # of one expert
    routing: RoutingRule
    glu: Glu = field(default_factory=Glu)
    shared_size: int = 0  # the width of an MLP that every token passes too
    gates_shared: bool = False  # that MLP's result, by a sigmoid of the token
    has_bias: bool = False  # in the router and the experts
    has_float32_router: bool = False
    scales_experts: bool = False  # each by a parameter
    dense_layers: tuple[int, ...] = ()  # which have a plain MLP instead


class RouterLinear(Linear):
    """Gives float32 logits. It is never quantised, since a small error can change the experts."""

    is_quantizable, is_router = False, True

    def matmul(
        self, x: MatmulInput, dtype: DTypeLike, target: Target, lora: Lora | None = None
    ) -> SplitKOutput:
        weight = self.weight[...]
        return replace(
            matmul_to_float32(x.values.astype(weight.dtype), weight, target),
            lora=None if lora is None else expand(shrink(lora, target), lora, target),
            bias=None if self.bias is None else self.bias[...],
        )


class MoE(nnx.Module):
    def __init__(
        self, hidden_size: int, config: MoEConfig, is_expert_parallel: bool, placement: Placement
    ) -> None:
        count, bias, hidden = config.num_experts, config.has_bias, {"hidden": hidden_size}
        self.rule, self.glu, self.is_expert_parallel = (
            config.routing,
            config.glu,
            is_expert_parallel,
        )
        exact, absent = replace(placement, dtype=jnp.float32), nnx.data(None)
        self.router = RouterLinear(
            {"logits": count}, hidden, bias, exact if config.has_float32_router else placement
        )
        self.choice_bias = exact.param(logits=count) if self.rule.is_sigmoid else absent
        self.expert_scalar = placement.param(logits=count) if config.scales_experts else absent

        experts = {"sharded_experts" if is_expert_parallel else "experts": count}
        width, halves = {"width" if is_expert_parallel else "ffn": config.ffn_size}, {"gate_up": 2}
        outputs = width | halves if self.glu.is_interleaved else halves | width
        inputs = {"width" if is_expert_parallel else "sharded_inputs": config.ffn_size}
        self.gate_up = Linear(experts | outputs, hidden, bias, placement)
        self.down = Linear(experts | hidden, inputs, bias, placement)
        self.has_shared_mlp = config.shared_size > 0
        if shared := config.shared_size:
            self.shared_gate_up = GateUpParallelLinear(hidden_size, shared, False, placement)
            self.shared_down = RowParallelLinear(shared, hidden_size, False, placement)
        if config.gates_shared:
            self.shared_gate = RouterLinear({"logits": 1}, hidden, False, placement)

    def __call__(
        self, x: Activation, ctx: Context, router_input: Activation | None = None
    ) -> Activation:
        logits = self.router(x if router_input is None else router_input, ctx)
        shared = silu_and_mul(self.shared_gate_up(x, ctx)) if self.has_shared_mlp else None
        if shared is not None and hasattr(self, "shared_gate"):
            gate = jax.nn.sigmoid(jnp.asarray(self.shared_gate(x, ctx)))
            shared = (shared.astype(gate.dtype) * gate).astype(shared.dtype)
        return ctx.experts(self, x, logits, shared)

    @property
    def routing(self) -> Router:
        bias, scalar = (
            None if p is None else p[...] for p in (self.choice_bias, self.expert_scalar)
        )
        return Router(self.rule, bias, scalar)

    def run(
        self, x: jax.Array, choice: Choice, ctx: Context, shard: jax.Array | None = None
    ) -> SplitKOutput:
        """Returns this `shard`'s share of the chosen experts' sum. With none, arrays are whole."""
        gate_up, down = (
            ExpertMatmul(
                linear.operands,
                None if linear.bias is None else linear.bias[...],
                linear.input_quant(len(x), ctx.target),
                ctx.lora(linear, x),
            )
            for linear in (self.gate_up, self.down)
        )
        has_all = down.shape[0] == self.router.output_shape[0]
        if shard is not None and self.is_expert_parallel:
            choice = choice._replace(experts=choice.experts - shard * down.shape[0])
        elif shard is not None and down.bias is not None:
            down = down._replace(bias=jnp.where(shard == 0, down.bias, 0))
        return run_experts(x, choice, gate_up, self.glu, down, ctx.target, has_all)
