"""`decode_weight`."""

from functools import partial
from math import prod

import numpy as np

from quantwire_kernels.plan import Buffer, Primitive
from quantwire_kernels.planning import arguments
from quantwire_kernels.planning.builder import Input
from quantwire_kernels.planning.fusion import Operand, block_counts
from quantwire_kernels.planning.lowerings.base import lower
from quantwire_kernels.planning.lowerings.weights import unpacking
from quantwire_kernels.planning.lowerings.weights.shared import begin, global_scale_of, steps_of
from quantwire_kernels.planning.traced import Traced
from quantwire_protocol import ops
from quantwire_protocol.dtypes import BITS
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.tensor import Shape
from quantwire_protocol.weights import FLOAT_FORMATS, IN, OUT, Order, WeightFormat, require_stored

_EACH_NIBBLE = 0x11111111


def _require(name: str, value: object, dtypes: tuple[str, ...], shape: Shape) -> Input:
    require_stored(name, (tensor := arguments.require_tensor(name, value)).spec, dtypes, shape)
    return tensor


def _as_stored(layout: WeightFormat, shape: Shape) -> Shape:
    return shape[::-1] if layout.is_transposed else shape


def _weight_shape(op: ops.DecodeWeight, x: Traced) -> Shape:
    layout = op.layout
    container, axis, _ = layout.packing or (layout.element, IN, None)
    if x.dtype != container:
        raise ArgumentError(f"x is {x.dtype}; {op.format} is stored as {container}")
    per_word = BITS[container] // BITS[layout.element]
    if layout.is_flat:
        width = op.width or x.size * per_word
        shape = (x.size * per_word // width, width)
        fits = layout.elements((1, prod(shape))).shape[IN] == x.size
    else:
        sizes = [size * per_word if each == axis else size for each, size in enumerate(_as_stored(layout, x.shape))]
        shape = (sizes[OUT], op.width or sizes[IN])
        fits = _as_stored(layout, layout.elements(shape).shape) == x.shape
    if not fits:
        raise ArgumentError(f"width is {op.width}, which does not fit x {list(x.shape)} in {op.format}")
    return shape


def _unpack(layout: WeightFormat, x: Traced, shape: Shape) -> None:
    """Makes x the weight's elements."""
    words, packing, element = x.materialize(), layout.packing, layout.element
    if packing is None:
        x.restart(words, shape)
    elif packing.axis == IN and packing.order is Order.LOW_FIRST:  # As in any 4-bit tensor, so whole words can move.
        counts = layout.elements(shape).shape
        words = unpacking.transposed(x.builder, words, counts) if layout.is_transposed else words
        padded = (shape[OUT], counts[IN] * packing.per_word(element))
        x.restart(Buffer(words.space, element, prod(padded)), padded)
        x.keep_first(shape[IN])
    else:
        if layout.is_flat and shape[IN] % packing.per_word(element):
            shape = (1, prod(shape))
        x.restart(
            unpacking.unpacked(x.builder, words, element, packing, shape, is_transposed=layout.is_transposed), shape
        )


def _scales(op: ops.DecodeWeight, x: Traced, counts: Shape) -> Buffer:
    layout = op.layout
    given = _require("scale", op.scale, layout.scale_dtypes, _as_stored(layout, counts))
    if op.rows_together(2) and given.shape and given.shape[OUT] != counts[OUT]:  # Or it could not be cut as x is.
        raise ArgumentError(f"scale has shape {list(given.shape)}; expected {list(counts)}")
    scales = given.buffer._replace(dtype=layout.scale_dtype or given.dtype)
    if layout.is_transposed:
        scales = unpacking.transposed(x.builder, scales, counts)
    return steps_of(scales, layout, global_scale_of(op, x), x)


def _zero_points(op: ops.DecodeWeight, x: Traced, counts: Shape) -> Buffer | None:
    layout, packing = op.layout, op.layout.zero_point
    if packing is None:
        return None
    stored = _as_stored(layout, packing.words(layout.element, counts).shape)
    words = _require("zero_point", op.zero_point, (packing.container,), stored).buffer
    if layout.is_zero_point_less_one:  # It was subtracted from whole words, so a zero has borrowed from its neighbour.
        restored = Traced(x.builder, words, (words.length,), words.dtype)
        restored.apply(Primitive.ADD, _EACH_NIBBLE)
        restored.store(words := x.builder.allocate(words.dtype, words.length))
    return unpacking.unpacked(x.builder, words, layout.element, packing, counts, is_transposed=layout.is_transposed)


def _require_groups(place: str, groups: int, indices: np.ndarray) -> None:
    if (outside := (indices < 0) | (indices >= groups)).any():
        raise ArgumentError(f"{place}group_index holds {indices[outside][0]}; expected 0 to {groups - 1}")


@lower.register
def _decode_weight(op: ops.DecodeWeight, x: Traced) -> None:
    begin(op, x)
    layout, builder, shape = op.layout, x.builder, _weight_shape(op, x)
    _unpack(layout, x, shape)
    if layout.is_flat:
        x.restart(x.materialize(), (1, prod(shape)))
    blocks = arguments.trimmed(x.shape, op.blocks)
    counts, indices = block_counts(x.shape, blocks), None
    if op.group_index is not None:
        if blocks[OUT] != 1:
            raise ArgumentError("group_index conflicts with blocks of several rows")
        indices = _require("group_index", op.group_index, ("int32",), (shape[IN],))
        builder.require(partial(_require_groups, builder.place, counts[IN]), indices)

    def by_block(values: Buffer) -> Operand:
        if indices is None:
            return Operand(values, blocks)
        return Operand(unpacking.chosen_columns(builder, builder.in_float32(values), counts, indices.buffer), (1, 1))

    if layout.has_table:
        x.cast(layout.element)
        x.look_up(_require("table", op.table, FLOAT_FORMATS, (1 << BITS[layout.element],)).buffer)
    if zero_points := _zero_points(op, x, counts):
        x.apply(Primitive.SUB, by_block(zero_points))
    elif layout.offset:
        x.apply(Primitive.SUB, layout.offset)
    x.apply(Primitive.MUL, by_block(_scales(op, x, counts)))
    if layout.factor != 1:
        x.apply(Primitive.MUL, layout.factor)
    x.refuse_nan("the weight decodes to NaN; its elements or its scales hold one")
    x.cast(op.out_dtype or (op.scale.dtype if op.scale.dtype in FLOAT_FORMATS else "float32"))
    if layout.is_flat:
        x.store(y := x.result(x.dtype, shape))
        x.restart(y, shape)
    elif layout.transposes_result:
        y = unpacking.transposed(builder, x.materialize(), shape[::-1], x.result(x.dtype, shape[::-1]))
        x.restart(y, shape[::-1])
