"""A linear layer whose weight stays quantised, and how it replaces a model's plain ones."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jaxllm.errors import ConfigError
from jaxllm.layers.linear import Linear, RowParallelLinear
from jaxllm.layers.sharding import Placement, tensor_parallel_size
from jaxllm.quantization.config import Scheme
from jaxllm.weights.weight_map import ModulePath, WeightMap
from pallas_kernels.epilogue import Fp8Quant
from pallas_kernels.float8 import FP8
from pallas_kernels.matmul import RUN, MatmulInput, MatmulWeight
from pallas_kernels.target import Target


class QuantizedLinear(Linear):
    """Computes what `plain` does, with the same sharding. Both are abstract."""

    def __init__(self, plain: Linear, scheme: Scheme, placement: Placement) -> None:
        outputs = dict(zip(plain.output_axes, plain.output_shape, strict=True))
        axis, size, target = plain.input_axis, plain.num_inputs, placement.target
        super().__init__(
            outputs, {axis: size}, plain.bias is not None, placement, plain.projections
        )
        shards = tensor_parallel_size(placement.mesh) if plain.is_row_parallel else 1
        if problem := obstacle(scheme, plain, shards, target):
            raise ConfigError(problem)
        # A group that would straddle two devices is cut into smaller ones of the same scale.
        self.group_size = math.gcd(scheme.group_size, size // shards)
        is_old_gpu = target.compute_capability and not target.has_fp8
        # Only the experts' kernel multiplies FP8 inputs by a weight that has groups.
        is_weight_only = is_old_gpu or (scheme.group_size and not plain.has_experts)
        self.scheme = replace(scheme, activations=None) if is_weight_only else scheme

        def param(dtype: Any, is_present: object, **axes: int) -> nnx.Param[Any] | None:
            return replace(placement, dtype=dtype).param(**axes) if is_present else nnx.data(None)

        is_int4, is_mxfp4 = scheme.kind == "int4", scheme.kind == "mxfp4"
        activations = self.scheme.activations
        if activations and isinstance(plain, RowParallelLinear):
            self.input_shards = shards
        dtype = jnp.int8 if scheme.kind == "int8" else FP8 if activations else jnp.uint8
        stored = {axis: size // 2 if is_int4 or is_mxfp4 else size}
        groups, scales = {axis: size // self.group_size}, jnp.uint8 if is_mxfp4 else jnp.float32
        self.weight = replace(placement, dtype=dtype).param(**outputs, **stored)
        self.scale = replace(placement, dtype=scales).param(**outputs, **groups)
        self.zero = param(jnp.uint8, is_int4, **outputs, **groups)
        self.input_scale = param(jnp.float32, activations == "static", one=1)
        self.order = param(jnp.int32, scheme.is_reordered, inputs=size)

    def input_quant(self, num_tokens: int, target: Target) -> Fp8Quant | None:
        """Hopper's GEMV uses no FP8 tensor cores, so a single token stays as it is."""
        takes_gemv = num_tokens == 1 and target.is_hopper and not target.is_batch_invariant
        if not self.scheme.activations or takes_gemv:
            return None
        return Fp8Quant(None if self.input_scale is None else self.input_scale[...])

    def reordered(self, x: MatmulInput) -> MatmulInput:
        return x if self.order is None else x._replace(values=x.values[:, self.order[...]])

    @property
    def operands(self) -> MatmulWeight:
        zero = None if self.zero is None else self.zero[...]
        return MatmulWeight(self.weight[...], self.scale[...], zero)


def linears_to_quantize(weight_map: WeightMap, scheme: Scheme) -> dict[ModulePath, Linear]:
    """Lists the linear layers that a model of this scheme has quantised, as a rule."""
    linears = {path: linear for path, (linear, _) in weight_map.quantizable.items()}
    return {
        p: linear for p, linear in linears.items() if linear.has_experts or scheme.kind != "mxfp4"
    }


def quantize_linears(
    model: nnx.Module, schemes: Mapping[ModulePath, Scheme | None], placement: Placement
) -> None:
    """Replaces each of an abstract model's linear layers that has a scheme."""
    nodes = dict(nnx.iter_graph(model))
    for path, scheme in schemes.items():
        if scheme:
            quantized = QuantizedLinear(nodes[path], scheme, placement)
            setattr(nodes[path[:-1]], str(path[-1]), quantized)


def quantized_linears(model: nnx.Module) -> list[QuantizedLinear]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, QuantizedLinear)]


def obstacle(scheme: Scheme, linear: Linear, shards: int, target: Target) -> str | None:
    """Says why a weight whose inputs are sharded over this many devices cannot run, if so."""
    if scheme.is_reordered and shards > 1:
        return "groups that are out of order (desc_act) need tensor_parallel_size=1"
    if scheme.is_reordered and linear.has_experts:
        return "experts whose groups are out of order (desc_act) are not supported"
    num_inputs, is_packed = linear.num_inputs, scheme.kind in ("int4", "mxfp4")
    local = num_inputs // shards
    group_size = math.gcd(scheme.group_size, local)
    multiple = RUN if target.uses_triton or scheme.kind == "mxfp4" else 2 if is_packed else 1
    if (is_packed or group_size < local) and group_size % multiple:
        return (
            f"{scheme.kind} weights need groups that are a multiple of {multiple} on this device, "
            f"but group size {scheme.group_size or num_inputs} and {local} inputs on each device "
            f"leave {group_size}"
            + (
                "; enable_expert_parallel keeps experts whole"
                if linear.has_experts and shards > 1
                else ""
            )
        )
    return None
