"""SUMMARIZE and MERGE. All sums are float64, about the first value of a band."""

from typing import Any

import numpy as np

from quantwire_kernels.backends.cpu import casts
from quantwire_kernels.backends.cpu.machine import Opcode
from quantwire_kernels.backends.cpu.simd import (
    compiled,
    convert,
    from_half,
    inlined,
    lane_numbers,
    load,
    load_where,
    magnitude,
    pointer,
    prefetch,
    splat,
    store,
    where,
)
from quantwire_kernels.plan import SUMMARY_VALUES

_LANES = 16
_ROWS_AT_ONCE = 8
_VECTOR = 8 * _LANES
_LOW, _HIGH, _PIVOT, _SUM, _SQUARES, STATE_BYTES = range(0, 6 * _VECTOR, _VECTOR)
"""What is kept for a vector of columns."""
STATE_FLOATS_PER_COLUMN = STATE_BYTES // _LANES // 4
_COUNT, _LEAST, _GREATEST, _MEAN, _SPREAD = range(SUMMARY_VALUES)


@inlined
def _load(opcode: int, address: int, exists: Any) -> Any:
    if opcode == Opcode.LOAD_FLOAT32:
        values = load_where(exists, address, splat(np.float32(0), _LANES))
    elif opcode == Opcode.LOAD_FLOAT16:
        values = from_half(load_where(exists, address, splat(np.uint16(0), _LANES)))
    elif opcode == Opcode.LOAD_BFLOAT16:
        values = casts.from_bfloat16(load_where(exists, address, splat(np.uint16(0), _LANES)))
    else:
        return load_where(exists, address, splat(0.0, _LANES))
    return convert(values, np.float64)


@compiled
def _include(opcode: int, state: int, source: int, size: int, step: int, rows: int, width: int, begins: bool) -> None:
    """`rows` rows of `width` elements of `size` bytes, which lie `step` bytes apart."""
    for column in range(0, width, _LANES):
        at, exists = source + column * size, lane_numbers(_LANES) < width - column
        kept = state + column // _LANES * STATE_BYTES
        if begins:
            low = high = _load(opcode, at, exists)
            pivot, total, squares = where(magnitude(low) < np.inf, low, 0.0), splat(0.0, _LANES), splat(0.0, _LANES)
            store(kept + _PIVOT, pivot)
        else:
            low, high = load(kept + _LOW, np.float64, _LANES), load(kept + _HIGH, np.float64, _LANES)
            pivot, total = load(kept + _PIVOT, np.float64, _LANES), load(kept + _SUM, np.float64, _LANES)
            squares = load(kept + _SQUARES, np.float64, _LANES)
        for row in range(rows):
            prefetch(at + (row + rows) * step)
            values = _load(opcode, at + row * step, exists)
            low = where(exists & ((values < low) | (values != values)), values, low)  # NaN stays once it is there.
            high = where(exists & (high < values), values, high)
            gaps = where(exists, values - pivot, 0.0)
            total, squares = total + gaps, squares + gaps * gaps
        store(kept + _LOW, low)
        store(kept + _HIGH, high)
        store(kept + _SUM, total)
        store(kept + _SQUARES, squares)


@inlined
def _finish(state: int, column: int, count: int, summary: Any) -> None:
    summary[_COUNT] = count
    if count:
        kept = state + column // _LANES * STATE_BYTES + 8 * (column % _LANES)
        total = pointer(kept + _SUM, np.float64)[0]
        summary[_LEAST], summary[_GREATEST] = pointer(kept + _LOW, np.float64)[0], pointer(kept + _HIGH, np.float64)[0]
        summary[_MEAN] = pointer(kept + _PIVOT, np.float64)[0] + total / count
        summary[_SPREAD] = abs(pointer(kept + _SQUARES, np.float64)[0] - total * (total / count))


@compiled
def summarize(head: Any, records: Any, spaces: Any, state: int, band: int, column: int, width: int) -> None:
    per_period, size = (head.band_period + head.band_rows - 1) // head.band_rows, head.source_bits // 8
    first = band % per_period * head.band_rows * head.width + column
    source, step = spaces[records[0].space] + (band // per_period * head.pitch + first) * size, head.width * size
    # A period may end within a row, so the first columns may have one more value than the rest.
    left = min(head.pitch - first + column, head.band_rows * head.width)
    rows, longer = left // head.width, min(left % head.width - column, width)
    for row in range(0, rows, _ROWS_AT_ONCE):
        _include(
            records[0].opcode, state, source + row * step, size, step, min(_ROWS_AT_ONCE, rows - row), width, not row
        )
    _include(records[0].opcode, state, source + rows * step, size, step, min(longer, 1), longer, not rows)
    target = spaces[records[1].space] + 8 * SUMMARY_VALUES * (band * head.width + column)
    for index in range(width):
        _finish(state, index, rows + (index < longer), pointer(target + 8 * SUMMARY_VALUES * index, np.float64))


@compiled
def merge(head: Any, records: Any, spaces: Any, column: int, width: int) -> None:
    """Chan's update, for each block within these columns."""
    for block in range(column, column + width, head.block):
        count, least, greatest, mean, spread = 0.0, np.inf, -np.inf, 0.0, 0.0
        for row in range(head.rows):
            for at in range(block, block + head.block, SUMMARY_VALUES):
                more = pointer(spaces[records[0].space] + 8 * (row * head.width + at), np.float64)
                if more[_COUNT]:
                    count, gap = count + more[_COUNT], more[_MEAN] - mean
                    share = more[_COUNT] / count
                    least = more[_LEAST] if more[_LEAST] < least or more[_LEAST] != more[_LEAST] else least
                    greatest = max(greatest, more[_GREATEST])
                    spread += more[_SPREAD] + (gap * (count - more[_COUNT]) * (gap * share) if share < 1 else 0.0)
                    mean = mean + gap * share if abs(gap) < np.inf else mean * (1 - share) + more[_MEAN] * share
        # Adding zero makes -0 and 0 the same, so that the order of the values cannot show.
        found = least + 0.0, (greatest if least == least else least) + 0.0, mean, spread / count
        for which in range(len(found)):
            result = records[1 + which]
            if result.bits == 64:
                pointer(spaces[result.space], np.float64)[block // head.block] = found[which]
            else:
                pointer(spaces[result.space], np.float32)[block // head.block] = found[which]
