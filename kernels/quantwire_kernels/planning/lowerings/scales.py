"""The ops that cast, multiply or divide."""

from quantwire_kernels.plan import Number, Primitive
from quantwire_kernels.planning import arguments, numbers
from quantwire_kernels.planning.lowerings.base import begin_floats, lower, refuse_bare_uint16
from quantwire_kernels.planning.traced import Traced
from quantwire_protocol import ops
from quantwire_protocol.dtypes import BITS, INTEGERS, LIMITS
from quantwire_protocol.errors import ArgumentError


def _scale_and_shift(op: ops.Scale, x: Traced, scale: Number, bias: Number) -> None:
    in_order = [(Primitive.MUL, scale), (Primitive.ADD, bias)]
    for primitive, number in in_order if op.bias_after_scale else reversed(in_order):
        x.apply(primitive, number)


@lower.register
def _scale(op: ops.Scale, x: Traced) -> None:
    if x.dtype in INTEGERS and op.out_dtype is None:
        _scale_integers(op, x)
        return
    truncates, dtype = x.dtype in INTEGERS and op.truncate, begin_floats(op, op.out_dtype, x)
    _scale_and_shift(
        op,
        x,
        numbers.real("scale", op.scale, x, truncates=truncates),
        numbers.real("bias", op.bias, x, truncates=truncates),
    )
    x.cast(dtype)


def _scale_integers(op: ops.Scale, x: Traced) -> None:
    refuse_bare_uint16(op, x)
    dtype = x.dtype
    x.work_in({"uint32": "int64", "uint16": "int32", "int4": "int8", "uint4": "int8"}.get(dtype, dtype))
    low, period = int(LIMITS[x.work][0]), 1 << BITS[x.work]

    def wrapped(number: float) -> int:
        if number % 1 and not op.truncate:
            raise ArgumentError(
                f"scale {op.scale} and bias {op.bias} must be whole for {dtype} x; "
                "give a float out_dtype for the true product, or truncate=true to cast both toward zero"
            )
        return (int(number) - low) % period + low

    _scale_and_shift(
        op, x, x.builder.argument("scale", op.scale, wrapped), x.builder.argument("bias", op.bias, wrapped)
    )
    x.cast(x.dtype)


@lower.register
def _per_channel_scale(op: ops.PerChannelScale, x: Traced) -> None:
    dtype = begin_floats(op, op.out_dtype, x)
    scales = arguments.require_floats("scales", op.scales, x)
    x.apply(Primitive.MUL, arguments.along_axis("scales", scales, arguments.resolve_axis("axis", op.axis, x), x))
    x.cast(dtype)


@lower.register
def _cast(op: ops.Cast, x: Traced) -> None:
    x.cast(begin_floats(op, op.out_dtype, x))


@lower.register
def _dequantize(op: ops.Dequantize, x: Traced) -> None:
    refuse_bare_uint16(op, x)
    if x.dtype not in ("int8", "uint8", "bfloat16"):
        raise ArgumentError(f"x is {x.dtype}; expected int8, uint8 or bfloat16 (dequantize_linear takes more)")
    if op.scale is None and x.dtype in INTEGERS:
        raise ArgumentError(f"scale is missing; dequantize requires it for {x.dtype} x")
    x.work_in("float32")
    if op.shift:
        x.apply(Primitive.SUB, numbers.real("shift", op.shift, x))
    x.apply(Primitive.DIV, numbers.divisor("scale", 1 if op.scale is None else op.scale, x))
    x.cast(op.out_dtype or "float32")
