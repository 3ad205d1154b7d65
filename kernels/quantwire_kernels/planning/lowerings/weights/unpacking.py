"""Moves elements between the words that a checkpoint stores and a matrix of them."""

from math import prod

from quantwire_kernels.plan import Access, Buffer, Instruction, Pass, Primitive, RowTerm
from quantwire_kernels.planning.builder import PlanBuilder
from quantwire_protocol.dtypes import BITS
from quantwire_protocol.tensor import Shape
from quantwire_protocol.weights import IN, OUT, Order, Packing

_RAW = {4: "uint4", 8: "uint8", 16: "int16", 32: "int32", 64: "int64"}


def _every(stride: int, size: int = 0) -> RowTerm:
    return RowTerm(1, size, 1, stride)


def _gather(builder: PlanBuilder, shape: Shape, *operands: Access, sink: Buffer | None = None) -> Buffer:
    source = operands[0].buffer
    sink = sink or builder.allocate("uint8" if BITS[source.dtype] == 4 else source.dtype, prod(shape))
    raw_source, raw_sink = (each._replace(dtype=_RAW[BITS[each.dtype]]) for each in (source, sink))
    code, (rows, width) = (Instruction(Primitive.GATHER, operands),), shape
    builder.passes.append(Pass(raw_source, code, raw_sink, "float32", rows, width, width))
    return sink


def transposed(builder: PlanBuilder, source: Buffer, shape: Shape, sink: Buffer | None = None) -> Buffer:
    """`shape` is the result's."""
    return _gather(builder, shape, Access(source, (_every(1),)), Access(source, (_every(shape[0]),)), sink=sink)


def chosen_columns(builder: PlanBuilder, source: Buffer, shape: Shape, indices: Buffer) -> Buffer:
    """`source[:, indices]`. An index wraps, so one that changes after its check still cannot leave the source."""
    rows, columns = shape
    down, across = Access(source, (_every(columns),)), Access(source, (_every(1, columns),))
    return _gather(builder, (rows, indices.length), down, across, Access(indices._replace(dtype="uint32")))


def _along_packed_axis(source: Buffer, order: Order, per_word: int, stride: int) -> Access:
    words = RowTerm(1, 0, per_word, stride)
    match order:
        case Order.LOW_FIRST:
            return Access(source, (words, _every(1, per_word)))
        case Order.HIGH_FIRST:
            return Access(source, (words, _every(-1, per_word)), start=per_word - 1)
        case Order.EVENS_FIRST:
            return Access(source, (words, _every(per_word // 2, 2), RowTerm(1, per_word, 2, 1)))


def unpacked(
    builder: PlanBuilder, words: Buffer, element: str, packing: Packing, shape: Shape, *, is_transposed: bool
) -> Buffer:
    """The matrix of this shape, with none of the padding. 4-bit elements come as bytes."""
    per_word, counts = packing.per_word(element), packing.words(element, shape).shape
    source = Buffer(words.space, element, words.length * per_word)
    strides = (per_word, counts[OUT] * per_word) if is_transposed else (counts[IN] * per_word, per_word)
    indices = [
        _along_packed_axis(source, packing.order, per_word, stride)
        if axis == packing.axis
        else Access(source, (_every(stride),))
        for axis, stride in enumerate(strides)
    ]
    return _gather(builder, shape, *indices)


def pack_down(builder: PlanBuilder, source: Buffer, sink: Buffer, per_word: int, width: int) -> None:
    """From a matrix whose rows fill whole words to words that each hold part of a column, the first lowest."""
    down = Access(source, (_every(per_word * width),))
    across = Access(source, (RowTerm(1, 0, per_word, 1), _every(width, per_word)))
    builder.convert(_gather(builder, (source.length // (per_word * width), per_word * width), down, across), sink)
