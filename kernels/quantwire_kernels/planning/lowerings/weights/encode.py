"""`encode_weight`."""

from math import prod

from quantwire_kernels.plan import Buffer, Number, Primitive
from quantwire_kernels.planning import arguments
from quantwire_kernels.planning.fusion import Operand, Pending, block_counts
from quantwire_kernels.planning.lowerings.base import lower
from quantwire_kernels.planning.lowerings.weights import scale_rules, unpacking
from quantwire_kernels.planning.lowerings.weights.shared import begin, global_scale_of, steps_of
from quantwire_kernels.planning.traced import Traced
from quantwire_protocol import ops
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.tensor import MAIN_OUTPUT, WHOLE, Blocks, Spec
from quantwire_protocol.weights import FLOAT_FORMATS, IN, OUT, ScaleRule

_NOT_FINITE = "x holds NaN or an infinity, or values too large to scale or to square"


def _measure(name: str, values: Traced) -> Buffer:
    """Each row's mean square, which an RMS norm finds on its way."""
    rows = values.shape[OUT]
    results = values.builder.allocate("float32", rows), values.builder.output(name, "float32", (rows,))
    operands = tuple(Operand(each, (1, WHOLE)) for each in results)
    values.emit(Pending(Primitive.RMS, operands, values.builder.constant(0), axis=IN))
    values.store(None)
    return results[1]


def _refuse_unless_finite(values: Buffer, x: Traced) -> None:
    products = Traced(x.builder, values, (values.length,))
    products.apply(Primitive.MUL, 0)
    products.refuse_nan(_NOT_FINITE)
    products.store(x.builder.allocate("int8", values.length))


def _fit(op: ops.EncodeWeight, x: Traced, blocks: Blocks, global_scale: Number | None) -> tuple[Buffer, Buffer | None]:
    """The scales and the zero points."""
    layout = op.layout
    match layout.rule:
        case ScaleRule.PEAK:
            rule = scale_rules.by_signed_peak if op.signed_scales else scale_rules.by_peak
            return rule(scale_rules.reach_of(x, blocks), layout.element, x.dtype), None
        case ScaleRule.RANGE:
            assert layout.zero_point
            words = layout.zero_point.words(layout.element, block_counts(x.shape, blocks))
            length = prod(words.shape) * layout.zero_point.per_word(layout.element)
            zero_points = x.builder.allocate("uint8", length, zeroed=True)
            reach = scale_rules.reach_of(x, blocks)
            return scale_rules.by_range(reach, layout.element, x.dtype, zero_points), zero_points
        case ScaleRule.POWER_OF_TWO:
            return scale_rules.by_power_of_two(scale_rules.reach_of(x, blocks)), None
        case ScaleRule.SEARCH:
            assert global_scale
            return scale_rules.by_search(x, blocks, global_scale), None


def _quantize(op: ops.EncodeWeight, x: Traced) -> Traced:
    """Stores the outputs that a checkpoint holds, and returns what they decode to."""
    layout, builder, blocks = op.layout, x.builder, arguments.trimmed(x.shape, op.blocks)
    if x.shape[IN] % layout.width_multiple:
        raise ArgumentError(
            f"x has shape {list(x.shape)}; {op.format} takes a width that is a multiple of {layout.width_multiple}"
        )
    stored = layout.stored(Spec(x.dtype, x.shape), blocks)
    outputs = {name: builder.output(name, *spec) for name, spec in stored.items()}
    global_scale = global_scale_of(op, x)
    scales, zero_points = _fit(op, x, blocks, global_scale)
    builder.convert(scales, outputs["scale"]._replace(dtype=layout.scale_dtype or x.dtype))
    if zero_points and layout.zero_point:
        packed = Buffer(outputs["zero_point"].space, layout.element, zero_points.length)
        unpacking.pack_down(
            builder, zero_points, packed, layout.zero_point.per_word(layout.element), stored["scale"].shape[IN]
        )
    step = Operand(steps_of(scales, layout, global_scale, x), blocks)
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
    begin(op, x)
    weight = Operand(x.materialize(), (1, 1))
    if op.format in FLOAT_FORMATS:  # An infinity is kept, as in a mask.
        rounded = x.reshaped(x.shape)
        rounded.refuse_nan("x holds NaN")
        rounded.store(y := x.builder.output(MAIN_OUTPUT, op.format, x.shape))
        change = Traced(x.builder, y, x.shape)
    else:
        change = _quantize(op, x)
    _measure("mean_square", x.reshaped(x.shape))
    change.apply(Primitive.SUB, weight)
    errors = _measure("mean_square_error", change)
    if op.format not in FLOAT_FORMATS:
        _refuse_unless_finite(errors, x)
