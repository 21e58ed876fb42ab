"""A `Linear` whose weight stays quantised."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxllm.errors import ConfigError
from jaxllm.layers.linear import Linear, Placement
from jaxllm.layers.sharding import num_shards, spec, sum_over_devices
from jaxllm.quantization.config import Scheme
from pallas_kernels.epilogue import Epilogue, Fp8Quant, fused_epilogue
from pallas_kernels.float8 import FP8
from pallas_kernels.matmul import RUN, MatmulInput, MatmulWeight, SplitKOutput, matmul
from pallas_kernels.target import Target


class QuantizedLinear(Linear):
    def __init__(
        self,
        outputs: dict[str, int],
        inputs: dict[str, int],
        bias: bool,
        placement: Placement,
        scheme: Scheme,
    ) -> None:
        super().__init__(outputs, inputs, bias, placement)
        self.mesh, self.target = placement.mesh, placement.target
        size, self.shards = inputs[self.input_axis], num_shards(self.input_axis, self.mesh)
        # A group that would straddle two devices is cut into smaller ones of the same scale.
        self.group_size = math.gcd(scheme.group_size, size // self.shards)
        is_old_gpu = self.target.compute_capability and not self.target.has_fp8
        self.scheme = replace(scheme, activations=None) if is_old_gpu else scheme
        if problem := obstacle(scheme, size, self.shards, self.target):
            raise ConfigError(problem)

        def param(dtype: Any, is_present: object, **axes: int) -> nnx.Param[Any] | None:
            return replace(placement, dtype=dtype).param(**axes) if is_present else nnx.data(None)

        is_int4, activations = scheme.kind == "int4", self.scheme.activations
        dtype = jnp.int8 if scheme.kind == "int8" else FP8 if activations else jnp.uint8
        stored = {self.input_axis: size // 2 if is_int4 else size}
        groups = {self.input_axis: size // self.group_size}
        self.weight = replace(placement, dtype=dtype).param(**outputs, **stored)
        self.scale = replace(placement, dtype=jnp.float32).param(**outputs, **groups)
        self.zero = param(jnp.uint8, is_int4, **outputs, **groups)
        self.input_scale = param(jnp.float32, activations == "static", one=1)
        self.order = param(jnp.int32, scheme.is_reordered, inputs=size)

    def __call__(self, x: jax.Array) -> jax.Array:
        def on_each_device(x: jax.Array, operands: Any) -> jax.Array:
            y = self.local_product(x, operands)
            return sum_over_devices(y) if self.shards > 1 else y

        operands, specs = self.operands()
        y = jax.shard_map(
            on_each_device,
            mesh=self.mesh,
            in_specs=(spec(None, self.input_axis), specs),
            out_specs=spec(None, *self.output_axes),
            check_vma=False,
        )(x.reshape(-1, x.shape[-1]), operands)
        return self.add_bias(y.reshape(*x.shape[:-1], *y.shape[1:]))

    def operands(self) -> tuple[Any, Any]:
        zero, *rest = (
            p if p is None else p[...] for p in (self.zero, self.input_scale, self.order)
        )
        packed = MatmulWeight(self.weight[...], self.scale[...], zero)
        return (packed, rest), (spec(*self.output_axes, self.input_axis), spec())

    def local_product(self, x: jax.Array, operands: Any) -> jax.Array:
        packed, (input_scale, order) = operands
        quant = self.quant(len(x)) and Fp8Quant(input_scale)
        rows, _ = fused_epilogue(SplitKOutput.of(x), Epilogue(quant=quant), self.target)
        y = _matmul(rows, packed, order, x.dtype, self.target).total()
        return y.reshape(len(x), *packed.values.shape[:-1])

    def quant(self, num_tokens: int) -> Fp8Quant | None:
        """Hopper multiplies a lone token without the FP8 units, so rounding would only cost."""
        if not self.scheme.activations or (num_tokens == 1 and self.target.is_hopper):
            return None
        return Fp8Quant(None if self.input_scale is None else self.input_scale[...])

    def flat_sums(self, rows: MatmulInput, dtype: DTypeLike, target: Target) -> SplitKOutput:
        (packed, (_, order)), _ = self.operands()
        return _matmul(rows, packed, order, dtype, target)


def _matmul(
    rows: MatmulInput,
    packed: MatmulWeight,
    order: jax.Array | None,
    dtype: DTypeLike,
    target: Target,
) -> SplitKOutput:
    rows = rows if order is None else rows._replace(values=rows.values[:, order])
    flat = jax.tree.map(lambda array: array.reshape(-1, array.shape[-1]), packed)
    return matmul(rows, flat, dtype, target)


def obstacle(scheme: Scheme, num_inputs: int, shards: int, target: Target) -> str | None:
    """Why a weight whose inputs are spread over this many devices cannot run."""
    if scheme.is_reordered and shards > 1:
        return "groups that are out of order (desc_act) need tensor_parallel_size=1"
    local = num_inputs // shards
    group_size = math.gcd(scheme.group_size, local)
    multiple = RUN if target.uses_triton else 2 if scheme.kind == "int4" else 1
    if (scheme.kind == "int4" or group_size < local) and group_size % multiple:
        return (
            f"{scheme.kind} weights need groups that are a multiple of {multiple} on this device, "
            f"but group size {scheme.group_size or num_inputs} and {local} inputs on each device "
            f"leave {group_size}"
        )
    return None


def make_linear(
    outputs: dict[str, int],
    inputs: dict[str, int],
    bias: bool,
    placement: Placement,
    scheme: Scheme | None,
) -> Linear:
    arguments = outputs, inputs, bias, placement
    return Linear(*arguments) if scheme is None else QuantizedLinear(*arguments, scheme)
