"""Between float32 and each stored type.

Where the hardware has no conversion, integer arithmetic does it: sm_80 has none for fp8, and Triton's
interpreter rounds neither bfloat16 nor fp8 correctly.
"""

from functools import cache

import triton
import triton.language as tl

from quantwire_protocol.dtypes import BITS, INTEGERS, LIMITS

# Adding this leaves a small float's nearest integer, ties to even, in the low bits.
_INTEGER_MAGIC = tl.constexpr(1.5 * 2**23)


# Four floats to four saturated bytes, ties to even and NaN to zero.
_PACK_BYTES = """{{
.reg .s32 a, b, c, d, high;
cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;
cvt.pack.sat.{0}.s32.b32 high, d, c, 0; cvt.pack.sat.{0}.s32.b32 $0, b, a, high;
}}"""
# For each type that a GPU converts in hardware: the first compute capability that does, and Triton's name for it.
_HARDWARE = {
    "bfloat16": (80, tl.bfloat16),
    "float8_e4m3fn": (90, tl.float8e4nv),
    "float8_e5m2": (90, tl.float8e5),
}


class Format:
    """What a kernel needs to know about a dtype, at compile time. The interpreter's capability is 0."""

    def __init__(self, dtype: str, capability: int) -> None:
        self.name = dtype
        self.is_packed = BITS[dtype] == 4
        self.is_integer = dtype in INTEGERS
        self.least, self.most = (float(limit) for limit in LIMITS[dtype])
        since, native = _HARDWARE.get(dtype, (0, getattr(tl, dtype, None)))
        self.is_native = native is not None and capability >= since
        self.storage = native if self.is_native else tl.uint16 if BITS[dtype] == 16 else tl.uint8
        self.assembly = (
            _PACK_BYTES.format({"int8": "s8", "uint8": "u8"}[dtype]) if capability and "int8" in dtype else ""
        )

    def __repr__(self) -> str:
        return f"{self.name}/{self.is_native}/{self.assembly}"


format_of = cache(Format)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def as_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def rint(values: tl.tensor) -> tl.tensor:
    """Exact below 2**22, and in order above, where every quantized type has long since saturated."""
    return values + _INTEGER_MAGIC - _INTEGER_MAGIC


@triton.jit
def _from_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Its fields, moved into a float16, are its value over 256, subnormals included."""
    half = (codes.to(tl.int8).to(tl.int32) << 7) & 0xBF80
    return _from_half(tl.where((half & 0x3F80) == 0x3F80, half | 0x7E00, half)) * 256.0


@triton.jit
def from_e2m1(codes: tl.tensor) -> tl.tensor:
    return _from_half((codes.to(tl.int32) << 28 >> 19) & 0x8E00) * 16384.0


@triton.jit
def widen(stored: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """A 4-bit value is in the low half of its byte."""
    if FORMAT.is_native:
        values = stored.to(tl.float32)
    elif FORMAT.name == "bfloat16":
        values = as_float(stored.to(tl.int32) << 16)
    elif FORMAT.name == "float8_e5m2":
        values = _from_half(stored.to(tl.int32) << 8)
    elif FORMAT.name == "float8_e4m3fn":
        values = from_e4m3(stored)
    elif FORMAT.name == "float4_e2m1fn":
        values = from_e2m1(stored)
    elif FORMAT.name == "float8_e8m0fnu":
        values = as_float(tl.where(stored == 255, 0x7FC00000, tl.maximum(stored.to(tl.int32) << 23, 0x400000)))
    elif FORMAT.name == "int4":
        values = as_float(stored.to(tl.int32) ^ 0x4B400008) - (_INTEGER_MAGIC + 8)
    else:
        values = as_float(stored.to(tl.int32) | 0x4B400000) - _INTEGER_MAGIC
    return values


@triton.jit
def _minifloat_code(
    values: tl.tensor, MANTISSA: tl.constexpr, LEAST_EXPONENT: tl.constexpr, MOST: tl.constexpr
) -> tl.tensor:
    """The code of the saturated magnitude. Adding a power of two makes the hardware round at the last kept bit."""
    size = tl.minimum(tl.abs(values), MOST)
    exponent = tl.maximum(as_bits(size) & 0x7F800000, (127 + LEAST_EXPONENT) << 23)
    magic = exponent + ((23 - MANTISSA) << 23)
    steps = as_bits(size + as_float(magic)) - magic
    return steps + (exponent >> (23 - MANTISSA)) - ((127 + LEAST_EXPONENT) << MANTISSA)


@triton.jit
def to_e4m3(values: tl.tensor) -> tl.tensor:
    return tl.where(values != values, 0x7F, _minifloat_code(values, 3, -6, 448.0)) | (as_bits(values) >> 24) & 0x80


@triton.jit
def to_e2m1(values: tl.tensor) -> tl.tensor:
    return tl.where(values != values, 0, _minifloat_code(values, 1, 0, 6.0) | (as_bits(values) >> 28) & 8)


@triton.jit
def narrow(values: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    bits = as_bits(values)
    is_nan = values != values
    if FORMAT.assembly != "":
        stored = tl.inline_asm_elementwise(FORMAT.assembly, "=r,r,r,r,r", [values], FORMAT.storage.value, True, 4)
    elif FORMAT.is_native and not FORMAT.is_integer:
        stored = values
    elif FORMAT.name == "bfloat16":
        stored = tl.where(is_nan, bits | 0x400000, bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
    elif FORMAT.name == "float8_e4m3fn":
        stored = to_e4m3(values)
    elif FORMAT.name == "float8_e5m2":
        stored = tl.where(is_nan, 0x7E, _minifloat_code(values, 2, -14, FORMAT.most)) | (bits >> 24) & 0x80
    elif FORMAT.name == "float8_e8m0fnu":
        stored = bits >> 23
    elif FORMAT.name == "float4_e2m1fn":
        stored = to_e2m1(values)
    else:
        clamped = tl.minimum(tl.maximum(tl.where(is_nan, 0.0, values), FORMAT.least), FORMAT.most)
        stored = as_bits(clamped + _INTEGER_MAGIC)
        if FORMAT.is_packed:
            stored &= 15
    return stored.to(FORMAT.storage)
