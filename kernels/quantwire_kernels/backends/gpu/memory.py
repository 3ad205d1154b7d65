"""Where a program's tile lies, and how it and its operands are loaded and stored.

A tile has shape [rows, blocks, columns]. A pass without blocks has one block a row. Offsets are int64, and
are worked out once a row or block; only `+ column` is done for each element.
"""

import triton
import triton.language as tl

from quantwire_kernels.backends.gpu.casts import as_float, narrow, widen

# The first words of a launch. Widths are in units of the variant's alignment, which is how Triton learns it.
ROWS, WIDTH, BLOCK, BLOCK_TILES, CHUNKS, FLAT_WIDTH = (tl.constexpr(index) for index in range(6))
SOURCE, SINK = tl.constexpr(0), tl.constexpr(1)


@triton.jit
def word(words: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    return tl.cast(words[INDEX], tl.int64)


@triton.jit
def number(words: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    return as_float(word(words, INDEX))


@triton.jit
def pointer(addresses: tl.tuple, INDEX: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.cast(addresses[INDEX], tl.pointer_type(FORMAT.storage)), 16)


@triton.jit
def place(words: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """This program's rows and blocks, and its first column within a block."""
    program = tl.program_id(0)
    start = tl.cast(0, tl.int64)
    block = tl.arange(0, V.blocks).to(tl.int64)[None, :, None]
    if V.chunked:
        chunks = word(words, CHUNKS).to(tl.int32)
        start, program = (program % chunks).to(tl.int64) * V.columns, program // chunks
    if V.blocked:
        tiles = word(words, BLOCK_TILES).to(tl.int32)
        block, program = block + (program % tiles).to(tl.int64) * V.blocks, program // tiles
    return program.to(tl.int64) * V.rows + tl.arange(0, V.rows)[:, None, None], block, start


@triton.jit
def tile_at(words: tl.tuple, row: tl.tensor, block: tl.tensor, start: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Rows, blocks, each block's first column, how many columns it has, and which elements count."""
    first = block * word(words, BLOCK) + start // V.align
    left = tl.minimum(word(words, BLOCK) - start // V.align, word(words, WIDTH) - first)
    length = tl.maximum(tl.minimum(left, V.columns // V.align), 0).to(tl.int32) * V.align
    exact = length
    if V.flat:  # Its width was rounded up, into the buffers' padding, to keep the accesses wide.
        exact = tl.minimum(length, word(words, FLAT_WIDTH) - first * V.align).to(tl.int32)
    return row, block, first * V.align, length, tl.arange(0, V.columns)[None, None, :] < exact


@triton.jit
def _span(tile: tl.tuple, base: tl.tensor, V: tl.constexpr, PACK: tl.constexpr) -> tl.tuple:
    """The offsets of the tile's columns from `base`, `PACK` to a unit, and the mask of those that exist."""
    column = tl.arange(0, V.columns // PACK)[None, None, :]
    offsets = (base + tile[2]) // PACK + column
    # One access width for every tensor keeps them in one register layout.
    return tl.max_contiguous(offsets, [1, 1, V.vector // PACK]), column < tile[3] // PACK


@triton.jit
def load_source(addresses: tl.tuple, words: tl.tuple, tile: tl.tuple, V: tl.constexpr, HINT: tl.constexpr) -> tl.tensor:
    offsets, mask = _span(tile, tile[0] * word(words, WIDTH) * V.align, V, 1 + V.source.is_packed)
    at = pointer(addresses, SOURCE, V.source) + offsets
    stored = tl.load(at, mask & (tile[0] < word(words, ROWS)), 0.0, eviction_policy=HINT)
    if V.source.is_packed:
        stored = tl.reshape(tl.join(stored & 15, stored >> 4), [V.rows, V.blocks, V.columns])
    return widen(stored, V.source)


@triton.jit
def store_sink(values: tl.tensor, addresses: tl.tuple, words: tl.tuple, tile: tl.tuple, V: tl.constexpr) -> None:
    stored = narrow(values, V.sink)
    if V.sink.is_packed:
        if V.flat:
            stored = tl.where(tile[4], stored, 0)
        low, high = tl.split(tl.reshape(stored, [V.rows, V.blocks, V.columns // 2, 2]))
        stored = low | high << 4
    offsets, mask = _span(tile, tile[0] * word(words, WIDTH) * V.align, V, 1 + V.sink.is_packed)
    tl.store(pointer(addresses, SINK, V.sink) + offsets, stored, mask & (tile[0] < word(words, ROWS)))


@triton.jit
def _term(words: tl.tuple, row: tl.tensor, TERM: tl.constexpr) -> tl.tensor:
    if TERM.divides:
        row //= word(words, TERM.word)
    if TERM.wraps:
        row %= word(words, TERM.word + 1)
    return row // TERM.block * word(words, TERM.word + 2)


@triton.jit
def _index(words: tl.tuple, tile: tl.tuple, OPERAND: tl.constexpr) -> tl.tuple:
    """The operand's index for each row and block, and where it exists."""
    index = tl.zeros([1, 1, 1], tl.int64)
    exists = index == 0
    for term in tl.static_range(OPERAND.term_count):
        index = index + _term(words, tile[0], OPERAND.terms[term])
        exists = tile[0] < word(words, ROWS)
    if OPERAND.per == "block":
        index = index + tile[1] * word(words, OPERAND.stride_word)
        exists = exists & (tile[1] * word(words, BLOCK) < word(words, WIDTH))
    return index, exists


@triton.jit
def load_operand(
    addresses: tl.tuple, words: tl.tuple, tile: tl.tuple, V: tl.constexpr, OPERAND: tl.constexpr
) -> tl.tensor:
    index, exists = _index(words, tile, OPERAND)
    start = pointer(addresses, OPERAND.address, OPERAND.format)
    if OPERAND.per == "element":
        # Loaded at the tile's full shape, it takes the tile's layout and needs no trip through shared memory.
        offsets, mask = _span(tile, index * V.align + tl.zeros_like(tile[0]), V, 1)
        stored = tl.load(start + offsets, exists & mask, 0.0)
    else:
        # Loaded with a column axis, it would be fetched again for each column that a thread holds.
        SHAPE: tl.constexpr = [index.shape[0], index.shape[1]]
        stored = tl.load(start + tl.reshape(index, SHAPE), tl.reshape(exists, SHAPE), 1.0)[:, :, None]
    return widen(stored, OPERAND.format)


@triton.jit
def store_operand(
    values: tl.tensor, addresses: tl.tuple, words: tl.tuple, tile: tl.tuple, OPERAND: tl.constexpr, SHIFT: tl.constexpr
) -> None:
    index, exists = _index(words, tile, OPERAND)
    index, values = tl.broadcast(index, values)
    at = pointer(addresses, OPERAND.address, OPERAND.format) + (index + SHIFT)
    tl.store(at, values, exists & (tile[0] < word(words, ROWS)))
