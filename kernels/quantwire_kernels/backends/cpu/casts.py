"""Between float32 vectors and the bits of the types that the CPU has no instruction for."""

from typing import Any

import numpy as np

from quantwire_kernels.backends.cpu.simd import bits_as, convert, from_half, inlined, magnitude, maximum, minimum, where

# Adding this leaves a small float's nearest integer, ties to even, in the low bits.
_INTEGER_MAGIC = 1.5 * 2**23


@inlined
def from_bfloat16(codes: Any) -> Any:
    return bits_as(convert(codes, np.uint32) << 16, np.float32)


@inlined
def to_bfloat16(values: Any) -> Any:
    bits = bits_as(values, np.uint32)
    rounded = where(values != values, bits | 0x400000, bits + ((bits >> 16) & 1) + 0x7FFF)
    return convert(rounded >> 16, np.uint16)


@inlined
def from_e5m2(codes: Any) -> Any:
    return from_half(convert(codes, np.uint16) << 8)


@inlined
def from_e4m3(codes: Any) -> Any:
    """Its fields, moved into a float16, are its value over 256, subnormals included."""
    halves = (convert(bits_as(codes, np.int8), np.int16) << 7) & -0x4080
    return from_half(where((halves & 0x3F80) == 0x3F80, halves | 0x7E00, halves)) * 256


@inlined
def from_e8m0(codes: Any) -> Any:
    bits = maximum(convert(codes, np.uint32) << 23, 0x400000)
    return where(bits == 0x7F800000, np.nan, bits_as(bits, np.float32))


@inlined
def from_e2m1(nibbles: Any) -> Any:
    return from_half(((convert(nibbles, np.int16) << 12) >> 3) & -0x7200) * 16384


@inlined
def _exponent(size: Any, least_exponent: int) -> Any:
    return maximum(bits_as(size, np.int32) & 0x7F800000, (127 + least_exponent) << 23)


@inlined
def nearest_e2m1(sizes: Any) -> Any:
    """As `from_e2m1(to_e2m1(sizes))`, for magnitudes."""
    sizes = minimum(sizes, 6.0)
    magic = bits_as(_exponent(sizes, 0) + (22 << 23), np.float32)
    return sizes + magic - magic


@inlined
def _minifloat_code(values: Any, mantissa: int, least_exponent: int, most: float) -> Any:
    """The code of the saturated magnitude. Adding a power of two makes the hardware round at the last kept bit."""
    size = minimum(magnitude(values), most)
    exponent = _exponent(size, least_exponent)
    magic = exponent + ((23 - mantissa) << 23)
    steps = bits_as(size + bits_as(magic, np.float32), np.int32) - magic
    return steps + ((exponent >> (23 - mantissa)) - ((127 + least_exponent) << mantissa))


@inlined
def to_float8(values: Any, mantissa: int, least_exponent: int, most: float, nan_code: int) -> Any:
    code = where(values != values, nan_code, _minifloat_code(values, mantissa, least_exponent, most))
    return convert(code | ((bits_as(values, np.int32) >> 24) & 0x80), np.uint8)


@inlined
def to_e4m3(values: Any) -> Any:
    return to_float8(values, 3, -6, 448.0, 0x7F)


@inlined
def to_e2m1(values: Any) -> Any:
    code = _minifloat_code(values, 1, 0, 6.0) | ((bits_as(values, np.int32) >> 28) & 8)
    return where(values != values, 0, code)


@inlined
def to_integer(values: Any, least: float, most: float) -> Any:
    """Saturated and rounded; only the low 16 bits of each lane count."""
    clamped = minimum(maximum(where(values != values, 0, values), least), most)
    return bits_as(clamped + _INTEGER_MAGIC, np.int32)


@inlined
def unpack(packed: Any) -> Any:
    pairs = convert(packed, np.uint16)
    return bits_as((pairs | (pairs << 4)) & 0x0F0F, np.int8)


@inlined
def pack(codes: Any) -> Any:
    pairs = bits_as(convert(codes, np.uint8), np.uint16) & 0x0F0F
    return convert(pairs | (pairs >> 4), np.uint8)
