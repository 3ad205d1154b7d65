"""Goes through the tiles that one thread has taken."""

from typing import Any

import numpy as np

from quantwire_kernels.backends.cpu import columns, wide
from quantwire_kernels.backends.cpu.simd import compiled, pointer
from quantwire_kernels.backends.cpu.tiles import Tile, address_at, run_tile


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
        columns.begin(stats, width)
        for row in range(top, bottom, head.tile_rows):
            tile = Tile(row, min(head.tile_rows, bottom - row), column, width, (head.rows - row) * head.width - column)
            run_tile(head, records, slots, spaces, workspace, tile, stats, laid_out)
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
        if head.is_wide:
            wide.run_tile(head, records, slots, spaces, workspace, tile)
        else:
            run_tile(head, records, slots, spaces, workspace, tile, stats, laid_out)
        column += width
        if column == head.width:
            row, column = row + rows, 0
    if head.odd_nibble and stop == head.tiles:
        pointer(address_at(records[head.records - 1], spaces, workspace, end, 0), np.uint8)[0] &= 15
