"""Goes through the tiles that one thread has taken."""

from typing import Any

import numpy as np

from quantwire_kernels.backends.cpu import columns, gather, summaries, wide
from quantwire_kernels.backends.cpu.records import Kind
from quantwire_kernels.backends.cpu.simd import compiled, copy_bytes, inlined, pointer, prefetch
from quantwire_kernels.backends.cpu.tiles import Tile, Workspace, run_tile

_PREFETCHED_BYTES = 4096


@inlined
def _at_tile(head: Any, spaces: Any, workspace: Any, tile: Any) -> Any:
    """The workspace, with the tile's two ends. Rows that are not neighbours are gathered."""
    source = spaces[head.source_space] + ((tile.row * (head.pitch or head.width) + tile.column) * head.source_bits >> 3)
    sink_width = (head.width + 7) // 8 * 8 if head.sink_bits == 1 else head.width
    sink = spaces[head.sink_space] + ((tile.row * sink_width + tile.column) * head.sink_bits >> 3)
    if head.pitch:
        size, step = tile.width * head.source_bits >> 3, head.pitch * head.source_bits >> 3
        for row in range(tile.rows):
            for line in range(0, min(size, _PREFETCHED_BYTES), 64):
                prefetch(source + (row + tile.rows) * step + line)
            if tile.rows > 1:
                copy_bytes(workspace.source + row * size, source + row * step, size)
        source = workspace.source if tile.rows > 1 else source
    return Workspace(workspace.staging, workspace.spare, workspace.held, workspace.operands, source, sink)


@compiled
def run_bands(
    head: Any, records: Any, slots: Any, spaces: Any, workspace: Any, stats: Any, laid_out: Any, start: int, stop: int
) -> None:
    """Here a thread takes a band's whole height at a time, and goes down it tile by tile."""
    across = (head.width + head.tile_width - 1) // head.tile_width
    per_period = (head.band_period + head.band_rows - 1) // head.band_rows
    result = records[head.records - 1]
    for index in range(start, stop):
        band, column = index // across, index % across * head.tile_width
        period_start = band // per_period * head.band_period
        top = period_start + band % per_period * head.band_rows
        bottom, width = (
            min(top + head.band_rows, period_start + head.band_period),
            min(head.tile_width, head.width - column),
        )
        if head.kind == Kind.SUMMARIZE:
            summaries.summarize(head, records, spaces, workspace.held, band, column, width)
            continue
        columns.begin(stats, width)
        for row in range(top, bottom, head.tile_rows):
            tile = Tile(row, min(head.tile_rows, bottom - row), column, width, (head.rows - row) * head.width - column)
            run_tile(head, records, slots, spaces, _at_tile(head, spaces, workspace, tile), tile, stats, laid_out)
        columns.store_pairs(stats, width, spaces[result.space] + 8 * (band * head.width + column))


@compiled
def run_tiles(
    head: Any, records: Any, slots: Any, spaces: Any, workspace: Any, stats: Any, laid_out: Any, start: int, stop: int
) -> None:
    across = (head.width + head.tile_width - 1) // head.tile_width
    end = min(stop // across * head.tile_rows, head.rows) * head.width + stop % across * head.tile_width
    row, column = start // across * head.tile_rows, start % across * head.tile_width
    for _ in range(start, stop):
        rows, width = min(head.tile_rows, head.rows - row), min(head.tile_width, head.width - column)
        tile = Tile(row, rows, column, width, end - row * head.width - column)
        placed = _at_tile(head, spaces, workspace, tile)
        if head.kind == Kind.FLOAT32:
            run_tile(head, records, slots, spaces, placed, tile, stats, laid_out)
        elif head.kind == Kind.WIDE:
            wide.run_tile(head, records, slots, spaces, placed, tile)
        elif head.kind == Kind.GATHER:
            gather.run_tile(head, records, spaces, workspace.spare, tile)
        else:
            summaries.merge(head, records, spaces, column, width)
        column += width
        if column == head.width:
            row, column = row + rows, 0
    if head.odd_nibble and stop == head.tiles:
        pointer(spaces[head.sink_space] + end // 2, np.uint8)[0] &= 15
