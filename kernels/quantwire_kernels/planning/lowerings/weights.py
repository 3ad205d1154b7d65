"""The ops that take a weight into and out of the formats of checkpoints."""

from functools import partial
from math import prod

import numpy as np

from quantwire_kernels.plan import Buffer, Number, Primitive
from quantwire_kernels.planning import arguments, numbers, unpacking, weight_scales
from quantwire_kernels.planning.builder import Input
from quantwire_kernels.planning.fusion import Operand, Pending, block_counts
from quantwire_kernels.planning.lowerings.base import lower
from quantwire_kernels.planning.traced import Traced
from quantwire_kernels.sizes import DependsOnRowsError, RowSize
from quantwire_protocol import ops
from quantwire_protocol.dtypes import BITS
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.tensor import MAIN_OUTPUT, WHOLE, Blocks, Shape, Spec
from quantwire_protocol.weights import FLOAT_FORMATS, IN, OUT, Order, ScaleRule, WeightFormat, require_stored

_EACH_NIBBLE = 0x11111111
_NAN_IN_WEIGHT = "x holds NaN"
_NOT_FINITE = "x holds NaN or an infinity, or values too large for a scale of its dtype"


def _begin(op: ops.EncodeWeight | ops.DecodeWeight, x: Traced) -> None:
    if x.shape and isinstance(x.shape[0], RowSize):
        raise DependsOnRowsError
    if not x.size or (x.rank != 2 and not op.layout.is_flat):
        raise ArgumentError(f"x has shape {list(x.shape)}; expected a matrix with at least one element")
    x.work_in("float32")


def _global_scale(op: ops.EncodeWeight | ops.DecodeWeight, x: Traced) -> Number:
    assert op.global_scale is not None
    check = numbers.divisor if op.layout.global_scale == "divides" else numbers.real
    return check("global_scale", op.global_scale, x)


def _steps(scales: Buffer, layout: WeightFormat, global_scale: Number | None, x: Traced) -> Buffer:
    """What each block's elements are multiplied by."""
    if global_scale is None:
        return scales
    steps = Traced(x.builder, scales, (scales.length,))
    steps.apply(Primitive.DIV if layout.global_scale == "divides" else Primitive.MUL, global_scale)
    steps.store(buffer := x.builder.allocate("float32", scales.length))
    return buffer


def _measure(name: str, values: Traced) -> None:
    """Each row's mean square, which an RMS norm finds on its way."""
    rows = values.shape[OUT]
    results = values.builder.allocate("float32", rows), values.builder.output(name, "float32", (rows,))
    operands = tuple(Operand(each, (1, WHOLE)) for each in results)
    values.emit(Pending(Primitive.RMS, operands, values.builder.constant(0), axis=IN))
    values.store(None)


def _fit(op: ops.EncodeWeight, x: Traced, blocks: Blocks, global_scale: Number | None) -> tuple[Buffer, Buffer | None]:
    """The scales and the zero points."""
    layout = op.layout
    match layout.rule:
        case ScaleRule.PEAK:
            rule = weight_scales.by_signed_peak if op.signed_scales else weight_scales.by_peak
            return rule(weight_scales.reach_of(x, blocks), layout.element, x.dtype), None
        case ScaleRule.RANGE:
            assert layout.zero_point
            words = layout.zero_point.words(layout.element, block_counts(x.shape, blocks))
            length = prod(words.shape) * layout.zero_point.per_word(layout.element)
            zero_points = x.builder.allocate("uint8", length, zeroed=True)
            return weight_scales.by_range(
                weight_scales.reach_of(x, blocks), layout.element, x.dtype, zero_points
            ), zero_points
        case ScaleRule.POWER_OF_TWO:
            return weight_scales.by_power_of_two(weight_scales.reach_of(x, blocks)), None
        case ScaleRule.SEARCH:
            assert global_scale
            return weight_scales.by_search(x, blocks, global_scale), None


def _quantize(op: ops.EncodeWeight, x: Traced) -> Traced:
    """Stores the outputs that a checkpoint holds, and returns what they decode to."""
    layout, builder, blocks = op.layout, x.builder, arguments.trimmed(x.shape, op.blocks)
    if x.shape[IN] % layout.width_multiple:
        raise ArgumentError(
            f"x has shape {list(x.shape)}; {op.format} takes a width that is a multiple of {layout.width_multiple}"
        )
    stored = layout.stored(Spec(x.dtype, x.shape), blocks)
    outputs = {name: builder.output(name, *spec) for name, spec in stored.items()}
    global_scale = _global_scale(op, x) if layout.global_scale else None
    scales, zero_points = _fit(op, x, blocks, global_scale)
    builder.convert(scales, outputs["scale"]._replace(dtype=layout.scale_dtype or x.dtype))
    if zero_points and layout.zero_point:
        packed = Buffer(outputs["zero_point"].space, layout.element, zero_points.length)
        unpacking.pack_down(
            builder, zero_points, packed, layout.zero_point.per_word(layout.element), stored["scale"].shape[IN]
        )
    step = Operand(_steps(scales, layout, global_scale, x), blocks)
    zero_point = Operand(zero_points, blocks) if zero_points else layout.offset

    codes, elements = x.reshaped(x.shape), Buffer(outputs[MAIN_OUTPUT].space, layout.element, x.size)
    codes.apply(Primitive.DIV, step)
    if zero_point:
        codes.emit(Pending(Primitive.RINT))
        codes.apply(Primitive.ADD, zero_point)
    codes.cast(layout.element)
    codes.store(elements)

    decoded = Traced(builder, elements, x.shape)
    if zero_point:
        decoded.apply(Primitive.SUB, zero_point)
    decoded.apply(Primitive.MUL, step)
    decoded.cast(x.dtype)
    return decoded


@lower.register
def _encode_weight(op: ops.EncodeWeight, x: Traced) -> None:
    if x.dtype not in FLOAT_FORMATS:
        raise ArgumentError(f"x is {x.dtype}; expected one of {', '.join(FLOAT_FORMATS)}")
    _begin(op, x)
    weight = Operand(x.materialize(), (1, 1))
    if op.format in FLOAT_FORMATS:  # An infinity is kept, as in a mask.
        rounded = x.reshaped(x.shape)
        rounded.refuse_nan(_NAN_IN_WEIGHT)
        rounded.store(y := x.builder.output(MAIN_OUTPUT, op.format, x.shape))
        change = Traced(x.builder, y, x.shape)
    else:
        change = _quantize(op, x)
    _measure("mean_square", x.reshaped(x.shape))
    change.apply(Primitive.SUB, weight)
    if op.format not in FLOAT_FORMATS:
        change.refuse_nan(_NOT_FINITE)
    _measure("mean_square_error", change)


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
    scales = _require("scale", op.scale, layout.scale_dtypes, _as_stored(layout, counts)).buffer
    scales = scales._replace(dtype=layout.scale_dtype or scales.dtype)
    if layout.is_transposed:
        scales = unpacking.transposed(x.builder, scales, counts)
    return _steps(scales, layout, _global_scale(op, x) if layout.global_scale else None, x)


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
    _begin(op, x)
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
