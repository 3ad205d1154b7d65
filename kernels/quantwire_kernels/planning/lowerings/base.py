"""What each op means, as primitives. This is the only place that says."""

from functools import singledispatch
from math import nan, trunc

from quantwire_kernels.planning import arguments
from quantwire_kernels.planning.builder import Flow
from quantwire_kernels.planning.fusion import Operand, Primitive
from quantwire_protocol import ops
from quantwire_protocol.dtypes import BITS, FLOATS, INTEGERS, LIMITS
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.tensor import WHOLE


@singledispatch
def lower(op: ops.Op, x: Flow) -> None:
    """Applies `op` to x, ending with a cast to the dtype of y."""
    raise NotImplementedError(f"{op.op} has no lowering")


def work_for(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def _refuse_bare_uint16(op: ops.Op, x: Flow) -> None:
    if x.dtype == "uint16" and op.x_dtype is None:
        raise ArgumentError(
            'x is uint16, which is also how bfloat16 is stored; say which with x_dtype="bfloat16" or "uint16"'
        )


def _begin_floats(op: ops.Op, out_dtype: str | None, x: Flow) -> str:
    """Starts an op on real numbers; returns the dtype of its result."""
    _refuse_bare_uint16(op, x)
    if out_dtype is None and x.dtype not in FLOATS:
        raise ArgumentError(f"x is {x.dtype}; expected one of {', '.join(FLOATS)}, or a float out_dtype")
    x.work_in(work_for(x.dtype))
    return out_dtype or x.dtype


def _scale_and_shift(op: ops.Scale, x: Flow, scale: float, bias: float) -> None:
    steps = [("mul", scale), ("add", bias)]
    for kind, number in steps if op.bias_after_scale else reversed(steps):
        x.apply(kind, number)


@lower.register
def _scale(op: ops.Scale, x: Flow) -> None:
    scale, bias = op.scale, op.bias
    if x.dtype not in INTEGERS:
        dtype = _begin_floats(op, op.out_dtype, x)
    else:
        _refuse_bare_uint16(op, x)
        if op.truncate:
            scale, bias = trunc(scale), trunc(bias)
        if op.out_dtype is None:
            _scale_integers(op, x, scale, bias)
            return
        dtype = op.out_dtype
        # The true product: float32 does not hold every 32-bit integer.
        x.work_in("float64" if BITS[x.dtype] >= 32 else work_for(dtype))
    _scale_and_shift(op, x, x.rounded("scale", scale), x.rounded("bias", bias))
    x.cast(dtype)


def _scale_integers(op: ops.Scale, x: Flow, scale: float, bias: float) -> None:
    if scale % 1 or bias % 1:
        raise ArgumentError(
            f"scale {scale} and bias {bias} must be whole for {x.dtype} x; "
            "give a float out_dtype for the true product, or truncate=true to cast both toward zero"
        )
    x.work_in({"uint16": "int32", "int4": "int8", "uint4": "int8"}.get(x.dtype, x.dtype))
    low, period = int(LIMITS[x.work][0]), 1 << BITS[x.work]
    _scale_and_shift(op, x, *((int(number) - low) % period + low for number in (scale, bias)))
    x.cast(x.dtype)


@lower.register
def _per_channel_scale(op: ops.PerChannelScale, x: Flow) -> None:
    dtype = _begin_floats(op, op.out_dtype, x)
    scales = arguments.require_floats("scales", op.scales)
    x.apply("mul", arguments.along_axis("scales", scales, arguments.resolve_axis("axis", op.axis, x), x))
    x.cast(dtype)


@lower.register
def _dequantize(op: ops.Dequantize, x: Flow) -> None:
    _refuse_bare_uint16(op, x)
    if x.dtype not in ("int8", "uint8", "bfloat16"):
        raise ArgumentError(f"x is {x.dtype}; expected int8, uint8 or bfloat16 (dequantize_linear takes more)")
    if op.scale is None and x.dtype in INTEGERS:
        raise ArgumentError(f"scale is missing; dequantize requires it for {x.dtype} x")
    x.work_in("float32")
    if op.shift:
        x.apply("sub", x.rounded("shift", op.shift))
    scale = 1 if op.scale is None else op.scale
    arguments.require_divisor("scale", scale, x.work)
    x.apply("div", x.rounded("scale", scale))
    x.cast(op.out_dtype or "float32")


def _normalize(kind: str, axis: int, epsilon: float, x: Flow, stats: tuple[Operand, ...] = ()) -> None:
    x.emit(Primitive(kind, stats, x.rounded("epsilon", epsilon), axis=axis))


@lower.register
def _layer_norm(op: ops.LayerNorm, x: Flow) -> None:
    dtype = _begin_floats(op, op.out_dtype, x)
    axis = arguments.resolve_axis("begin_norm_axis", op.begin_norm_axis, x)
    stats = []
    for name in op.further_outputs if op.return_stats else ():
        buffer = x.draft.output(name, x.work, x.shape[:axis])
        stats.append(Operand(buffer, (1,) * axis + (WHOLE,) * (x.rank - axis)))
        if not x.size:
            x.draft.fill(buffer, nan)
    _normalize("center", axis, op.epsilon, x, tuple(stats))
    if op.weight is not None:
        x.apply("mul", arguments.over_axes("weight", op.weight, axis, x))
    if op.bias is not None:
        x.apply("add", arguments.over_axes("bias", op.bias, axis, x))
    x.cast(dtype)


@lower.register
def _rms_norm(op: ops.RmsNorm, x: Flow) -> None:
    dtype = _begin_floats(op, op.out_dtype, x)
    axis = arguments.resolve_axis("begin_norm_axis", op.begin_norm_axis, x)
    _normalize("rms", axis, op.epsilon, x)
    if op.weight is not None:
        x.apply("mul", arguments.over_axes("weight", op.weight, axis, x))
    x.cast(dtype)


@lower.register
def _l2_normalize(op: ops.L2Normalize, x: Flow) -> None:
    dtype = _begin_floats(op, op.out_dtype, x)
    _normalize("l2", max(x.rank - 1, 0), op.epsilon, x)
    x.cast(dtype)
