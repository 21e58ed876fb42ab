"""Lets a model's plain code, such as `linear(norm(x + y))`, run as one fused kernel and a matmul.

In a step, a linear layer returns a `LazyArray`. Adding it to the residual stream, `RMSNorm` and
`silu_and_mul` only record what is to be done. The next linear layer runs all of that in one fused
epilogue. Any other use computes the value in `jax.numpy`, which is right but slower.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.epilogue import Epilogue, Fp8Quant, Gate, Norm, fused_epilogue
from pallas_kernels.matmul import MatmulInput, SplitKOutput
from pallas_kernels.target import Target

type Activation = jax.Array | LazyArray


def _on_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(
        *(x.value if isinstance(x, LazyArray) else x for x in operands)
    )


@dataclass(eq=False)
class LazyArray:
    """A matmul's output, and the epilogue that is still to be applied to it.

    `jax.numpy` and JAX's transformations take it like an array. `jax.lax` needs `jnp.asarray(x)`.
    """

    output: SplitKOutput
    epilogue: Epilogue = field(default_factory=Epilogue)
    # If this is a norm of the residual stream, that stream. One kernel computes both.
    stream: "LazyArray | None" = None

    @classmethod
    def of(cls, x: Activation) -> "LazyArray":
        return x if isinstance(x, LazyArray) else cls(SplitKOutput.of(x))

    def evaluate(self, target: Target, quant: Fp8Quant | None = None) -> MatmulInput:
        """Runs the epilogue, and remembers its results so that nothing is computed twice."""
        result, stream = fused_epilogue(self.output, replace(self.epilogue, quant=quant), target)
        if self.stream is not None and stream is not None:
            self.stream._remember(stream)
        if quant is None:
            self._remember(result.values)
        elif stream is not None and self.epilogue.norm is None:
            self._remember(stream)
        return result

    @property
    def value(self) -> jax.Array:
        return self.evaluate(Target()).values

    def as_output(self) -> SplitKOutput:
        """Returns this for a kernel that can finish a matmul, but runs no epilogue."""
        return self.output if self.epilogue.is_empty else SplitKOutput.of(self.value)

    def gated(self, gate: Gate) -> "LazyArray":
        return LazyArray(self.as_output(), Epilogue(gate=gate))

    def scaled(self, factor: float) -> "LazyArray":
        return LazyArray(self.as_output(), Epilogue(factor=factor))

    def times(self, scalar: jax.Array) -> Activation:
        """Multiplies by a parameter of shape `[1]`, which is fused if this is a residual sum."""
        steps = self.epilogue
        if steps.residual is None or steps.stream_scale is not None or steps.norm is not None:
            return self.value * scalar[0]
        return LazyArray(self.output, replace(steps, stream_scale=scalar))

    def normed(self, norm: Norm) -> "LazyArray":
        x = self if self.epilogue.norm is None else LazyArray.of(self.value)
        return LazyArray(x.output, replace(x.epilogue, norm=norm), stream=x)

    def __add__(self, other: Any) -> Activation:
        """Fuses the sum if `other` is a matmul's output: as it is, scaled or normed."""
        if isinstance(other, LazyArray) and (self.shape, self.dtype) == (other.shape, other.dtype):
            output, steps = other.output, other.epilogue
            if replace(steps, factor=1).is_empty:
                return LazyArray(output, replace(steps, residual=self.value))
            if replace(steps, norm=None).is_empty:
                return LazyArray(output, Epilogue(post_norm=steps.norm, residual=self.value))
        return _on_value(operator.add)(self, other)

    __radd__ = __add__
    __mul__ = __rmul__ = _on_value(operator.mul)
    __sub__, __rsub__ = _on_value(operator.sub), _on_value(lambda x, y: y - x)
    __truediv__, __rtruediv__ = _on_value(operator.truediv), _on_value(lambda x, y: y / x)
    __pow__, __rpow__ = _on_value(operator.pow), _on_value(lambda x, y: y**x)
    __matmul__, __rmatmul__ = _on_value(operator.matmul), _on_value(lambda x, y: y @ x)
    __neg__, __abs__ = _on_value(operator.neg), _on_value(abs)
    __eq__, __ne__ = _on_value(operator.eq), _on_value(operator.ne)
    __lt__, __gt__ = _on_value(operator.lt), _on_value(operator.gt)
    __le__, __ge__ = _on_value(operator.le), _on_value(operator.ge)
    __getitem__, __iter__, __bool__ = _on_value(operator.getitem), _on_value(iter), _on_value(bool)
    __jax_array__ = _on_value(jnp.asarray)
    __array_ufunc__ = None  # so that a NumPy scalar on the left leaves the operation to this class

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.output.parts.shape[1:]
        return (*shape[:-2], shape[-1]) if self.epilogue.gate else shape

    @property
    def dtype(self) -> Any:
        return jnp.dtype(self.output.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        """An array's attributes, such as `reshape` and `astype`."""
        if name.startswith("_") or not hasattr(jax.Array, name):
            raise AttributeError(name)
        return getattr(self.value, name)

    def _remember(self, value: jax.Array) -> None:
        self.output, self.epilogue, self.stream = SplitKOutput.of(value), Epilogue(), None


# As a pytree it turns into its value, so `jit`, `vmap` and `tree.map` see an ordinary array.
jax.tree_util.register_pytree_node(
    LazyArray, lambda x: ([x.value], None), lambda _, values: values[0]
)
