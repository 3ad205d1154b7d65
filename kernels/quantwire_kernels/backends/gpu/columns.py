"""Each column's least and greatest value over a band of rows. A program goes down one band, a tile at a time."""

import triton
import triton.language as tl

from quantwire_kernels.backends.gpu.casts import as_bits, as_float
from quantwire_kernels.backends.gpu.memory import (
    BAND_PERIOD,
    BAND_ROWS,
    CHUNKS,
    WIDTH,
    Launch,
    load_source,
    pointer,
    tile_at,
    word,
)

GREATEST_KEY = tl.constexpr(0x7FFFFFFF)


@triton.jit
def keys(bits: tl.tensor) -> tl.tensor:
    """Integers that order as the floats do, with NaN beyond the infinity of its sign. Its own inverse."""
    return bits ^ ((bits >> 31) & GREATEST_KEY)


@triton.jit
def column_bounds(program: tl.tensor, launch: Launch, V: tl.constexpr, PAIRS: tl.constexpr) -> None:
    band, start = program // word(launch, CHUNKS), program % word(launch, CHUNKS) * V.columns
    height, period = word(launch, BAND_ROWS), word(launch, BAND_PERIOD)
    per_period = (period + height - 1) // height
    period_start = band // per_period * period
    top = period_start + band % per_period * height
    bottom = tl.minimum(top + height, period_start + period)
    block = tl.zeros([1, 1, 1], tl.int64)
    lows = tl.full([V.rows, 1, V.columns], GREATEST_KEY, tl.int32)
    highs = ~lows
    while top < bottom:
        rows = tl.minimum(top + tl.arange(0, V.rows)[:, None, None], bottom - 1)  # The last row may repeat.
        ordered = keys(as_bits(load_source(launch, tile_at(launch, rows, block, start, V), V, "")))
        lows, highs = tl.minimum(lows, ordered), tl.maximum(highs, ordered)
        top += V.rows
    low, high = as_float(keys(tl.min(lows, 0))), as_float(keys(tl.max(highs, 0)))
    spoiled = (low != low) | (high != high)
    width, column = word(launch, WIDTH) * V.align, start + tl.arange(0, V.columns)[None, :]
    at = pointer(launch, PAIRS.address, PAIRS.format) + 2 * (band * width + column)
    tl.store(at, tl.where(spoiled, float("nan"), low), column < width)
    tl.store(at + tl.full([1, 1], 1, tl.int64), tl.where(spoiled, float("nan"), high), column < width)
