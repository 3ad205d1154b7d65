"""Norms and extents of rows shorter than a vector. The tile is transposed, so that each lane has a row of its own."""

from typing import Any

import numpy as np

from quantwire_kernels.backends.cpu.reductions import SHORT, Reduction
from quantwire_kernels.backends.cpu.simd import (
    address_of,
    bits_as,
    compiled,
    convert,
    copy_bytes,
    inlined,
    lane_numbers,
    load,
    load_where,
    magnitude,
    maximum,
    pointer,
    root,
    splat,
    store,
    where,
)


@compiled
def _move(target: int, target_steps: Any, source: int, source_steps: Any, rows: int, width: int) -> None:
    """Copies a matrix between two layouts, each given as its steps from row to row and from column to column."""
    if width == 1:
        copy_bytes(target, source, 4 * rows)
        return
    for column in range(width):
        to, at = target + 4 * column * target_steps[1], source + 4 * column * source_steps[1]
        for _ in range(rows):
            pointer(to, np.int32)[0] = pointer(at, np.int32)[0]
            to, at = to + 4 * target_steps[0], at + 4 * source_steps[0]


@inlined
def _transpose(spare: int, source: int, rows: int, width: int) -> int:
    """Returns the bytes from one column to the next."""
    pitch = (rows + SHORT - 1) // SHORT * SHORT
    _move(spare, (np.int64(1), pitch), source, (width, np.int64(1)), rows, width)
    return 4 * pitch


@inlined
def _wide(address: int) -> Any:
    return convert(load(address, np.float32, SHORT), np.float64)


@inlined
def _signs(source: int, target: int, rows: int, epsilon: Any) -> None:
    """The length of one value needs no root."""
    for row in range(0, rows, SHORT):
        values = load_where(lane_numbers(SHORT) < rows - row, source + 4 * row, splat(epsilon, SHORT))
        length = maximum(splat(epsilon, SHORT), magnitude(values))
        store(target + 4 * row, values / where(length == 0, 1, length))


@compiled
def normalize(
    kind: int, source: int, target: int, spare: int, rows: int, width: int, epsilon: float, stats: Any
) -> None:
    """In float64, where a few float32 values neither overflow nor lose their mean."""
    if width == 1 and kind == Reduction.L2:
        _signs(source, target, rows, np.float32(epsilon))
        return
    pitch = _transpose(spare, source, rows, width)
    for first in range(0, 4 * rows, 4 * SHORT):
        mean = squares = splat(np.float64(0), SHORT)
        if kind == Reduction.CENTER:
            pivot = _wide(spare + first)
            for column in range(width):
                mean = mean + (_wide(spare + first + column * pitch) - pivot)
            mean = mean * (1 / width) + pivot
        for column in range(width):
            centered = _wide(spare + first + column * pitch) - mean
            squares = squares + centered * centered
        variance = squares * (1 / width)
        spread = maximum(splat(epsilon, SHORT), root(squares)) if kind == Reduction.L2 else root(variance + epsilon)
        factor = where(spread == 0, 0, splat(np.float64(1), SHORT) / spread)
        for column in range(width):
            at = spare + first + column * pitch
            store(at, convert((_wide(at) - mean) * factor, np.float32))
        store(address_of(stats) + first, convert(mean, np.float32))
        store(address_of(stats) + stats.strides[0] + first, convert(variance, np.float32))
    _move(target, (width, np.int64(1)), spare, (np.int64(1), pitch // 4), rows, width)


@compiled
def extents(source: int, spare: int, rows: int, width: int, symmetric: bool, stats: Any) -> None:
    """As `reductions.extents`, with each block taken for a row."""
    pitch = _transpose(spare, source, rows, width)
    for first in range(0, 4 * rows, 4 * SHORT):
        low, high = splat(np.uint32(0x80000000), SHORT), splat(np.int32(0), SHORT)
        for column in range(width):
            bits = load(spare + first + column * pitch, np.int32, SHORT)
            if symmetric:
                high = maximum(high, bits & 0x7FFFFFFF)
            else:
                low, high = maximum(low, bits_as(bits, np.uint32)), maximum(high, bits)
        store(address_of(stats) + first, low)
        store(address_of(stats) + stats.strides[0] + first, high)
