"""The rules by which a weight's scales follow from its blocks.

One pass finds how far each block reaches, and the rest is arithmetic on that much smaller tensor. The roundings are
those of compressed-tensors, whose scales these therefore equal.
"""

from math import prod
from typing import NamedTuple

from quantwire_kernels.plan import MIN_SCALE, Buffer, Number, Primitive
from quantwire_kernels.planning.builder import PlanBuilder
from quantwire_kernels.planning.fusion import Operand, Pending, block_counts
from quantwire_kernels.planning.traced import Traced
from quantwire_protocol.dtypes import BITS, LIMITS
from quantwire_protocol.tensor import Blocks

_LEAST_SCALE = {"float16": 2.0**-24, "bfloat16": MIN_SCALE, "float32": MIN_SCALE}
_E2M1_NEXT_POWER = 3.5
"""A peak of 7 scales would round to 8, which float4_e2m1fn lacks, so it takes the next power of two."""


class Reach(NamedTuple):
    """Each block's least value and its greatest, counting zero among them."""

    builder: PlanBuilder
    below: Buffer
    above: Buffer

    def start(self, buffer: Buffer) -> Traced:
        return Traced(self.builder, buffer, (buffer.length,))

    def peak(self) -> Traced:
        peak = self.start(self.below)
        peak.apply(Primitive.MUL, -1)
        peak.apply(Primitive.MAXIMUM, _each(self.above))
        return peak


def _each(buffer: Buffer) -> Operand:
    return Operand(buffer, (1,))


def _rounded(scales: Traced, dtype: str) -> Buffer:
    """In float32, as kernels take them."""
    scales.cast(dtype)
    scales.cast("float32")
    scales.store(buffer := scales.builder.allocate("float32", scales.size))
    return buffer


def reach_of(x: Traced, blocks: Blocks) -> Reach:
    count = prod(block_counts(x.shape, blocks))
    below, above = (x.builder.allocate("float32", count) for _ in range(2))
    merged, blocks = x.merged_rows(blocks)
    merged.emit(Pending(Primitive.EXTENT, (Operand(below, blocks), Operand(above, blocks))))
    merged.store(None)
    return Reach(x.builder, below, above)


def by_peak(reach: Reach, element: str, dtype: str) -> Buffer:
    least, most = LIMITS[element]
    scales = reach.peak()
    scales.apply(Primitive.DIV, (most - least) / 2)
    scales.apply(Primitive.MAXIMUM, _LEAST_SCALE[dtype])
    return _rounded(scales, dtype)


def by_signed_peak(reach: Reach, element: str, dtype: str) -> Buffer:
    """The extreme, whichever its sign, takes the one code that has no opposite."""
    signs = reach.start(reach.below)
    signs.apply(Primitive.MUL, -1)
    signs.apply(Primitive.SUB, _each(reach.above))
    scales = reach.peak()
    scales.apply(Primitive.DIV, 1 << (BITS[element] - 1))
    scales.apply(Primitive.MAXIMUM, _LEAST_SCALE[dtype])
    scales.apply(Primitive.COPYSIGN, _each(_rounded(signs, "float32")))
    return _rounded(scales, dtype)


def by_range(reach: Reach, element: str, dtype: str, zero_points: Buffer) -> Buffer:
    """It also fills `zero_points`, for an unsigned element."""
    spans = reach.start(reach.above)
    spans.apply(Primitive.SUB, _each(reach.below))
    spans.cast(dtype)
    spans.apply(Primitive.DIV, LIMITS[element][1])
    spans.apply(Primitive.MAXIMUM, _LEAST_SCALE[dtype])
    scales, half = _rounded(spans, dtype), 1 << (BITS[element] - 1)
    zeros = reach.start(reach.below)
    zeros.apply(Primitive.DIV, _each(scales))
    zeros.cast(dtype)
    zeros.apply(Primitive.MUL, -1)
    zeros.apply(Primitive.SUB, half)
    zeros.cast(dtype)
    zeros.cast(element.removeprefix("u"))
    zeros.apply(Primitive.ADD, half)
    zeros.store(zero_points._replace(length=zeros.size))
    return scales


def by_power_of_two(reach: Reach) -> Buffer:
    scales = reach.peak()
    scales.apply(Primitive.DIV, _E2M1_NEXT_POWER)
    return _rounded(scales, "float8_e8m0fnu")


def by_search(x: Traced, blocks: Blocks, global_scale: Number) -> Buffer:
    scales = x.builder.allocate("float32", prod(block_counts(x.shape, blocks)))
    scaled = x.reshaped(x.shape)
    scaled.apply(Primitive.MUL, global_scale)
    scaled.emit(Pending(Primitive.SEARCH, (Operand(scales, blocks),)))
    scaled.store(None)
    return scales
