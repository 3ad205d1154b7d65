"""Splits a pass into what the kernel is compiled for and what it is told at launch, and chooses its tile.

Nothing in a variant depends on the number of rows or on an argument's value.
"""

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import numpy as np

from quantwire_kernels.backends.gpu.casts import Format, format_of
from quantwire_kernels.plan import BLOCK_REDUCTIONS, NORMS, TILE_WIDTH, Access, Buffer, Instruction, Pass
from quantwire_kernels.planning.fusion import next_power_of_two
from quantwire_protocol.dtypes import BITS

_HEAD_WORDS = 6


@dataclass(frozen=True)
class Term:
    word: int
    """Where `inner`, `size` and `stride` are among the launch's words."""
    divides: bool
    wraps: bool
    block: int


@dataclass(frozen=True)
class Operand:
    address: int
    format: Format
    per: str
    stride_word: int
    terms: tuple[Term, ...]
    fitted: int
    """0 or 1 for the scale or zero point that this pass has just found, and so has at hand; else -1."""

    term_count = property(lambda self: len(self.terms))


@dataclass(frozen=True)
class Step:
    kind: str
    word: int
    format: Format
    operands: tuple[Operand, ...]
    sees_zero_padding: bool
    """A masked load gives zeros, but a step before this one, or a flat pass's rounded width, spoils them."""

    operand_count = property(lambda self: len(self.operands))
    first = property(lambda self: self.operands[0])
    second = property(lambda self: self.operands[1])
    is_by_element = property(lambda self: any(operand.per == "element" for operand in self.operands))
    is_norm = property(lambda self: self.kind in NORMS)
    is_range = property(lambda self: self.kind in BLOCK_REDUCTIONS)
    is_symmetric = property(lambda self: self.kind == "fit" and len(self.operands) == 1)


class Tile(NamedTuple):
    rows: int
    blocks: int
    columns: int
    warps: int
    loops: bool = False
    """A reduction is wider than the tile."""


@dataclass(frozen=True)
class Variant:
    source: Format
    sink: Format | None
    steps: tuple[Step, ...]
    rows: int
    blocks: int
    columns: int
    warps: int
    loops: bool
    chunked: bool
    """Several programs share a block's columns."""
    blocked: bool
    flat: bool
    align: int
    """Divides the width and the block."""
    vector: int
    """Elements in one access."""
    capability: int
    """The GPU's compute capability, or 0 in the interpreter."""

    step_count = property(lambda self: len(self.steps))
    has_sink = property(lambda self: self.sink is not None)


class Launch(NamedTuple):
    variant: Variant
    programs: int
    buffers: tuple[Buffer, ...]
    words: tuple[int, ...]


def _warps(elements: int) -> int:
    return min(max(elements // 1024, 1), 16)


def _fits_ranges(step: Pass) -> bool:
    """The small second pass of a scale that spans rows. Its width follows the row count."""
    return not step.sink and step.code[-1].kind == "fit"


def choose_tile(step: Pass) -> Tile:
    kinds = {instruction.kind for instruction in step.code}
    columns, blocks = max(next_power_of_two(step.block), 2), next_power_of_two(-(-step.width // step.block))
    if kinds.intersection(NORMS) and columns <= TILE_WIDTH:
        rows = max(1, 1024 // (blocks * columns))
        return Tile(rows, blocks, columns, _warps(rows * blocks * columns))
    if _fits_ranges(step):
        return Tile(1, 1, 2048, 4, loops=True) if step.flat else Tile(4, 1, 256, 4, loops=True)
    if kinds.intersection(NORMS + BLOCK_REDUCTIONS):
        if step.flat or columns > TILE_WIDTH:
            return Tile(1, 1, 8192, 16, loops=True) if columns > 2048 else Tile(1, 4096 // columns, columns, 4)
        blocks = min(blocks, max(1, 1024 // columns))
        rows = max(1, 2048 // (blocks * columns))
        return Tile(rows, blocks, columns, _warps(2 * rows * blocks * columns))
    if step.flat:
        return Tile(1, 1, 2048, 4)
    columns = min(columns, 256)
    blocks = min(blocks, 256 // columns)
    return Tile(2048 // (blocks * columns), blocks, columns, 4)


class _Arguments:
    """Numbers a pass's buffers and run-time values in the order in which the kernel finds them."""

    def __init__(self, step: Pass, align: int, capability: int) -> None:
        self.buffers = [step.source, step.sink or step.source]
        self.words = [0] * _HEAD_WORDS
        self._align = align
        self._capability = capability
        self._fitted: list[Buffer] = []

    def _add(self, *words: int) -> int:
        self.words += words
        return len(self.words) - len(words)

    def _operand(self, access: Access) -> Operand:
        unit = self._align if access.per == "element" else 1
        terms = tuple(
            Term(self._add(inner, size, stride // unit), inner > 1, size > 0, block)
            for inner, size, block, stride in access.terms
        )
        fitted = self._fitted.index(access.buffer) if access.buffer in self._fitted else -1
        self.buffers.append(access.buffer)
        format = format_of(access.buffer.dtype, self._capability)
        return Operand(len(self.buffers) - 1, format, access.per, self._add(access.stride), terms, fitted)

    def step(self, instruction: Instruction, sees_zero_padding: bool) -> Step:
        operands = tuple(map(self._operand, instruction.operands))
        if instruction.kind == "fit":
            self._fitted = [access.buffer for access in instruction.operands]
        word = self._add(int(np.float32(instruction.number).view(np.int32)))
        return Step(
            instruction.kind,
            word,
            format_of(instruction.dtype or "float32", self._capability),
            operands,
            sees_zero_padding,
        )


def describe(step: Pass, capability: int, tile: Tile | None = None) -> Launch:
    tile = tile or choose_tile(step)
    blocked = step.block != step.width or (step.flat and step.code != () and step.code[-1].kind == "range")
    width = step.width + -step.width % 16 if step.flat else step.width
    block = step.block if blocked else width
    align = 1 if _fits_ranges(step) else gcd(width, block, 16, tile.columns)
    arguments = _Arguments(step, align, capability)
    steps = tuple(arguments.step(each, index == 0 and not step.flat) for index, each in enumerate(step.code))
    chunked = not any(each.is_norm or each.is_range for each in steps) and (step.flat or block > tile.columns)
    block_tiles = -(-width // (block * tile.blocks))
    chunks = -(-min(block, width) // tile.columns) if chunked else 1
    arguments.words[:_HEAD_WORDS] = step.rows, width // align, block // align, block_tiles, chunks, step.width
    widest = max(BITS[buffer.dtype] for buffer in arguments.buffers[:2])
    sink = step.sink and format_of(step.sink.dtype, capability)
    variant = Variant(
        format_of(step.source.dtype, capability),
        sink,
        steps,
        *tile,
        chunked,
        blocked,
        step.flat,
        align,
        128 // widest,
        capability,
    )
    programs = -(-step.rows // tile.rows) * block_tiles * chunks
    return Launch(variant, programs, tuple(arguments.buffers), tuple(arguments.words))
