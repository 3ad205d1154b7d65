"""Norms and extents of float32 rows. A row is summed in one fixed order, wherever it lies and whoever runs it."""

from enum import IntEnum, auto
from typing import Any

import numpy as np

from quantwire_kernels.backends.cpu.simd import (
    bits_as,
    compiled,
    fold_max,
    fold_sum,
    inlined,
    lane_numbers,
    load,
    load_where,
    magnitude,
    maximum,
    minimum,
    pointer,
    prefetch,
    rint,
    splat,
    store,
    store_where,
    where,
)
from quantwire_kernels.plan import GROW, GROWABLE_MEAN, MIN_SCALE, SHRINK, VANISHING_SQUARES

LONG, SHORT = 64, 16  # Four vectors in flight hide the latency of an add; a row's end goes one at a time.
_CHUNK = 4096  # Sums move to float64 this often, so that the error does not grow with the width.
_MAX = float(np.finfo(np.float32).max)
_ZERO = np.float32(0)


class Reduction(IntEnum):
    NONE = 0
    CENTER = auto()
    RMS = auto()
    L2 = auto()
    FIT = auto()
    EXTENT = auto()
    SEARCH = auto()
    COLUMN_BOUNDS = auto()


@inlined
def _sums(row: int, width: int, pivot: Any) -> tuple[float, float]:
    """The sum and the sum of squares of `row - pivot`."""
    total = squares = 0.0
    for start in range(0, width, _CHUNK):
        stop = min(start + _CHUNK, width)
        first, second = splat(_ZERO, SHORT), splat(_ZERO, SHORT)
        if stop - start >= LONG:
            long_first, long_second = splat(_ZERO, LONG), splat(_ZERO, LONG)
            while stop - start >= LONG:
                long = load(row + 4 * start, np.float32, LONG) - pivot
                long_first, long_second = long_first + long, long_second + long * long
                start += LONG
            first, second = fold_sum(long_first, SHORT), fold_sum(long_second, SHORT)
        while start < stop:
            short = load_where(lane_numbers(SHORT) < stop - start, row + 4 * start, splat(pivot, SHORT)) - pivot
            first, second = first + short, second + short * short
            start += SHORT
        total += fold_sum(first, 1)
        squares += fold_sum(second, 1)
    return total, squares


@inlined
def _moments(kind: int, row: int, width: int, first: Any) -> tuple[Any, float, float]:
    """A float32 pivot, the mean's distance from it, and the mean square about the mean."""
    share = 1 / width
    if kind != Reduction.CENTER:
        return _ZERO, 0.0, _sums(row, width, _ZERO)[1] * share
    # Start from the mean of a few elements, which for a constant row is exact.
    few = min(width, LONG)
    pivot = np.float32(first + _sums(row, few, first)[0] * (1 / few))
    total, squares = _sums(row, width, pivot)
    if (total * share) ** 2 * 4 > squares * share:  # Too far off: the variance would lose bits.
        pivot = np.float32(pivot + total * share)
        total, squares = _sums(row, width, pivot)
    return pivot, total * share, max(squares * share - (total * share) ** 2, 0.0)


@inlined
def _rescale(row: int, target: int, width: int, pivot: Any, rest: Any, by: Any, divide: bool) -> None:
    done = 0
    while width - done >= LONG:
        long = load(row + 4 * done, np.float32, LONG) - pivot - rest
        store(target + 4 * done, long / by if divide else long * by)
        done += LONG
    while done < width:
        mask = lane_numbers(SHORT) < width - done
        short = load_where(mask, row + 4 * done, splat(pivot, SHORT)) - pivot - rest
        store_where(mask, target + 4 * done, short / by if divide else short * by)
        done += SHORT


@compiled
def normalize(
    kind: int, source: int, target: int, rows: int, width: int, epsilon: float, stats: Any, numbers: int
) -> None:
    """Writes normalised rows to `target`, which may be `source`. `stats` gets each row's mean and variance.

    Given a place for `numbers`, it leaves there what the machine needs to finish the one row from `source`.
    """
    floor = epsilon * epsilon if kind == Reduction.L2 else epsilon
    for index in range(rows):
        row, out = source + 4 * index * width, target + 4 * index * width
        scale = 1.0
        while True:
            first = fold_sum(load_where(lane_numbers(SHORT) < 1, row, splat(_ZERO, SHORT)), 1)
            pivot, rest, variance = _moments(kind, row, width, first)
            vanishes = variance * width + floor < VANISHING_SQUARES and abs(pivot) < GROWABLE_MEAN
            if scale != 1 or (variance < np.inf and not vanishes):
                break
            scale = GROW if vanishes else SHRINK
            _rescale(row, out, width, _ZERO, _ZERO, np.float32(scale), False)
            row = out
        # A row of zeros stays one, even without an epsilon.
        if kind == Reduction.L2:
            by = max(np.sqrt(variance * width), epsilon * scale)
            by = 1.0 if by == 0 else by
        else:
            by = 1 / np.sqrt(variance + epsilon * scale * scale)
            by = _MAX if by > _MAX else by
        if numbers:
            left = pointer(numbers, np.float32)
            left[0], left[1], left[2], left[3] = 1.0 if source == target else scale, pivot, rest, by
        else:
            _rescale(row, out, width, pivot, np.float32(rest), np.float32(by), kind == Reduction.L2)
        unscale = 1.0 if scale == 1 else 1 / scale
        stats[0, index] = (pivot + rest) * unscale
        stats[1, index] = variance * unscale * unscale


@inlined
def _extent(start: int, length: int, symmetric: bool) -> tuple[Any, Any]:
    """The bits of the least and the greatest value. As integers, infinity and NaN order past all numbers."""
    low, high = splat(np.uint32(0x80000000), SHORT), splat(np.int32(0), SHORT)
    keep = 0x7FFFFFFF if symmetric else -1
    done = 0
    if length >= LONG:
        long_low, long_high = splat(np.uint32(0x80000000), LONG), splat(np.int32(0), LONG)
        while length - done >= LONG:
            long = load(start + 4 * done, np.int32, LONG)
            for line in range(0, 4 * LONG, 64):
                prefetch(start + 4 * done + 8192 + line)
            long_low, long_high = maximum(long_low, bits_as(long, np.uint32)), maximum(long_high, long & keep)
            done += LONG
        low, high = fold_max(long_low, SHORT), fold_max(long_high, SHORT)
    while done < length:
        short = load_where(lane_numbers(SHORT) < length - done, start + 4 * done, splat(np.int32(0), SHORT))
        low, high = maximum(low, bits_as(short, np.uint32)), maximum(high, short & keep)
        done += SHORT
    return np.uint32(0) if symmetric else fold_max(low, 1), np.uint32(fold_max(high, 1))


@compiled
def extents(source: int, rows: int, width: int, block: int, symmetric: bool, bits: Any) -> None:
    """Fills `bits` with each block's least value (0 if symmetric) and its greatest."""
    count = 0
    for row in range(rows):
        start = 0
        while start < width:
            at = source + 4 * (row * width + start)
            bits[0, count], bits[1, count] = _extent(at, min(block, width - start), symmetric)
            count += 1
            start += block


@compiled
def fit(lows: int, highs: int, count: int, least: Any, most: Any) -> None:
    """Overwrites each low with a scale and each high with a zero point. A symmetric fit has `least` 0."""
    levels = most - least
    for at in range(0, 4 * count, 4 * SHORT):
        low, high = load(lows + at, np.float32, SHORT), load(highs + at, np.float32, SHORT)
        span = high - low
        scale = where(span == np.inf, high / levels - low / levels, span / levels)
        scale = where(span == 0, 1, minimum(maximum(scale, MIN_SCALE), _MAX))
        scale = where((magnitude(low) < np.inf) & (high < np.inf), scale, np.nan)
        zero_point = splat(least, SHORT) - low / scale
        store(lows + at, scale)
        store(highs + at, where(zero_point != zero_point, np.nan, rint(minimum(zero_point, most))))
