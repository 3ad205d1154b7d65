"""Chooses scales by trying them. Sixteen blocks are transposed, so that each lane has a block of its own."""

from typing import Any

import numpy as np

from quantwire_kernels.backends.cpu import casts
from quantwire_kernels.backends.cpu.reductions import SHORT
from quantwire_kernels.backends.cpu.simd import (
    compiled,
    convert,
    copy_bytes,
    evens_first,
    inlined,
    load,
    magnitude,
    maximum,
    minimum,
    splat,
    store,
    where,
)
from quantwire_kernels.plan import SCALE_CODES, SEARCH_BLOCK, SEARCH_MAGIC, SEARCH_STEPS

_SQUARE = SHORT * SEARCH_BLOCK
_VECTOR_BYTES = 4 * SHORT
_FIRST_STEP, _LAST_STEP = SEARCH_STEPS[0], SEARCH_STEPS[-1]
_LEAST_CODE, _MOST_CODE = SCALE_CODES[0], SCALE_CODES[-1]


@inlined
def _transpose_sizes(source: int, spare: int) -> None:
    """Each round turns the bits of an element's position by one."""
    store(spare, evens_first(magnitude(load(source, np.float32, _SQUARE))))
    for turn in range(1, 4):
        store(
            spare + turn % 2 * 4 * _SQUARE, evens_first(load(spare + (turn - 1) % 2 * 4 * _SQUARE, np.float32, _SQUARE))
        )


@inlined
def _cost(sizes: int, scale: Any) -> Any:
    reciprocal, squares = splat(np.float32(1), SHORT) / scale, splat(np.float32(0), SHORT)
    for column in range(SEARCH_BLOCK):
        ratio = load(sizes + column * _VECTOR_BYTES, np.float32, SHORT) * reciprocal
        change = ratio - casts.nearest_e2m1(ratio) + SEARCH_MAGIC - SEARCH_MAGIC
        squares = squares + change * change
    return squares * (scale * scale)


@compiled
def best_scales(source: int, spare: int, count: int, scales: int) -> None:
    """For `count` blocks. It writes whole vectors."""
    sizes = spare + 4 * _SQUARE
    for done in range(0, count, SHORT):
        blocks = source + 4 * SEARCH_BLOCK * done
        if count - done < SHORT:
            copy_bytes(sizes, blocks, 4 * SEARCH_BLOCK * (count - done))
            blocks = sizes
        _transpose_sizes(blocks, spare)
        peak = splat(np.float32(0), SHORT)
        for column in range(SEARCH_BLOCK):
            peak = maximum(peak, load(sizes + column * _VECTOR_BYTES, np.float32, SHORT))
        first = convert(casts.to_e4m3(peak / 6), np.int32)
        best, least = splat(np.float32(1), SHORT), splat(np.float32(np.inf), SHORT)
        for step in range(_FIRST_STEP, _LAST_STEP + 1):
            scale = casts.from_e4m3(convert(minimum(maximum(first + step, _LEAST_CODE), _MOST_CODE), np.uint8))
            cost = _cost(sizes, scale)
            best, least = where(cost < least, scale, best), where(cost < least, cost, least)
        store(scales + 4 * done, best)
