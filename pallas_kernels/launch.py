"""Launches the Triton kernels that run in every layer.

On Hopper, XLA is handed the kernel's IR and compiles it like one of its own. It then is a plain
node of the step's CUDA graph, which the GPU starts while the kernel before it still runs
(dependent launch). Through jax-triton, which other GPUs use, it would be a graph of its own.

XLA's copy of Triton is not the installed one. It reads no cache hints from Triton 3.9, and cannot
convert between float16 and bfloat16 in one step. Nor does it fuse a multiply and an add by itself,
or take the quick `exp2` that flushes subnormal results.
"""

import re
from functools import cache
from typing import Any

import jax
import jax_triton
import numpy as np
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import mangle_type

from pallas_kernels.target import Target

XLA_CALL = "__gpu$xla.gpu.triton"
_INTEGER = re.compile(r", (%\w+): (i32|i64)\b")  # a parameter, which is never the first


def launch(kernel: Any, *arguments: Any, target: Target, **options: Any) -> Any:
    """Takes what `jax_triton.triton_call` does. Options in capitals are the kernel's constants.

    On Hopper, `max_registers` limits those of a thread, so that more programs fit at once.
    """
    call = _through_xla if target.is_hopper else _through_jax_triton
    return call(kernel, *arguments, target=target, **options)


def _through_jax_triton(
    kernel: Any, *arguments: Any, target: Target, max_registers: int = 0, **options: Any
) -> Any:
    return jax_triton.triton_call(*arguments, kernel=kernel, **target.triton_options, **options)


def _through_xla(
    kernel: Any,
    *arguments: Any,
    target: Target,
    name: str,
    out_type: Any,
    grid: tuple[int, ...],
    num_warps: int,
    num_stages: int = 1,
    max_registers: int = 0,
    **constants: Any,
) -> Any:
    outputs, structure = jax.tree.flatten(out_type)
    values = [*arguments, *outputs]
    operands = [value for value in arguments if hasattr(value, "dtype")]
    refs = {i: operand for i, operand in enumerate(operands) if isinstance(operand, jax.Ref)}
    last = (constants[parameter] for parameter in kernel.arg_names[len(values) :])
    text = _to_ir(kernel, (*map(_typed, values), *last), len(refs), target.compute_capability)
    if max_registers:
        text = text.replace(
            "module {", f"module attributes {{ttg.maxnreg = {max_registers} : i32}} {{", 1
        )
    results = jax.ffi.ffi_call(
        XLA_CALL,
        [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (*outputs, *refs.values())],
        input_output_aliases={i: len(outputs) + n for n, i in enumerate(refs)},
        vmap_method="sequential",
    )(
        *(operand[...] if i in refs else operand for i, operand in enumerate(operands)),
        name=name,
        ir=_bound(text, name, [value for value in arguments if isinstance(value, int)]),
        **{f"grid_{axis}": np.int32(n) for axis, n in zip("xyz", (*grid, 1, 1), strict=False)},
        num_warps=np.int32(num_warps),
        num_stages=np.int32(num_stages),
    )
    for ref, result in zip(refs.values(), results[len(outputs) :], strict=True):
        ref[...] = result
    return jax.tree.unflatten(structure, results[: len(outputs)])


class _Type(str):
    """The type of an argument that is not a constant, as Triton spells it."""


def _typed(value: Any) -> Any:
    if hasattr(value, "dtype"):
        return _Type(mangle_type(triton.MockTensor(value.dtype.name)))
    return _Type("i32" if value < 2**31 else "i64") if isinstance(value, int) else value


@cache
def _to_ir(kernel: Any, signature: tuple[Any, ...], num_refs: int, capability: int) -> str:
    """Compiles a kernel to Triton IR. XLA passes a `Ref` twice, again after the outputs."""
    types = tuple(str(v) if isinstance(v, _Type) else "constexpr" for v in signature)
    source = ASTSource(
        _entry,
        {"arguments": types, "aliases": ("*i8",) * num_refs, "KERNEL": "constexpr"},
        {(0, i): v for i, v in enumerate(signature) if types[i] == "constexpr"} | {(2,): kernel},
        {(0, i): [["tt.divisibility", 16]] for i, kind in enumerate(types) if "*" in kind},
    )
    gpu = GPUTarget("cuda", capability, 32)
    backend, context = make_backend(gpu), ir.context()
    options = backend.parse_options({"enable_fp_fusion": True})  # or Triton 3.9 warns
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(options)
    module = source.make_ir(gpu, options, functions, backend.get_module_map(), context)
    return backend.make_ttir(module, {}, options, capability).str_nodebug()


def _bound(text: str, name: str, integers: list[int]) -> str:
    """XLA passes only addresses, so integer parameters become constants. Doing that here spares
    Triton from writing the IR anew for every token bucket."""
    before, header, body = re.split(r"(tt\.func public @_entry\(.*\n)", text)
    found = zip(_INTEGER.findall(header), integers, strict=True)
    constants = "".join(f"{it} = arith.constant {n} : {kind}\n" for (it, kind), n in found)
    return before + _INTEGER.sub("", header).replace("_entry", name) + constants + body


@triton.jit
def _entry(arguments: tl.tuple, aliases: tl.tuple, KERNEL: tl.constexpr) -> None:
    """XLA puts a wait for the kernel before at the start of each. So the next may start at once."""
    release: tl.constexpr = "griddepcontrol.launch_dependents; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(release, "=r", [], tl.int32, is_pure=False, pack=1)
    KERNEL(*arguments)
