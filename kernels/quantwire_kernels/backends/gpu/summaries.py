"""SUMMARIZE. A program goes down one band, a tile at a time. Sums are float64, about the band's first row."""

import triton
import triton.language as tl

from quantwire_kernels import plan
from quantwire_kernels.backends.gpu.casts import as_bits, as_float, widen
from quantwire_kernels.backends.gpu.columns import GREATEST_KEY, keys
from quantwire_kernels.backends.gpu.memory import (
    BAND_PERIOD,
    BAND_ROWS,
    CHUNKS,
    PITCH,
    SOURCE,
    WIDTH,
    Launch,
    pointer,
    word,
)

_VALUES = tl.constexpr(plan.SUMMARY_VALUES)


@triton.jit
def summarize(program: tl.tensor, launch: Launch, V: tl.constexpr, SUMMARIES: tl.constexpr) -> None:
    band, start = program // word(launch, CHUNKS), program % word(launch, CHUNKS) * V.columns
    height, width, period = word(launch, BAND_ROWS), word(launch, WIDTH) * V.align, word(launch, PITCH) * V.align
    per_period = (word(launch, BAND_PERIOD) + height - 1) // height
    source = pointer(launch, SOURCE, V.source) + band // per_period * period
    top = band % per_period * height * width
    end = tl.minimum(top + height * width, period)
    column = start + tl.arange(0, V.columns)[None, :]
    down = tl.arange(0, V.rows).to(tl.int64)[:, None] * width

    # Loaded at the tile's full shape, it takes the tile's layout.
    offsets = top + column + tl.zeros_like(down)
    first = widen(tl.load(source + offsets, (column < width) & (offsets < end), 0.0), V.source)
    pivot = tl.where(tl.abs(first) < float("inf"), first, 0.0).to(tl.float64)
    lows = tl.full([V.rows, V.columns], GREATEST_KEY, tl.int32)
    highs, counts = ~lows, tl.zeros_like(lows)
    totals = tl.zeros([V.rows, V.columns], tl.float64)
    squares = totals
    for row in range(0, tl.cdiv(end - top, width).to(tl.int32), V.rows):
        offsets = top + row * width + down + column
        exists = (column < width) & (offsets < end)
        values = widen(tl.load(source + offsets, exists, 0.0), V.source)
        ordered = keys(as_bits(values))
        lows, highs = (
            tl.where(exists, tl.minimum(lows, ordered), lows),
            tl.where(exists, tl.maximum(highs, ordered), highs),
        )
        gaps = tl.where(exists, values.to(tl.float64) - pivot, 0.0)
        totals, squares, counts = totals + gaps, squares + gaps * gaps, counts + exists.to(tl.int32)

    low, high = as_float(keys(tl.min(lows, 0))), as_float(keys(tl.max(highs, 0)))
    spoiled = (low != low) | (high != high)
    count, total = tl.sum(counts, 0).to(tl.float64), tl.sum(totals, 0)
    column = start + tl.arange(0, V.columns)
    at, exists = (
        pointer(launch, SUMMARIES.address, SUMMARIES.format) + _VALUES * (band * width + column),
        column < width,
    )
    one = tl.full([1], 1, tl.int64)
    tl.store(at, count, exists)
    tl.store(at + one, tl.where(spoiled, float("nan"), low).to(tl.float64), exists)
    tl.store(at + 2 * one, tl.where(spoiled, float("nan"), high).to(tl.float64), exists)
    tl.store(at + 3 * one, tl.sum(pivot, 0) / V.rows + total / count, exists)
    tl.store(at + 4 * one, tl.abs(tl.sum(squares, 0) - total * (total / count)), exists)
