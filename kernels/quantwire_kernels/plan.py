"""A plan: all that a back end is told about a call.

A pass sees its tensor as `rows` by `width`. It widens each element of `source` to the `work` type, applies
`code`, and narrows the result into `sink`. Sizes may follow x's rows, and numbers stand apart from the code, so a
plan runs with a `Binding`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Literal, NamedTuple

import numpy as np

from quantwire_kernels.sizes import Size, blocks_in, size_at
from quantwire_protocol.dtypes import BITS, byte_size
from quantwire_protocol.tensor import Spec


class Primitive(StrEnum):
    """Each back end names every one of these, and has no branch for the rest."""

    ADD = auto()
    """Like the next five: by the operand, or by `number` if there is none."""
    SUB = auto()
    MUL = auto()
    DIV = auto()
    MAXIMUM = auto()
    """With a NaN, it may give either side."""
    COPYSIGN = auto()
    RINT = auto()
    """Round to the nearest integer, ties to even."""
    FLOOR = auto()
    """Like RINT, it need be exact only within the range of the quantized types."""
    ONE_FOR_ZERO = auto()
    PACK_SIGNS = auto()
    """Last in its pass: a bit for each element above zero, the first in the top bit. Each row ends on a byte."""
    CAST = auto()
    """Round to `dtype`, saturating if it is a quantized type. NaN becomes 0 where it has no code.

    To float8_e8m0fnu it keeps the exponent alone, and so rounds a magnitude down.
    """
    LOOKUP = auto()
    """Replace each element, an unsigned code, by that entry of the operand."""
    FLAG_NAN = auto()
    """Set the operand, the plan's status word, if any element is NaN."""
    CENTER = auto()
    """Like RMS and L2: normalise each row, with `number` as epsilon. Two operands receive mean and variance."""
    RMS = auto()
    L2 = auto()
    FIT = auto()
    """Store the scale (and zero point, given a second operand) that fits each block, and zero, to `dtype`."""
    EXTENT = auto()
    """Store how far each block reaches below and above zero: in two operands, or side by side in one."""
    SEARCH = auto()
    """Store for each whole block of SEARCH_BLOCK the float8_e4m3fn scale at which float4_e2m1fn changes it least.

    It tries the code of `peak / 6` plus each of SEARCH_STEPS, and takes the first of the best.
    """
    GATHER = auto()
    """Alone in its pass: copies to each row and column the source's element at the sum of two operands' indices.

    The first one's terms take the row. The second one's take the column, or its entry in a third operand, of uint32.
    Elements keep their bits, and 4-bit ones become bytes.
    """
    COLUMN_BOUNDS = auto()
    """Store side by side each column's least and greatest value in each band of rows, or NaN if it holds one.

    It is alone in its pass, and its operand is dense: bands by columns by two.
    """
    SUMMARIZE = auto()
    """As COLUMN_BOUNDS, but five float64s: the count, the least, the greatest, the mean and the squares about it.

    A period has `pitch` elements, so its last row may be short. Beside a count of zero, the rest mean nothing.
    """
    MERGE = auto()
    """Alone in its pass: merges each block's summaries over all rows, into min, max, mean and variance."""


ARITHMETIC = frozenset({Primitive.ADD, Primitive.SUB, Primitive.MUL, Primitive.DIV})
NORMS = frozenset({Primitive.CENTER, Primitive.RMS, Primitive.L2})
BLOCK_REDUCTIONS = frozenset({Primitive.FIT, Primitive.EXTENT, Primitive.SEARCH})
SEARCH_BLOCK, SEARCH_STEPS = 16, range(-2, 7)
SEARCH_MAGIC = 1.5 * 2**15
"""Adding and subtracting it rounds a change to a multiple of 2**-8. A block's squares then sum exactly in any order."""
SCALE_CODES = range(1, 0x7F)
"""Those of float8_e4m3fn that are above zero."""
SUMMARY_VALUES = 5
SUMMARIZED_DTYPES = ("float64", "float32", "float16", "bfloat16")

MAIN, FIRST_INPUT = range(2)
"""A plan's spaces: y's, one for each input, and then its own."""

BYTE_DTYPES = frozenset(dtype for dtype, bits in BITS.items() if bits >= 8)
"""What an operand may be, unless its back end takes less."""
PADDING = 128
"""Spaces start at multiples of this, so a kernel may round a buffer's length up to 16 elements."""
TILE_WIDTH = 16384
"""The widest row that a back end must be able to hold whole, with several norms or with blocks inside it."""
MIN_SCALE = float(np.finfo(np.float32).smallest_normal)
"""The least scale that FIT gives: a subnormal one is too coarse to keep values from saturating."""
SHRINK, GROW = 2.0**-80, 2.0**100
"""A row whose float32 squares overflow, or vanish, is normalised again at one of these scales."""
VANISHING_SQUARES, GROWABLE_MEAN = 2.0**-80, 2.0**-16
"""Squares vanish if their sum, with epsilon, is below the first. Only a constant row has a mean above the second."""
SAFE_LENGTHS, WIDE_RESCALE = (2.0**-400, 2.0**500), 2.0**600
"""Outside these, float64 squares vanish or overflow, and the row is normalised again at another scale."""


def padded(size: int) -> int:
    return size + -size % PADDING


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Buffer(NamedTuple):
    """Elements from the start of a space."""

    space: int
    dtype: str
    length: Size

    def bytes_at(self, rows: int) -> int:
        return byte_size(self.dtype, size_at(self.length, rows))


class OwnSpace(NamedTuple):
    """For scratch, or for an output other than y."""

    buffer: Buffer
    is_scratch: bool


class RowTerm(NamedTuple):
    """Adds `row // inner % size // block * stride` to an index; a size of 0 means no wrapping."""

    inner: int
    size: int
    block: int
    stride: int


class Access(NamedTuple):
    """An operand's index: the row's terms, plus `stride` for each block or element along the row."""

    buffer: Buffer
    terms: tuple[RowTerm, ...] = ()
    per: Literal["row", "block", "element"] = "row"
    stride: int = 1
    start: int = 0
    """GATHER adds it."""


class Instruction(NamedTuple):
    primitive: Primitive
    operands: tuple[Access, ...] = ()
    number: int | None = None
    """Which of the plan's numbers."""
    dtype: str = ""


class Bands(NamedTuple):
    """Runs of `rows` rows, which start afresh every `period` rows. The last one of a period may be short."""

    rows: Size
    period: Size

    @property
    def per_period(self) -> Size:
        return blocks_in(self.period, self.rows)

    def within(self, rows: int) -> int:
        return int(rows // self.period * self.per_period)


class Grid(NamedTuple):
    """A pass's sizes in one call."""

    rows: int
    width: int
    block: int
    bands: Bands | None
    pitch: int


class Pass(NamedTuple):
    source: Buffer
    code: tuple[Instruction, ...]
    sink: Buffer | None
    work: str
    rows: Size
    width: Size
    block: Size
    """Equal to `width` unless the code works in blocks. A row's last block may be short."""
    flat: bool = False
    """One row that stands for a whole tensor, so its width changes with the caller's row count."""
    bands: Bands | None = None
    pitch: Size = 0
    """If the source is not dense: its elements from one row to the next or, with bands, from one period to the next."""

    @property
    def primitives(self) -> frozenset[Primitive]:
        return frozenset(instruction.primitive for instruction in self.code)

    @property
    def packs(self) -> bool:
        return Primitive.PACK_SIGNS in self.primitives

    def grid(self, rows: int) -> Grid:
        bands = self.bands and Bands(size_at(self.bands.rows, rows), size_at(self.bands.period, rows))
        return Grid(
            size_at(self.rows, rows),
            size_at(self.width, rows),
            size_at(self.block, rows),
            bands,
            size_at(self.pitch, rows),
        )


class Number(NamedTuple):
    path: str
    """The argument that gives it, if one does."""
    value: float
    convert: Callable[[float], float]
    """Refuses a value, or returns it as the instruction takes it."""


class Given(NamedTuple):
    position: int
    spec: Spec


class ValueRule(NamedTuple):
    """A rule on the values of inputs and numbers, which dtypes and shapes cannot settle."""

    require: Callable[..., object]
    given: tuple[Given | int, ...]
    """What it takes, in order. An int says which of the plan's numbers."""


class Output(NamedTuple):
    name: str
    spec: Spec
    space: int


@dataclass(frozen=True, slots=True)
class Plan:
    outputs: tuple[Output, ...]
    main: Buffer | None
    own: tuple[OwnSpace, ...]
    numbers: tuple[Number, ...]
    zeroed: tuple[Buffer, ...]
    """Cleared before the first pass."""
    passes: tuple[Pass, ...]
    rules: tuple[ValueRule, ...]
    status: Buffer | None
    nan_refusal: str
    """The message if `status` is set."""
