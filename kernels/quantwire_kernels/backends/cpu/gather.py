"""Copies a tile of elements from wherever the sum of a row's index and a column's points."""

from typing import Any

import numpy as np

from quantwire_kernels.backends.cpu.simd import compiled, inlined, pointer
from quantwire_kernels.backends.cpu.tiles import row_index

_SOURCE, _DOWN, _ACROSS, _CHOSEN = range(4)
"""The pass's records."""


@inlined
def _copy(target: Any, source: Any, start: int, columns: Any, width: int) -> None:
    for column in range(width):
        target[column] = source[start + columns[column]]


@inlined
def _copy_nibbles(target: Any, source: Any, start: int, columns: Any, width: int) -> None:
    for column in range(width):
        index = start + columns[column]
        target[column] = source[index >> 1] >> ((index & 1) << 2) & 15


@compiled
def run_tile(head: Any, records: Any, spaces: Any, spare: int, tile: Any) -> None:
    source, columns, across = spaces[records[_SOURCE].space], pointer(spare, np.int64), records[_ACROSS]
    for column in range(tile.width):
        position = tile.column + column
        if head.records > _CHOSEN:
            position = np.int64(pointer(spaces[records[_CHOSEN].space], np.uint32)[position])
        columns[column] = across.offset + row_index(across, position)
    for row in range(tile.row, tile.row + tile.rows):
        start = records[_DOWN].offset + row_index(records[_DOWN], row)
        target = spaces[head.sink_space] + (row * head.width + tile.column) * (head.sink_bits >> 3)
        if head.source_bits == 4:
            _copy_nibbles(pointer(target, np.uint8), pointer(source, np.uint8), start, columns, tile.width)
        elif head.source_bits == 8:
            _copy(pointer(target, np.uint8), pointer(source, np.uint8), start, columns, tile.width)
        elif head.source_bits == 16:
            _copy(pointer(target, np.uint16), pointer(source, np.uint16), start, columns, tile.width)
        elif head.source_bits == 32:
            _copy(pointer(target, np.uint32), pointer(source, np.uint32), start, columns, tile.width)
        else:
            _copy(pointer(target, np.uint64), pointer(source, np.uint64), start, columns, tile.width)
