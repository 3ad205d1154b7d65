"""Where a program's tile lies, and how it and its operands are loaded and stored.

A tile has shape [rows, blocks, columns]. A pass without blocks has one block a row. Offsets are int64, and
are worked out once a row or block; only `+ column` is done for each element.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from quantwire_kernels.backends.gpu.casts import as_float, narrow, widen


class Head(NamedTuple):
    """The first words of a launch. Widths are in units of the variant's alignment, which is how Triton learns it."""

    rows: int
    width: int
    block: int
    block_tiles: int
    chunks: int
    flat_width: int
    band_rows: int
    band_period: int
    pitch: int


ROWS, WIDTH, BLOCK, BLOCK_TILES, CHUNKS, FLAT_WIDTH, BAND_ROWS, BAND_PERIOD, PITCH = map(
    tl.constexpr, range(len(Head._fields))
)
SOURCE, SINK = tl.constexpr(0), tl.constexpr(1)


class Launch(NamedTuple):
    addresses: tl.tuple
    words: tl.tuple


class Origin(NamedTuple):
    """A program's rows and blocks, and its first column within a block."""

    row: tl.tensor
    block: tl.tensor
    start: tl.tensor


class Tile(NamedTuple):
    row: tl.tensor
    block: tl.tensor
    column: tl.tensor
    """Each block's first."""
    length: tl.tensor
    """How many columns each block has in memory."""
    live: tl.tensor
    """Which of those count."""


@triton.jit
def word(launch: Launch, INDEX: tl.constexpr) -> tl.tensor:
    return tl.cast(launch.words[INDEX], tl.int64)


@triton.jit
def number(launch: Launch, INDEX: tl.constexpr) -> tl.tensor:
    return as_float(word(launch, INDEX))


@triton.jit
def pointer(launch: Launch, INDEX: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.cast(launch.addresses[INDEX], tl.pointer_type(FORMAT.storage)), 16)


@triton.jit
def origin_of(program: tl.tensor, launch: Launch, V: tl.constexpr) -> Origin:
    start = tl.cast(0, tl.int64)
    block = tl.arange(0, V.blocks).to(tl.int64)[None, :, None]
    if V.chunked:
        chunks = word(launch, CHUNKS).to(tl.int32)
        start, program = (program % chunks).to(tl.int64) * V.columns, program // chunks
    if V.blocked:
        tiles = word(launch, BLOCK_TILES).to(tl.int32)
        block, program = block + (program % tiles).to(tl.int64) * V.blocks, program // tiles
    return Origin(program.to(tl.int64) * V.rows + tl.arange(0, V.rows)[:, None, None], block, start)


@triton.jit
def tile_at(launch: Launch, row: tl.tensor, block: tl.tensor, start: tl.tensor, V: tl.constexpr) -> Tile:
    first = block * word(launch, BLOCK) + start // V.align
    left = tl.minimum(word(launch, BLOCK) - start // V.align, word(launch, WIDTH) - first)
    length = tl.maximum(tl.minimum(left, V.columns // V.align), 0).to(tl.int32) * V.align
    exact = length
    if V.flat:  # Its width was rounded up, into the buffers' padding, to keep the accesses wide.
        exact = tl.minimum(length, word(launch, FLAT_WIDTH) - first * V.align).to(tl.int32)
    return Tile(row, block, first * V.align, length, tl.arange(0, V.columns)[None, None, :] < exact)


@triton.jit
def _span(tile: Tile, base: tl.tensor, V: tl.constexpr, PACK: tl.constexpr) -> tl.tuple:
    """The offsets of the tile's columns from `base`, `PACK` to a unit, and the mask of those that exist."""
    column = tl.arange(0, V.columns // PACK)[None, None, :]
    offsets = (base + tile.column) // PACK + column
    # One access width for every tensor keeps them in one register layout.
    return tl.max_contiguous(offsets, [1, 1, V.vector // PACK]), column < tile.length // PACK


@triton.jit
def load_source(launch: Launch, tile: Tile, V: tl.constexpr, HINT: tl.constexpr) -> tl.tensor:
    offsets, mask = _span(tile, tile.row * word(launch, PITCH) * V.align, V, 1 + V.source.is_packed)
    at = pointer(launch, SOURCE, V.source) + offsets
    stored = tl.load(at, mask & (tile.row < word(launch, ROWS)), 0.0, eviction_policy=HINT)
    if V.source.is_packed:
        stored = tl.reshape(tl.join(stored & 15, stored >> 4), [V.rows, V.blocks, V.columns])
    return widen(stored, V.source)


@triton.jit
def store_sink(values: tl.tensor, launch: Launch, tile: Tile, V: tl.constexpr) -> None:
    stored = narrow(values, V.sink)
    if V.sink.is_packed:
        if V.flat:
            stored = tl.where(tile.live, stored, 0)
        low, high = tl.split(tl.reshape(stored, [V.rows, V.blocks, V.columns // 2, 2]))
        stored = low | high << 4
    offsets, mask = _span(tile, tile.row * word(launch, WIDTH) * V.align, V, 1 + V.sink.is_packed)
    tl.store(pointer(launch, SINK, V.sink) + offsets, stored, mask & (tile.row < word(launch, ROWS)))


@triton.jit
def store_signs(values: tl.tensor, launch: Launch, tile: Tile, V: tl.constexpr) -> None:
    bits = tl.reshape(((values > 0) & tile.live).to(tl.int32), [V.rows, V.blocks, V.columns // 8, 8])
    stored = tl.sum(bits << (7 - tl.arange(0, 8)), 3).to(tl.uint8)
    byte = tl.arange(0, V.columns // 8)[None, None, :]
    offsets = tile.row * ((word(launch, WIDTH) * V.align + 7) >> 3) + (tile.column >> 3) + byte
    tl.store(
        pointer(launch, SINK, V.sink) + offsets, stored, (byte * 8 < tile.length) & (tile.row < word(launch, ROWS))
    )


@triton.jit
def term_of(launch: Launch, row: tl.tensor, TERM: tl.constexpr) -> tl.tensor:
    if TERM.divides:
        row //= word(launch, TERM.inner_word)
    if TERM.wraps:
        row %= word(launch, TERM.size_word)
    return row // TERM.block * word(launch, TERM.stride_word)


@triton.jit
def _index(launch: Launch, tile: Tile, OPERAND: tl.constexpr) -> tl.tuple:
    """The operand's index for each row and block, and where it exists."""
    index = tl.zeros([1, 1, 1], tl.int64)
    exists = index == 0
    for term in tl.static_range(OPERAND.term_count):
        index = index + term_of(launch, tile.row, OPERAND.terms[term])
        exists = tile.row < word(launch, ROWS)
    if OPERAND.per == "block":
        index = index + tile.block * word(launch, OPERAND.stride_word)
        exists = exists & (tile.block * word(launch, BLOCK) < word(launch, WIDTH))
    return index, exists


@triton.jit
def load_operand(launch: Launch, tile: Tile, V: tl.constexpr, OPERAND: tl.constexpr) -> tl.tensor:
    index, exists = _index(launch, tile, OPERAND)
    start = pointer(launch, OPERAND.address, OPERAND.format)
    if OPERAND.per == "element":
        # Loaded at the tile's full shape, it takes the tile's layout and needs no trip through shared memory.
        offsets, mask = _span(tile, index * V.align + tl.zeros_like(tile.row), V, 1)
        stored = tl.load(start + offsets, exists & mask, 0.0)
    else:
        # Loaded with a column axis, it would be fetched again for each column that a thread holds.
        SHAPE: tl.constexpr = [index.shape[0], index.shape[1]]
        stored = tl.load(start + tl.reshape(index, SHAPE), tl.reshape(exists, SHAPE), 1.0)[:, :, None]
    return widen(stored, OPERAND.format)


@triton.jit
def store_operand(values: tl.tensor, launch: Launch, tile: Tile, OPERAND: tl.constexpr, SHIFT: tl.constexpr) -> None:
    index, exists = _index(launch, tile, OPERAND)
    index, values = tl.broadcast(index, values)
    at = pointer(launch, OPERAND.address, OPERAND.format) + (index + SHIFT)
    tl.store(at, values, exists & (tile.row < word(launch, ROWS)))
