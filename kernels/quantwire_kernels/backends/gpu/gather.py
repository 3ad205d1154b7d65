"""Copies a tile of elements from wherever the sum of a row's index and a column's points."""

import triton
import triton.language as tl

from quantwire_kernels.backends.gpu.memory import ROWS, SINK, SOURCE, WIDTH, Launch, Origin, pointer, term_of, word


@triton.jit
def _index(launch: Launch, position: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    index = tl.zeros_like(position) + word(launch, OPERAND.start_word)
    for term in tl.static_range(OPERAND.term_count):
        index += term_of(launch, position, OPERAND.terms[term])
    return index


@triton.jit
def gather(origin: Origin, launch: Launch, V: tl.constexpr, CODE: tl.constexpr) -> None:
    width = word(launch, WIDTH) * V.align
    column = origin.start + tl.arange(0, V.columns)[None, None, :]
    exists, position = (origin.row < word(launch, ROWS)) & (column < width), column
    if CODE.operand_count == 3:
        position = tl.load(pointer(launch, CODE.last.address, CODE.last.format) + column, column < width, 0).to(
            tl.int64
        )
    index = _index(launch, origin.row, CODE.first) + _index(launch, position, CODE.second)
    if V.source.is_packed:
        pairs = tl.load(pointer(launch, SOURCE, V.source) + (index >> 1), exists, 0)
        stored = tl.where((index & 1) == 0, pairs & 15, pairs >> 4)
    else:
        stored = tl.load(pointer(launch, SOURCE, V.source) + index, exists, 0)
    tl.store(pointer(launch, SINK, V.sink) + origin.row * width + column, stored, exists)
