"""Finds a rows-by-width view of an N-D tensor under which a run of primitives is one pass."""

from collections.abc import Sequence
from math import prod
from typing import Literal, NamedTuple

from quantwire_kernels.plan import (
    BLOCK_REDUCTIONS,
    NORMS,
    TILE_WIDTH,
    Access,
    Buffer,
    Instruction,
    Primitive,
    RowTerm,
    next_power_of_two,
)
from quantwire_kernels.sizes import blocks_in
from quantwire_protocol.tensor import WHOLE, Blocks, Shape

_SHORT_ROW = 16
"""Rows this short cost more to index than blocks of the same length do."""


class Operand(NamedTuple):
    """A dense array with one value for each block of x. Broadcasts and single axes are blocks too."""

    buffer: Buffer
    blocks: Blocks


class Pending(NamedTuple):
    """An instruction, before it has a view."""

    primitive: Primitive
    operands: tuple[Operand, ...] = ()
    number: int | None = None
    dtype: str = ""
    axis: int = 0
    """A norm's first axis."""


class View(NamedTuple):
    split: int
    """The first axis that belongs to the columns."""
    width: int
    block: int
    flat: bool = False


def block_counts(shape: Shape, blocks: Blocks) -> Shape:
    return tuple(1 if block is WHOLE else blocks_in(size, block) for size, block in zip(shape, blocks, strict=True))


def _run_length(shape: Shape, blocks: Blocks, split: int) -> int | Literal["row", "uneven"]:
    """How many columns in a row share a value: so many, all of the row, or no one number."""
    axes = [(size, block) for size, block in zip(shape[split:], blocks[split:], strict=True) if size != 1]
    run = 1
    while axes:
        size, block = axes.pop()
        if block is not WHOLE:
            is_uneven = axes and (size % block or any(outer != 1 for _, outer in axes))
            return "uneven" if is_uneven else run * block
        run *= size
    return "row"


def _view_at(shape: Shape, pending: Sequence[Pending], split: int) -> View | None:
    width = prod(shape[split:])
    blocks = set()
    for each in pending:
        for operand in each.operands:
            run = _run_length(shape, operand.blocks, split)
            if run == "uneven":
                return None
            if run not in ("row", 1) or each.primitive in BLOCK_REDUCTIONS:
                blocks.add(width if run == "row" else run)
    return View(split, width, blocks.pop() if blocks else width) if len(blocks) < 2 else None


def find_view(shape: Shape, pending: Sequence[Pending], *, is_truncated: bool = False) -> View | None:
    """Any one primitive on a dense tensor has a view. Which one never depends on the size of the leading axis."""
    packs, last = any(each.primitive is Primitive.PACK_SIGNS for each in pending), len(shape) - 1
    view = _free_view(shape, pending)
    if view and view.split != last and (is_truncated or (packs and shape[last] % 8)):  # Rows must be the last axis.
        view = None if any(each.primitive in NORMS for each in pending) else _view_at(shape, pending, last)
    return None if view and packs and view.block != view.width else view


def _free_view(shape: Shape, pending: Sequence[Pending]) -> View | None:
    if norms := [each.axis for each in pending if each.primitive in NORMS]:
        view = _view_at(shape, pending, norms[0]) if len(set(norms)) == 1 else None
        if view is None or (len(norms) == 1 and view.block == view.width):
            return view
        padded = next_power_of_two(blocks_in(view.width, view.block)) * next_power_of_two(view.block)
        return view if padded <= TILE_WIDTH else None
    if any(each.primitive in BLOCK_REDUCTIONS for each in pending):
        view = _view_at(shape, pending, len(shape) - 1)
        return view and view._replace(flat=len(shape) == 1)
    if all(block is WHOLE for each in pending for operand in each.operands for block in operand.blocks):
        return View(0, prod(shape), prod(shape), flat=True)
    last = max((axis for axis, size in enumerate(shape) if size != 1), default=0)
    for split in range(min(1, last), last):
        if (view := _view_at(shape, pending, split)) and (view.block == view.width or shape[last] < _SHORT_ROW):
            return view
    return _view_at(shape, pending, last)


def _row_terms(shape: Shape, blocks: Blocks, stride: int) -> tuple[RowTerm, ...]:
    terms: list[RowTerm] = []
    inner = 1
    for axis in reversed(range(len(shape))):
        size, block = shape[axis], blocks[axis]
        if block is not WHOLE and (axis == 0 or size > 1):
            term = RowTerm(inner, size if axis else 0, block, stride)
            if terms and block == 1 and _continues(terms[-1], term):
                previous = terms.pop()
                term = previous._replace(size=previous.size * term.size)
            terms.append(term)
            stride *= blocks_in(size, block)
        inner *= size
    return tuple(terms)


def _continues(inner: RowTerm, outer: RowTerm) -> bool:
    adjacent = inner.inner * inner.size == outer.inner
    return inner.block == 1 and adjacent and inner.stride * inner.size == outer.stride


def _access(shape: Shape, view: View, operand: Operand, pending: Pending) -> Access:
    run = _run_length(shape, operand.blocks, view.split)
    per: Literal["row", "block", "element"] = "block"
    if pending.primitive not in BLOCK_REDUCTIONS and run in ("row", 1):
        per = "row" if run == "row" else "element"
    stride = 2 if pending.primitive is Primitive.EXTENT and len(pending.operands) == 1 else 1
    per_row = prod(block_counts(shape, operand.blocks)[view.split :])
    return Access(operand.buffer, _row_terms(shape[: view.split], operand.blocks, per_row * stride), per, stride)


def instruction(shape: Shape, view: View, pending: Pending) -> Instruction:
    operands = tuple(_access(shape, view, operand, pending) for operand in pending.operands)
    return Instruction(pending.primitive, operands, pending.number, pending.dtype)
