"""Splits a pass into what the kernel is compiled for and what it is told at launch, and chooses its tiling.

Nothing in a variant depends on the number of rows or on the numbers that arithmetic uses.
"""

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from quantwire_kernels.backends.gpu.casts import Format, format_of
from quantwire_kernels.backends.gpu.memory import Head
from quantwire_kernels.plan import (
    BLOCK_REDUCTIONS,
    NORMS,
    TILE_WIDTH,
    Access,
    Buffer,
    Grid,
    Instruction,
    Pass,
    Primitive,
    next_power_of_two,
)
from quantwire_kernels.sizes import MANY_ROWS, size_at
from quantwire_protocol.dtypes import BITS

_FLAT_MULTIPLE = 16


@dataclass(frozen=True)
class StaticTerm:
    """A `RowTerm`, with the places among the launch's words of what is not compiled in."""

    inner_word: int
    size_word: int
    stride_word: int
    divides: bool
    wraps: bool
    block: int


@dataclass(frozen=True)
class StaticAccess:
    address: int
    format: Format
    per: str
    stride_word: int
    start_word: int
    terms: tuple[StaticTerm, ...]
    at_hand: str
    """`scale` or `zero_point` if this pass has just fitted it, and so need not load it."""

    term_count = property(lambda self: len(self.terms))


@dataclass(frozen=True)
class StaticInstruction:
    primitive: str
    number_word: int
    format: Format
    operands: tuple[StaticAccess, ...]
    sees_zero_padding: bool
    """A masked load gives zeros, but an instruction before this one, or a flat pass's rounded width, spoils them."""

    operand_count = property(lambda self: len(self.operands))
    first = property(lambda self: self.operands[0])
    second = property(lambda self: self.operands[1])
    last = property(lambda self: self.operands[-1])
    is_by_element = property(lambda self: any(operand.per == "element" for operand in self.operands))
    is_norm = property(lambda self: self.primitive in NORMS)
    reduces_blocks = property(lambda self: self.primitive in BLOCK_REDUCTIONS)
    is_symmetric = property(lambda self: self.primitive == Primitive.FIT and len(self.operands) == 1)


class Tiling(NamedTuple):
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
    code: tuple[StaticInstruction, ...]
    rows: int
    blocks: int
    columns: int
    warps: int
    loops: bool
    chunked: bool
    """Several programs share a block's columns."""
    blocked: bool
    banded: bool
    flat: bool
    align: int
    """Divides the width and the block."""
    vector: int
    """Elements in one access."""
    capability: int
    """The GPU's compute capability, or 0 in the interpreter."""

    code_length = property(lambda self: len(self.code))
    packs = property(lambda self: any(each.primitive == Primitive.PACK_SIGNS for each in self.code))
    summarizes = property(lambda self: any(each.primitive == Primitive.SUMMARIZE for each in self.code))
    gathers = property(lambda self: any(each.primitive == Primitive.GATHER for each in self.code))
    has_sink = property(lambda self: self.sink is not None)


class Stretch(NamedTuple):
    """So many programs in a row work on so many elements in a row."""

    programs: int
    elements: int


class Specialisation(NamedTuple):
    """A launch's words are its head, then these of the plan's numbers, then these words."""

    variant: Variant
    buffers: tuple[Buffer, ...]
    numbers: tuple[int, ...]
    words: tuple[int, ...]


class Coverage(NamedTuple):
    """How programs cover one call's elements."""

    head: Head
    programs: int
    stretch: Stretch
    overruns: bool
    """Whether it reads or writes the padding of its buffers."""


def _warps(elements: int) -> int:
    """With more than 8, a thread may have 128 registers, and the widest layer norm spills."""
    return min(max(elements // 1024, 1), 8)


def _fits_extents(pass_: Pass) -> bool:
    """The small second pass of a scale for the whole tensor. Its width follows the row count."""
    return pass_.flat and not pass_.sink and Primitive.FIT in pass_.primitives


def choose_tiling(pass_: Pass) -> Tiling:
    grid = pass_.grid(MANY_ROWS)
    columns, blocks = (
        max(next_power_of_two(grid.block), 8 if pass_.packs else 2),
        next_power_of_two(-(-grid.width // grid.block)),
    )
    if pass_.primitives & NORMS and columns <= TILE_WIDTH:
        rows = max(1, 1024 // (blocks * columns))
        return Tiling(rows, blocks, columns, _warps(rows * blocks * columns))
    if _fits_extents(pass_):
        return Tiling(1, 1, 2048, 4, loops=True)
    if pass_.primitives & (NORMS | BLOCK_REDUCTIONS):
        if pass_.flat or columns > TILE_WIDTH:
            return Tiling(1, 1, 8192, 16, loops=True) if columns > 2048 else Tiling(1, 4096 // columns, columns, 4)
        blocks = min(blocks, max(1, 1024 // columns))
        rows = max(1, 2048 // (blocks * columns))
        return Tiling(rows, blocks, columns, _warps(2 * rows * blocks * columns))
    if pass_.flat:
        return Tiling(1, 1, 2048, 4)
    columns = min(columns, 32 if Primitive.GATHER in pass_.primitives else 256)  # Transposing wants a square tile.
    if Primitive.SUMMARIZE in pass_.primitives:  # It keeps much for each element.
        return Tiling(1024 // columns, 1, columns, 4)
    blocks = min(blocks, 256 // columns)
    return Tiling(2048 // (blocks * columns), blocks, columns, 4)


class _Arguments:
    """Numbers a pass's buffers and run-time values in the order in which the kernel finds them."""

    def __init__(self, pass_: Pass, align: int, capability: int) -> None:
        self.buffers = [pass_.source, pass_.sink or pass_.source]
        self.numbers: list[int] = []
        self.words: list[int] = []
        self._first_word = len(Head._fields) + sum(each.number is not None for each in pass_.code)
        self._align = align
        self._capability = capability
        self._at_hand: dict[Buffer, str] = {}

    def _word(self, value: int) -> int:
        self.words.append(value)
        return self._first_word + len(self.words) - 1

    def _access(self, access: Access) -> StaticAccess:
        unit = self._align if access.per == "element" else 1
        terms = tuple(
            StaticTerm(self._word(inner), self._word(size), self._word(stride // unit), inner > 1, size > 0, block)
            for inner, size, block, stride in access.terms
        )
        self.buffers.append(access.buffer)
        return StaticAccess(
            address=len(self.buffers) - 1,
            format=format_of(access.buffer.dtype, self._capability),
            per=access.per,
            stride_word=self._word(access.stride),
            start_word=self._word(access.start),
            terms=terms,
            at_hand=self._at_hand.get(access.buffer, ""),
        )

    def instruction(self, instruction: Instruction, sees_zero_padding: bool) -> StaticInstruction:
        operands = tuple(map(self._access, instruction.operands))
        if instruction.primitive is Primitive.FIT:
            buffers = [access.buffer for access in instruction.operands]
            self._at_hand = dict(zip(buffers, ("scale", "zero_point"), strict=False))
        if instruction.number is not None:
            self.numbers.append(instruction.number)
        return StaticInstruction(
            primitive=instruction.primitive.value,
            number_word=len(Head._fields) + len(self.numbers) - 1,
            format=format_of(instruction.dtype or "float32", self._capability),
            operands=operands,
            sees_zero_padding=sees_zero_padding,
        )


def _width_and_block(grid: Grid, *, flat: bool, blocked: bool) -> tuple[int, int]:
    width = grid.width + -grid.width % _FLAT_MULTIPLE if flat else grid.width
    return width, grid.block if blocked else width


def specialise(pass_: Pass, capability: int, tiling: Tiling | None = None) -> Specialisation:
    tiling = tiling or choose_tiling(pass_)
    blocked = pass_.block != pass_.width or (pass_.flat and Primitive.EXTENT in pass_.primitives)
    width, block = _width_and_block(pass_.grid(MANY_ROWS), flat=pass_.flat, blocked=blocked)
    pitches = size_at(pass_.pitch, 2), size_at(pass_.pitch, 3)  # What divides both divides it at any row count.
    align = 1 if _fits_extents(pass_) else gcd(width, block, _FLAT_MULTIPLE, tiling.columns, *pitches)
    if Primitive.SUMMARIZE in pass_.primitives and align < _FLAT_MULTIPLE:  # Its pitch may follow the row count.
        align = 1
    arguments = _Arguments(pass_, align, capability)
    code = tuple(arguments.instruction(each, index == 0 and not pass_.flat) for index, each in enumerate(pass_.code))
    variant = Variant(
        source=format_of(pass_.source.dtype, capability),
        sink=pass_.sink and format_of(pass_.sink.dtype, capability),
        code=code,
        **tiling._asdict(),
        chunked=not pass_.primitives & (NORMS | BLOCK_REDUCTIONS) and (pass_.flat or block > tiling.columns),
        blocked=blocked,
        banded=pass_.bands is not None,
        flat=pass_.flat,
        align=align,
        vector=128 // max(BITS[buffer.dtype] for buffer in arguments.buffers[:2]),
        capability=capability,
    )
    return Specialisation(variant, tuple(arguments.buffers), tuple(arguments.numbers), tuple(arguments.words))


def coverage(variant: Variant, grid: Grid) -> Coverage:
    (width, block), bands = _width_and_block(grid, flat=variant.flat, blocked=variant.blocked), grid.bands
    head = Head(
        rows=grid.rows,
        width=width // variant.align,
        block=block // variant.align,
        block_tiles=-(-width // (block * variant.blocks)),
        chunks=-(-min(block, width) // variant.columns) if variant.chunked else 1,
        flat_width=grid.width,
        band_rows=bands.rows if bands else 0,
        band_period=bands.period if bands else 0,
        pitch=(grid.pitch or width) // variant.align,
    )
    across = head.block_tiles * head.chunks
    stretch = Stretch(across, variant.rows * grid.width)
    if grid.rows == 1 and variant.chunked and not variant.blocked:
        stretch = Stretch(1, variant.columns)
    programs = (bands.within(grid.rows) if bands else -(-grid.rows // variant.rows)) * across
    return Coverage(head, programs, stretch, overruns=width != grid.width)
