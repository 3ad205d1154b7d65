"""Sums and extents over a tile of shape [rows, blocks, columns], and the factors that follow from them."""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from quantwire_kernels import plan
from quantwire_kernels.backends.gpu.casts import as_bits, as_float, rint

_SHRINK, _GROW = tl.constexpr(plan.SHRINK), tl.constexpr(plan.GROW)
_VANISHING_SQUARES, _GROWABLE_MEAN = tl.constexpr(plan.VANISHING_SQUARES), tl.constexpr(plan.GROWABLE_MEAN)
_MIN_SCALE = tl.constexpr(plan.MIN_SCALE)
_MAX = tl.constexpr(float(np.finfo(np.float32).max))


class Moments(NamedTuple):
    pivot: tl.tensor
    rest: tl.tensor
    """The mean's distance from the pivot."""
    squares: tl.tensor
    """Their sum, about the mean."""


class Extent(NamedTuple):
    """How far each block reaches from zero, as bits: so infinity and NaN order past all numbers."""

    below: tl.tensor
    above: tl.tensor


class Fitted(NamedTuple):
    scale: tl.tensor
    zero_point: tl.tensor


@triton.jit
def _row_sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def moments(values: tl.tensor, live: tl.tensor, count: tl.tensor, NORM: tl.constexpr) -> Moments:
    """`values` must be zero where it is not live."""
    pivot = tl.zeros([values.shape[0], 1, 1], tl.float32)
    rest = pivot
    total = pivot
    if NORM == "center":
        # A float32 mean is too coarse to subtract once: what it misses is found and subtracted in turn.
        pivot = tl.div_rn(_row_sum(values), count)
        values = tl.where(live, values - pivot, 0.0)
        total = _row_sum(values)
        rest = tl.div_rn(total, count)
    return Moments(pivot, rest, tl.abs(_row_sum(values * values) - total * rest))


@triton.jit
def merge_moments(before: Moments, counted: tl.tensor, more: Moments, count: tl.tensor) -> Moments:
    """Chan's update. The first part's pivot stays."""
    pivot = tl.where(counted == 0, more.pivot, before.pivot)
    gap = more.pivot - pivot + more.rest - before.rest
    weighted = gap * tl.div_rn(count, counted + count)
    return Moments(pivot, before.rest + weighted, before.squares + more.squares + gap * counted * weighted)


@triton.jit
def safe_scale(sums: Moments, epsilon: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    """1, unless a row's squares overflow or vanish."""
    floor = epsilon * epsilon if NORM == "l2" else epsilon
    vanishes = (sums.squares + floor < _VANISHING_SQUARES) & (tl.abs(sums.pivot) < _GROWABLE_MEAN)
    return tl.where(sums.squares <= _MAX, tl.where(vanishes, _GROW, 1.0), _SHRINK)


@triton.jit
def norm_factor(
    squares: tl.tensor, count: tl.tensor, epsilon: tl.tensor, scale: tl.tensor, NORM: tl.constexpr
) -> tl.tensor:
    """What a row is divided by (l2) or multiplied by (the others). Zeros stay zeros, even without an epsilon."""
    if NORM == "l2":
        length = tl.sqrt_rn(squares)
        factor = tl.where(length < epsilon * scale, epsilon * scale, tl.where(length == 0, 1.0, length))
    else:
        factor = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(squares, count) + epsilon * scale * scale))
        factor = tl.where(factor > _MAX, _MAX, factor)
    return factor


@triton.jit
def extents(values: tl.tensor, SYMMETRIC: tl.constexpr) -> Extent:
    bits = as_bits(values)
    if SYMMETRIC:
        above = tl.max(bits & 0x7FFFFFFF, 2, keep_dims=True)
        below = tl.zeros_like(above)
    else:
        above = tl.maximum(tl.max(bits, 2, keep_dims=True), 0)
        below = tl.maximum(tl.max(bits ^ -0x80000000, 2, keep_dims=True), 0)
    return Extent(below, above)


@triton.jit
def fit(extent: Extent, FORMAT: tl.constexpr, SYMMETRIC: tl.constexpr) -> Fitted:
    below, above = as_float(extent.below), as_float(extent.above)
    span = above + below
    if SYMMETRIC:
        scale = tl.div_rn(span, FORMAT.most)
    else:
        LEVELS: tl.constexpr = FORMAT.most - FORMAT.least
        scale = tl.where(span > _MAX, tl.div_rn(above, LEVELS) + tl.div_rn(below, LEVELS), tl.div_rn(span, LEVELS))
    finite = (below <= _MAX) & (above <= _MAX)
    scale = tl.where(finite, tl.where(span == 0, 1.0, tl.maximum(scale, _MIN_SCALE)), float("nan"))
    zero_point = rint(tl.minimum(tl.div_rn(below, scale) + FORMAT.least, FORMAT.most))
    return Fitted(scale, tl.where(finite, zero_point, float("nan")))
