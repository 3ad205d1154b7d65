"""Runs one tile of a float32 pass: lays out operands, drives the vector machine, and calls the reductions."""

from typing import Any, NamedTuple

import numpy as np

from quantwire_kernels.backends.cpu import columns, layout, machine, reductions, search, short_rows
from quantwire_kernels.backends.cpu.layout import STAGE_BYTES
from quantwire_kernels.backends.cpu.machine import LANES, Hints
from quantwire_kernels.backends.cpu.records import Place
from quantwire_kernels.backends.cpu.reductions import SHORT, Reduction
from quantwire_kernels.backends.cpu.simd import (
    address_of,
    compiled,
    copy_bytes,
    inlined,
    pointer,
    splat,
    store,
)

_PREFETCH_ELEMENTS = 2048


class Tile(NamedTuple):
    row: int
    rows: int
    column: int
    width: int
    room: int
    """Elements from the tile's start to the end of this thread's share: how far whole vectors may reach."""


class Workspace(NamedTuple):
    staging: int
    """Three vectors: for casts, and for the last load and the last store of a share."""
    spare: int
    held: int
    operands: int
    source: int
    """Like the next, where the present tile starts. Before there is one, this is room to gather its rows in."""
    sink: int


@inlined
def row_index(record: Any, row: int) -> int:
    index = 0
    for term in range(record.term_count):
        inner, size, block = record.terms[term, 0], record.terms[term, 1], record.terms[term, 2]
        position = np.uint64(row) // np.uint64(inner) if inner > 1 else np.uint64(row)
        if size:
            position %= np.uint64(size)
        if block > 1:
            position //= np.uint64(block)
        index += np.int64(position) * record.terms[term, 3]
    return index


@inlined
def _fill(target: int, count: int, value: Any) -> None:
    """Runs over by up to a vector, into what is filled next or into padding."""
    store(target, splat(value, SHORT))
    for done in range(SHORT, count, SHORT):
        store(target + 4 * done, splat(value, SHORT))


@compiled
def _spread(record: Any, values: int, target: int, tile: Any, block: int) -> None:
    """Writes out the operand's value for each element of the tile."""
    if record.row_stride == 1 and record.place != Place.PER_ELEMENT:
        values += 4 * tile.row  # One value a row, as short rows often have.
        if tile.width == 1:
            copy_bytes(target, values, 4 * tile.rows)
        else:
            for row in range(tile.rows):
                _fill(target + 4 * row * tile.width, tile.width, pointer(values, np.float32)[row])
        return
    first = tile.column // block if tile.column else 0
    for row in range(tile.rows):
        source = values + 4 * row_index(record, tile.row + row)
        at = target + 4 * row * tile.width
        if record.place == Place.PER_ROW:
            _fill(at, tile.width, pointer(source, np.float32)[0])
        elif record.place == Place.PER_ELEMENT or block == 1:
            copy_bytes(at, source + 4 * tile.column, 4 * tile.width)
        else:
            index, done, length = first, 0, (first + 1) * block - tile.column
            while done < tile.width:
                _fill(at + 4 * done, min(length, tile.width - done), pointer(source, np.float32)[index])
                index, done, length = index + 1, done + length, block


@inlined
def _bind_operand(record: Any, slot: Any, values: int, target: int, tile: Any, block: int, laid_out: Any) -> None:
    if tile.rows == 1 or (record.place == Place.PER_ROW and not record.term_count):
        here = values + 4 * row_index(record, tile.row)
        index = tile.column // block if record.place == Place.PER_BLOCK else 0
        if record.place == Place.PER_ROW or (
            record.place == Place.PER_BLOCK and tile.column + tile.width <= (index + 1) * block
        ):
            slot.opcode, slot.address, slot.advance = record.number_opcode, here + 4 * index, 0
            return
        # A copy is aligned, but repays itself only if the next tile can use it too.
        if record.place == Place.PER_ELEMENT and tile.width % LANES == 0 and (here % 64 == 0 or block > layout.PIECE):
            slot.address, slot.advance = here + 4 * tile.column, 4 * LANES
            return
    slot.address, slot.advance = target, 4 * LANES
    # An operand that is the same for every row is laid out once.
    key = tile.column * layout.TILE + tile.rows
    if record.term_count or laid_out[record.buffer] != key:
        _spread(record, values, target, tile, block)
        laid_out[record.buffer] = key


@compiled
def run_piece(slots: Any, start: int, stop: int, elements: int, room: int, staging: int, hints: Hints) -> None:
    """Runs bound slots. A last part-vector that would cross `room`, or go past the cache, goes through staging."""
    tail = elements % LANES
    if not tail or (elements - tail + LANES <= room and not hints.streams):
        machine.run(slots, start, stop, elements, hints)
        return
    machine.run(slots, start, stop, elements - tail, hints)
    for index in range(start, stop):
        slots[index].address += elements // LANES * slots[index].advance
    source, sink = slots[start], slots[stop - 1]
    target = sink.address
    copy_bytes(staging + STAGE_BYTES, source.address, (tail * source.advance + LANES - 1) // LANES)
    source.address, sink.address = staging + STAGE_BYTES, staging + 2 * STAGE_BYTES
    machine.run(slots, start, stop, tail, Hints(0, 0, False))
    copy_bytes(target, sink.address, (tail * sink.advance + LANES - 1) // LANES)


@inlined
def address_at(record: Any, workspace: Any, done: int) -> int:
    """Where a load or a store is, `done` elements into the tile."""
    if record.place == Place.HELD:
        return workspace.held + 4 * done  # type: ignore[no-any-return]
    start = workspace.source if record.place == Place.SOURCE else workspace.sink
    return start + (done * record.bits >> 3)  # type: ignore[no-any-return]


@inlined
def number_address(record: Any, spaces: Any) -> int:
    return address_of(spaces) + 8 * (len(spaces) - 1 - record.number)  # type: ignore[no-any-return]


@compiled
def _stream(
    head: Any, records: Any, slots: Any, start: int, stop: int, spaces: Any, workspace: Any, tile: Any, laid_out: Any
) -> None:
    """Runs one run of opcodes over a tile, in pieces short enough for the operand buffers."""
    elements = tile.rows * tile.width
    done = 0
    while done < elements:
        count = min(head.piece - LANES, elements - done)
        piece = Tile(tile.row, tile.rows, tile.column + done, count if tile.rows == 1 else tile.width, 0)
        for index in range(start, stop):
            record, slot = records[index], slots[index]
            slot.opcode, slot.advance = record.opcode, 0
            if record.place == Place.SOURCE or record.place == Place.SINK or record.place == Place.HELD:
                slot.address, slot.advance = (
                    address_at(record, workspace, done),
                    record.bits * (LANES // 8),
                )
            elif record.place == Place.STAGING:
                slot.address = workspace.staging
            elif record.place == Place.SPARE:
                slot.address = workspace.spare
            elif record.place == Place.NUMBER:
                slot.address = number_address(record, spaces)
            elif record.place == Place.FIXED:
                slot.address = spaces[record.space]
            else:
                target = workspace.operands + 4 * head.piece * record.buffer
                _bind_operand(record, slot, spaces[record.space], target, piece, head.block, laid_out)
        # The first run prefetches its own input; after a reduction, the last run prefetches the next tile.
        is_last = records[stop - 1].place == Place.SINK
        hints = Hints(
            address_at(records[0], workspace, done + (elements if start else _PREFETCH_ELEMENTS)),
            records[0].bits * (LANES // 8) if head.prefetches and not head.pitch and (is_last or not start) else 0,
            head.streams != 0 and is_last and slots[stop - 1].address % 64 == 0,
        )
        run_piece(slots, start, stop, count, tile.room - done, workspace.staging, hints)
        done += count


@inlined
def _scatter(result: Any, target: int, values: Any, tile: Any, first: int, per_row: int) -> None:
    stride = result.stride
    if stride == 1 and (tile.rows == 1 or result.row_stride == per_row):
        copy_bytes(target + 4 * (row_index(result, tile.row) + first), address_of(values), 4 * tile.rows * per_row)
        return
    for row in range(tile.rows):
        at = pointer(target + 4 * (row_index(result, tile.row + row) + first * stride), np.float32)
        for group in range(per_row):
            at[group * stride] = values[np.uint64(row * per_row + group)]


@inlined
def _normalize(load: Any, rows: int, spaces: Any, workspace: Any, tile: Any, stats: Any) -> None:
    kind, epsilon = load.reduction, np.float64(pointer(number_address(load, spaces), np.float32)[0])
    if tile.width < SHORT:
        short_rows.normalize(kind, rows, workspace.held, workspace.spare, tile.rows, tile.width, epsilon, stats)
        return
    if rows == workspace.held and tile.rows > 1 and tile.width % SHORT:
        # In place, each row's first load would wait for the masked store that ends the row before.
        copy_bytes(workspace.spare, rows, 4 * tile.rows * tile.width)
        rows = workspace.spare
    numbers = workspace.spare if tile.width > layout.WIDEST_SHARED_ROW else 0
    reductions.normalize(kind, rows, workspace.held, tile.rows, tile.width, epsilon, stats, numbers)


@compiled
def _reduce(head: Any, records: Any, start: int, spaces: Any, workspace: Any, tile: Any, stats: Any) -> None:
    load = records[start]
    rows = address_at(load, workspace, 0)
    first, per_row, results = 0, 1, load.segment_length - 1
    if load.reduction == Reduction.COLUMN_BOUNDS:
        columns.include(stats, rows, tile.rows, tile.width)
        return
    if load.reduction == Reduction.SEARCH:
        first, per_row = tile.column // head.block, tile.width // head.block
        search.best_scales(rows, workspace.spare, tile.rows * per_row, address_of(stats))
    elif load.reduction == Reduction.FIT or load.reduction == Reduction.EXTENT:
        first, per_row = tile.column // head.block, (tile.width + head.block - 1) // head.block
        symmetric, count = results == 1, tile.rows * per_row
        if head.block < SHORT // 2 and tile.width % head.block == 0 and count * head.block <= 2 * layout.TILE:
            short_rows.extents(rows, workspace.spare, count, head.block, symmetric, stats)
        else:
            reductions.extents(rows, tile.rows, tile.width, head.block, symmetric, stats.view(np.uint32))
        if load.reduction == Reduction.FIT:
            lows = address_of(stats)
            reductions.fit(lows, lows + 4 * head.groups, count, load.least, load.most)
    else:
        _normalize(load, rows, spaces, workspace, tile, stats)
    for which in range(results):
        result = records[start + 1 + which]
        _scatter(result, spaces[result.space] + result.offset, stats[which], tile, first, per_row)


@compiled
def run_tile(
    head: Any, records: Any, slots: Any, spaces: Any, workspace: Any, tile: Any, stats: Any, laid_out: Any
) -> None:
    start = 0
    while start < head.records:
        stop = start + records[start].segment_length
        if records[start].reduction == Reduction.NONE:
            _stream(head, records, slots, start, stop, spaces, workspace, tile, laid_out)
        else:
            _reduce(head, records, start, spaces, workspace, tile, stats)
        start = stop
