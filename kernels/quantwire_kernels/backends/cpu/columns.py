"""Each column's least and greatest value over a band of rows.

They are kept as integer keys, which order as the floats do, with NaN beyond the infinity of its sign.
"""

from typing import Any

import numpy as np

from quantwire_kernels.backends.cpu.reductions import SHORT
from quantwire_kernels.backends.cpu.simd import (
    address_of,
    bits_as,
    compiled,
    inlined,
    lane_numbers,
    load,
    load_where,
    maximum,
    minimum,
    pointer,
    prefetch,
    splat,
    store,
    where,
)

_GREATEST_KEY = 0x7FFFFFFF
_PREFETCH_BYTES = 8192


@inlined
def _keys(bits: Any) -> Any:
    """Its own inverse."""
    return bits ^ ((bits >> 31) & _GREATEST_KEY)


@compiled
def begin(bounds: Any, width: int) -> None:
    lows, highs = address_of(bounds), address_of(bounds) + bounds.strides[0]
    for at in range(0, 4 * width, 4 * SHORT):
        store(lows + at, splat(np.int32(_GREATEST_KEY), SHORT))
        store(highs + at, splat(np.int32(~_GREATEST_KEY), SHORT))


@compiled
def include(bounds: Any, source: int, rows: int, width: int) -> None:
    lows, highs = address_of(bounds), address_of(bounds) + bounds.strides[0]
    for column in range(0, width, SHORT):
        at, exists = 4 * column, lane_numbers(SHORT) < width - column
        low, high = load(lows + at, np.int32, SHORT), load(highs + at, np.int32, SHORT)
        for row in range(rows):
            prefetch(source + 4 * row * width + at + _PREFETCH_BYTES)
            keys = _keys(load_where(exists, source + 4 * row * width + at, splat(np.int32(0), SHORT)))
            low, high = minimum(low, keys), maximum(high, keys)
        store(lows + at, low)
        store(highs + at, high)


@compiled
def store_pairs(bounds: Any, width: int, target: int) -> None:
    lows, highs = address_of(bounds), address_of(bounds) + bounds.strides[0]
    for at in range(0, 4 * width, 4 * SHORT):
        low = bits_as(_keys(load(lows + at, np.int32, SHORT)), np.float32)
        high = bits_as(_keys(load(highs + at, np.int32, SHORT)), np.float32)
        spoiled = (low != low) | (high != high)
        store(lows + at, where(spoiled, np.nan, low))
        store(highs + at, where(spoiled, np.nan, high))
    pairs = pointer(target, np.float32)
    for column in range(width):
        pairs[2 * column], pairs[2 * column + 1] = bounds[0, column], bounds[1, column]
