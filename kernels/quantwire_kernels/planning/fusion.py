"""Finds a rows-by-width view of an N-D tensor under which a run of primitives is one pass."""

from collections.abc import Sequence
from math import prod
from typing import Literal, NamedTuple

from quantwire_kernels.plan import BLOCK_REDUCTIONS, NORMS, TILE_WIDTH, Access, Buffer, Instruction, Term
from quantwire_protocol.tensor import WHOLE, Shape


class Operand(NamedTuple):
    """A dense array with one value for each block of x. Broadcasts and single axes are blocks too."""

    buffer: Buffer
    blocks: Shape


class Primitive(NamedTuple):
    """An instruction, before it has a view."""

    kind: str
    operands: tuple[Operand, ...] = ()
    number: float = 0
    dtype: str = ""
    axis: int = 0
    """A norm's first axis."""


class View(NamedTuple):
    split: int
    """The first axis that belongs to the columns."""
    width: int
    block: int
    flat: bool = False


def block_counts(shape: Shape, blocks: Shape) -> Shape:
    return tuple(-(-size // block) if block else 1 for size, block in zip(shape, blocks, strict=True))


def ranges_per_block(shape: Shape, blocks: Shape) -> int:
    """One for each row of a block, and a few spare where a round stride would put all blocks in one cache set."""
    rows = prod(min(block or size, size) for size, block in zip(shape[:-1], blocks[:-1], strict=True))
    return rows if rows % 32 else rows + 8


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _run_length(shape: Shape, blocks: Shape, split: int) -> int | None:
    """How many columns in a row share a value (WHOLE if all do), or None if no one number says."""
    axes = [(size, block) for size, block in zip(shape[split:], blocks[split:], strict=True) if size != 1]
    run = 1
    while axes and axes[-1][1] == WHOLE:
        run *= axes.pop()[0]
    if not axes:
        return WHOLE
    size, block = axes.pop()
    if axes and (size % block or any(outer != 1 for _, outer in axes)):
        return None
    return run * block


def _view_at(shape: Shape, primitives: Sequence[Primitive], split: int) -> View | None:
    width = prod(shape[split:])
    blocks = set()
    for primitive in primitives:
        for operand in primitive.operands:
            run = _run_length(shape, operand.blocks, split)
            if run is None:
                return None
            if run > 1 or primitive.kind in BLOCK_REDUCTIONS:
                blocks.add(run or width)
    return View(split, width, blocks.pop() if blocks else width) if len(blocks) < 2 else None


def find_view(shape: Shape, primitives: Sequence[Primitive]) -> View | None:
    """Any one primitive has a view. Which one never depends on the size of the leading axis."""
    if norms := [primitive.axis for primitive in primitives if primitive.kind in NORMS]:
        view = _view_at(shape, primitives, norms[0]) if len(set(norms)) == 1 else None
        if view is None or (len(norms) == 1 and view.block == view.width):
            return view
        padded = next_power_of_two(-(-view.width // view.block)) * next_power_of_two(view.block)
        return view if padded <= TILE_WIDTH else None
    if any(primitive.kind in BLOCK_REDUCTIONS for primitive in primitives):
        view = _view_at(shape, primitives, len(shape) - 1)
        return view and view._replace(flat=len(shape) == 1)
    if not any(any(operand.blocks) for primitive in primitives for operand in primitive.operands):
        return View(0, prod(shape), prod(shape), flat=True)
    last = max((axis for axis, size in enumerate(shape) if size > 1), default=0)
    for split in range(min(1, last), last):
        if (view := _view_at(shape, primitives, split)) and view.block == view.width:
            return view
    return _view_at(shape, primitives, last)


def _row_terms(shape: Shape, blocks: Shape, stride: int, member_stride: int) -> tuple[Term, ...]:
    """With a `member_stride`, the rows of a block each get a place of their own within it."""
    terms: list[Term] = []
    inner = 1
    for axis in reversed(range(len(shape))):
        size, block = shape[axis], blocks[axis]
        wrap = size if axis else 0
        spread = member_stride if block != 1 else 0
        if spread:
            terms.append(Term(inner, wrap, 1, spread))
            member_stride *= min(block or size, size)
        if block != WHOLE and (size > 1 or axis == 0):
            term = Term(inner, wrap, block, stride - spread * block)
            if terms and block == 1 and _continues(terms[-1], term):
                previous = terms.pop()
                term = previous._replace(size=previous.size * wrap)
            terms.append(term)
            stride *= -(-size // block)
        inner *= size
    return tuple(terms)


def _continues(inner: Term, outer: Term) -> bool:
    adjacent = inner.inner * inner.size == outer.inner
    return inner.block == 1 and adjacent and inner.stride * inner.size == outer.stride


def _access(shape: Shape, view: View, operand: Operand, kind: str) -> Access:
    run = _run_length(shape, operand.blocks, view.split)
    per: Literal["row", "block", "element"] = "block"
    if kind not in BLOCK_REDUCTIONS and run in (WHOLE, 1):
        per = "element" if run else "row"
    # A range is a pair, and the pairs of all the rows in a block lie together for a later pass to fit.
    pair = 2 if kind == "range" else 0
    stride = pair * ranges_per_block(shape, operand.blocks) or 1
    per_row = prod(block_counts(shape, operand.blocks)[view.split :])
    terms = _row_terms(shape[: view.split], operand.blocks, per_row * stride, pair)
    return Access(operand.buffer, terms, per, stride)


def instruction(shape: Shape, view: View, primitive: Primitive) -> Instruction:
    operands = tuple(_access(shape, view, operand, primitive.kind) for operand in primitive.operands)
    return Instruction(primitive.kind, operands, primitive.number, primitive.dtype)
