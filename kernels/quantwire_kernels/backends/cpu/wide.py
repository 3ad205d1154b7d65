"""Passes that work in float64 or on integers. Each instruction goes over a tile in turn, while it is in the cache."""

from typing import Any

import numpy as np

from quantwire_kernels.backends.cpu.machine import LANES, Hints, Opcode
from quantwire_kernels.backends.cpu.records import Place, Step
from quantwire_kernels.backends.cpu.simd import (
    any_lane,
    bits_as,
    compiled,
    convert,
    floor,
    fold_max,
    fold_sum,
    inlined,
    lane_numbers,
    load,
    load_where,
    magnitude,
    maximum,
    pointer,
    rint,
    splat,
    store,
    store_where,
    where,
)
from quantwire_kernels.backends.cpu.tiles import Tile, number_address, row_index, run_piece
from quantwire_kernels.plan import MIN_SCALE, SAFE_LENGTHS, WIDE_RESCALE

_LANES, _INTEGER_LANES = 32, 64
_NARROWED = 2048
_FIRST_SLOT: Any = np.int64(0)  # As a literal, it would have the machine compiled twice.
_LEAST_LENGTH, _MOST_LENGTH = SAFE_LENGTHS
_MAX_SCALE = float(np.finfo(np.float32).max)


@inlined
def _load(address: int, left: int, other: float) -> Any:
    """A vector, with `other` in the lanes beyond the `left` elements that there are."""
    if left >= _LANES:
        return load(address, np.float64, _LANES)
    return load_where(lane_numbers(_LANES) < left, address, splat(other, _LANES))


@inlined
def _store(address: int, left: int, values: Any) -> None:
    if left >= _LANES:
        store(address, values)
    else:
        store_where(lane_numbers(_LANES) < left, address, values)


@inlined
def _operand(record: Any, address: int, index: int, left: int) -> Any:
    if record.bits == 64:
        return _load(address + 8 * index, left, 1.0)
    return convert(
        load_where(lane_numbers(_LANES) < left, address + 4 * index, splat(np.float32(1), _LANES)), np.float64
    )


@compiled
def _arithmetic(record: Any, source: int, target: int, count: int, operands: int, first: int, moves: bool) -> None:
    """By the operand at `first` or, if it moves, by those from there on."""
    by = splat(
        pointer(operands, np.float64)[first] if record.bits == 64 else pointer(operands, np.float32)[first] * 1.0,
        _LANES,
    )
    for at in range(0, count, _LANES):
        values = _load(source + 8 * at, count - at, 0.0)
        if moves:
            by = _operand(record, operands, first + at, count - at)
        if record.opcode == Step.ADD:
            values = values + by
        elif record.opcode == Step.SUB:
            values = values - by
        elif record.opcode == Step.MUL:
            values = values * by
        elif record.opcode == Step.DIV:
            values = values / by
        elif record.opcode == Step.FLOOR:
            values = floor(values)
        else:
            values = rint(values)
        _store(target + 8 * at, count - at, values)


@inlined
def _apply(head: Any, record: Any, spaces: Any, source: int, target: int, tile: Any) -> None:
    if record.place == Place.NUMBER:
        _arithmetic(record, source, target, tile.rows * tile.width, number_address(record, spaces), 0, False)
        return
    moves, run = record.place == Place.PER_ELEMENT, head.block if record.place == Place.PER_BLOCK else head.width
    for row in range(tile.rows):
        first, done = row_index(record, tile.row + row), 0
        while done < tile.width:
            column, at = tile.column + done, 8 * (row * tile.width + done)
            count = min(run - column % run, tile.width - done)
            index = first + (column if moves else column // run)
            _arithmetic(record, source + at, target + at, count, spaces[record.space], index, moves)
            done += count


@inlined
def _sum(row: int, width: int, scale: float, pivot: float, rest: float, squares: bool) -> float:
    total = splat(0.0, _LANES)
    for at in range(0, width, _LANES):
        values = _load(row + 8 * at, width - at, 0.0) * scale - pivot - rest
        if width - at < _LANES:
            values = where(lane_numbers(_LANES) < width - at, values, 0.0)
        total = total + (values * values if squares else values)
    return fold_sum(total, 1)  # type: ignore[no-any-return]


@compiled
def _normalize(step: int, row: int, target: int, width: int, epsilon: float) -> tuple[float, float]:
    """Returns the mean and the variance."""
    first, scale = pointer(row, np.float64)[0], 1.0
    while True:
        pivot = first * scale if step == Step.CENTER else 0.0
        rest = _sum(row, width, scale, pivot, 0.0, False) / width if step == Step.CENTER else 0.0
        squares = _sum(row, width, scale, pivot, rest, True)
        length = np.sqrt(squares)
        vanishes = length + (epsilon if step == Step.L2 else np.sqrt(epsilon)) < _LEAST_LENGTH and abs(first) < 1
        if scale != 1 or (length <= _MOST_LENGTH and not vanishes):
            break
        scale = WIDE_RESCALE if vanishes else 1 / WIDE_RESCALE
    spread = np.sqrt(squares / width + epsilon * scale * scale)
    if step == Step.L2:
        spread = epsilon * scale if length < epsilon * scale else length
    spread = 1.0 if spread == 0 else spread
    factor = 1 / spread
    for at in range(0, width, _LANES):
        values = _load(row + 8 * at, width - at, 0.0) * scale - pivot - rest
        _store(target + 8 * at, width - at, values / spread if step == Step.L2 else values * factor)
    return (pivot + rest) / scale, squares / width / scale / scale


@compiled
def _fit(record: Any, block: int, count: int) -> tuple[float, float]:
    """The scale and the zero point, as `reductions.fit` finds them. As integers, NaN orders past all numbers."""
    below, above = splat(np.int64(0), _LANES), splat(np.int64(0), _LANES)
    for at in range(0, count, _LANES):
        values = _load(block + 8 * at, count - at, 0.0)
        above = maximum(above, bits_as(values, np.int64))
        below = maximum(below, bits_as(values, np.int64) ^ np.iinfo(np.int64).min)
    low, high = -np.int64(fold_max(below, 1)).view(np.float64), np.int64(fold_max(above, 1)).view(np.float64)
    if not (low > -np.inf and high < np.inf):
        return np.nan, np.nan
    levels, span = np.float64(record.most) - record.least, high - low if record.segment_length == 3 else max(high, -low)
    scale = high / levels - low / levels if span == np.inf else span / levels
    scale = np.float64(np.float32(1.0 if span == 0 else min(max(scale, MIN_SCALE), _MAX_SCALE)))
    return scale, np.rint(min(record.least - low / scale, record.most))


@inlined
def _reduce(head: Any, records: Any, index: int, spaces: Any, source: int, target: int, tile: Any) -> None:
    record = records[index]
    run = head.block if record.opcode == Step.FIT else tile.width
    for row in range(tile.rows):
        for start in range(0, tile.width, run):
            at, count = 8 * (row * tile.width + start), min(run, tile.width - start)
            if record.opcode == Step.FIT:
                found = _fit(record, source + at, count)
            else:
                epsilon = pointer(number_address(record, spaces), np.float64)[0]
                found = _normalize(record.opcode, source + at, target + at, count, epsilon)
            for which in range(record.segment_length - 1):
                result = records[index + 1 + which]
                place = row_index(result, tile.row + row) + (tile.column + start) // run
                if result.bits == 64:
                    pointer(spaces[result.space], np.float64)[place] = found[which]
                else:
                    pointer(spaces[result.space], np.float32)[place] = found[which]


@compiled
def _narrow(record: Any, slots: Any, workspace: Any, source: int, sink: int, count: int) -> None:
    """Through float32, rounded to odd, so that rounding again is as good as rounding once."""
    for done in range(0, count, _NARROWED):
        length = min(_NARROWED, count - done)
        for at in range(0, length, _LANES):
            values = _load(source + 8 * (done + at), length - at, 0.0)
            nearest = convert(values, np.float32)
            if record.number_opcode != Opcode.STORE_FLOAT32:
                back, bits = convert(nearest, np.float64), bits_as(nearest, np.int32)
                bits = where(magnitude(values) < magnitude(back), bits - 1, bits)
                nearest = bits_as(where(back != values, bits | 1, bits), np.float32)
            store(workspace.spare + 4 * at, nearest)
        slots[0].opcode, slots[0].address, slots[0].advance = Opcode.LOAD_FLOAT32.value, workspace.spare, 4 * LANES
        slots[1].opcode, slots[1].advance = record.number_opcode, record.bits * (LANES // 8)
        slots[1].address = sink + (done * record.bits >> 3)
        run_piece(slots, _FIRST_SLOT, _FIRST_SLOT + 2, length, length, workspace.staging, Hints(0, 0, False))


@compiled
def _holds_nan(source: int, count: int) -> bool:
    for at in range(0, count, _LANES):
        values = _load(source + 8 * at, count - at, 0.0)
        if any_lane(values != values):
            return True
    return False


@inlined
def _multiply_add(source: int, target: int, count: int, scale: int, bias: int, dtype: Any, size: int) -> None:
    for at in range(0, count, _INTEGER_LANES):
        if count - at >= _INTEGER_LANES:
            store(target + size * at, load(source + size * at, dtype, _INTEGER_LANES) * scale + bias)
        else:
            for index in range(at, count):
                pointer(target, dtype)[index] = pointer(source, dtype)[index] * scale + bias


@compiled
def _scale_integers(bits: int, source: int, target: int, count: int, scale: int, bias: int) -> None:
    """They wrap, so signs make no difference."""
    if bits == 8:
        _multiply_add(source, target, count, scale, bias, np.int8, 1)
    elif bits == 16:
        _multiply_add(source, target, count, scale, bias, np.int16, 2)
    elif bits == 32:
        _multiply_add(source, target, count, scale, bias, np.int32, 4)
    else:
        _multiply_add(source, target, count, scale, bias, np.int64, 8)


@compiled
def run_tile(head: Any, records: Any, slots: Any, spaces: Any, workspace: Any, tile: Tile) -> None:
    """The first record is the source, and the last is the sink."""
    source, sink, count, last = workspace.source, workspace.sink, tile.rows * tile.width, records[head.records - 1]
    if records[0].opcode == Step.SCALE_INTEGERS:
        _scale_integers(last.bits, source, sink, count, spaces[len(spaces) - 1], spaces[len(spaces) - 2])
        return
    index, target = 1, sink if last.bits == 64 else workspace.held
    while index < head.records - 1:
        record = records[index]
        if record.opcode == Step.FLAG_NAN:
            if _holds_nan(source, count):
                pointer(spaces[record.space], np.int32)[0] = 1
        elif record.place == Place.HELD:
            _reduce(head, records, index, spaces, source, target, tile)
            source = source if record.opcode == Step.FIT else target
        else:
            _apply(head, record, spaces, source, target, tile)
            source = target
        index += record.segment_length
    if last.bits != 64:
        _narrow(last, slots, workspace, source, sink, count)
