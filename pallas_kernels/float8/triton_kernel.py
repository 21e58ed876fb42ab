"""Dequantises FP8 within a Triton kernel."""

import triton
import triton.language as tl


@triton.jit
def dequantize(bits: tl.tensor, HAS_FP8: tl.constexpr) -> tl.tensor:
    """Converts FP8's bits from uint8 to float16, exactly."""
    if HAS_FP8:
        wide = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # the same fields make a float16 that is 256 times too small, subnormals included
        sign, rest = (bits & 0x80).to(tl.uint16) << 8, (bits & 0x7F).to(tl.uint16) << 7
        rest = tl.where(rest == 0x3F80, 0x7E00, rest).to(tl.uint16)  # NaN
        wide = ((sign | rest).to(tl.float16, bitcast=True) * 256).to(tl.float16)
    return wide


@triton.jit
def dequantize_word(word: tl.tensor, USE_PTX: tl.constexpr) -> tl.tuple:
    """Converts a uint32 to four float32, in pairs. Triton would convert the bytes singly."""
    if USE_PTX:
        convert: tl.constexpr = """{
            .reg .b16 a, b, c, d;
            .reg .b32 low, high;
            mov.b32 {a, b}, $4;
            cvt.rn.f16x2.e4m3x2 low, a; cvt.rn.f16x2.e4m3x2 high, b;
            mov.b32 {a, b}, low; mov.b32 {c, d}, high;
            cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d;
        }"""
        values = tl.inline_asm_elementwise(
            convert, "=f,=f,=f,=f,r", [word], (tl.float32,) * 4, is_pure=True, pack=1
        )
    else:
        values = ()
        for i in tl.static_range(4):
            values += (dequantize((word >> 8 * i).to(tl.uint8), True).to(tl.float32),)
    return values
