"""Runs the Triton kernels under Triton's interpreter, through the real launch code.

The interpreter is chosen when Triton is imported, so this is a program of its own:
`python -m tests.pallas_kernels.interpreter OUTPUT.npz` saves each case's result.
"""

import os
import sys

os.environ["TRITON_INTERPRET"] = "1"

import jax
import jax_triton
import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from pallas_kernels.target import Target
from tests.pallas_kernels.attention_cases import CASES, Inputs


def pointer(array):
    kind = tl.pointer_type({"float32": tl.float32, "int32": tl.int32}[array.dtype.name])
    return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)


def interpreted_call(*arguments, kernel, out_type, grid, **options):
    shapes, structure = jax.tree.flatten(out_type)
    constants = {name: value for name, value in options.items() if name.isupper()}
    is_array = [not isinstance(argument, int) for argument in arguments]

    def run(*arrays):
        arrays = iter(arrays)
        values = [
            np.array(next(arrays)) if a else v for v, a in zip(arguments, is_array, strict=True)
        ]
        outputs = [np.full(shape.shape, np.nan, shape.dtype) for shape in shapes]
        passed = [v if isinstance(v, int) else pointer(v) for v in values + outputs]
        kernel[grid](*passed, **constants)
        return outputs

    arrays = [argument for argument in arguments if not isinstance(argument, int)]
    return structure.unflatten(jax.pure_callback(run, shapes, *arrays))


if __name__ == "__main__":
    jax_triton.triton_call = interpreted_call
    results = {name: Inputs(c).run(Target(90, c.multiprocessors)) for name, c in CASES.items()}
    np.savez(sys.argv[1], **results)
