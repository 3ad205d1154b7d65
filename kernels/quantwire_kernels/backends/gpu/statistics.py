"""Sums and ranges over a tile of shape [rows, blocks, columns], and the factors that follow from them."""

import numpy as np
import triton
import triton.language as tl

from quantwire_kernels import plan
from quantwire_kernels.backends.gpu.casts import as_bits, as_float, rint

SHRINK = tl.constexpr(plan.SHRINK)
_MIN_SCALE = tl.constexpr(plan.MIN_SCALE)
_MAX = tl.constexpr(float(np.finfo(np.float32).max))


@triton.jit
def _row_sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def moments(values: tl.tensor, live: tl.tensor, count: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """For each row: a pivot, the mean's distance from it, and the sum of squares about the mean.

    `values` must be zero where it is not live.
    """
    pivot = tl.zeros([values.shape[0], 1, 1], tl.float32)
    rest = pivot
    total = pivot
    if KIND == "center":
        # A float32 mean is too coarse to subtract once: what it misses is found and subtracted in turn.
        pivot = tl.div_rn(_row_sum(values), count)
        values = tl.where(live, values - pivot, 0.0)
        total = _row_sum(values)
        rest = tl.div_rn(total, count)
    return pivot, rest, tl.abs(_row_sum(values * values) - total * rest)


@triton.jit
def merge_moments(before: tl.tuple, counted: tl.tensor, more: tl.tuple, count: tl.tensor) -> tl.tuple:
    """Chan's update. The first part's pivot stays."""
    pivot = tl.where(counted == 0, more[0], before[0])
    gap = more[0] - pivot + more[1] - before[1]
    weighted = gap * tl.div_rn(count, counted + count)
    return pivot, before[1] + weighted, before[2] + more[2] + gap * counted * weighted


@triton.jit
def overflowed(squares: tl.tensor) -> tl.tensor:
    return ~(squares <= _MAX)


@triton.jit
def norm_factor(
    squares: tl.tensor, count: tl.tensor, epsilon: tl.tensor, shrink: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    """What a row is divided by (l2) or multiplied by (the others)."""
    if KIND == "l2":
        length = tl.sqrt_rn(squares)
        factor = tl.where(length < epsilon * shrink, epsilon * shrink, length)
    else:
        factor = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(squares, count) + tl.where(shrink == 1, epsilon, _MIN_SCALE)))
    return factor


@triton.jit
def extents(values: tl.tensor, SYMMETRIC: tl.constexpr) -> tl.tuple:
    """How far each block reaches below and above zero, as bits: so infinity and NaN order past all numbers."""
    bits = as_bits(values)
    if SYMMETRIC:
        above = tl.max(bits & 0x7FFFFFFF, 2, keep_dims=True)
        below = tl.zeros_like(above)
    else:
        above = tl.maximum(tl.max(bits, 2, keep_dims=True), 0)
        below = tl.maximum(tl.max(bits ^ -0x80000000, 2, keep_dims=True), 0)
    return below, above


@triton.jit
def fit(extent: tl.tuple, FORMAT: tl.constexpr, SYMMETRIC: tl.constexpr) -> tl.tuple:
    """Each block's scale and zero point."""
    below, above = as_float(extent[0]), as_float(extent[1])
    span = above + below
    if SYMMETRIC:
        scale = tl.div_rn(span, FORMAT.most)
    else:
        LEVELS: tl.constexpr = FORMAT.most - FORMAT.least
        scale = tl.where(span > _MAX, tl.div_rn(above, LEVELS) + tl.div_rn(below, LEVELS), tl.div_rn(span, LEVELS))
    finite = (below <= _MAX) & (above <= _MAX)
    scale = tl.where(finite, tl.where(span == 0, 1.0, tl.maximum(scale, _MIN_SCALE)), float("nan"))
    zero_point = rint(tl.minimum(tl.div_rn(below, scale) + FORMAT.least, FORMAT.most))
    return scale, tl.where(finite, zero_point, float("nan"))
