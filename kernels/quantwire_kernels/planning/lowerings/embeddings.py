"""The ops that make embeddings smaller, and the one that finds their ranges."""

from functools import partial
from math import nan, prod
from typing import Any

import numpy as np

from quantwire_kernels.plan import Number, Primitive
from quantwire_kernels.planning import arguments, numbers
from quantwire_kernels.planning.builder import Input
from quantwire_kernels.planning.fusion import Operand, Pending
from quantwire_kernels.planning.lowerings.base import begin_floats, lower, refuse_bare_uint16, work_for
from quantwire_kernels.planning.summaries import summarize
from quantwire_kernels.planning.traced import Traced
from quantwire_protocol import ops
from quantwire_protocol.dtypes import BITS, FLOATS, INTEGERS
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.tensor import WHOLE

_STEPS, _INT8_OFFSET = 255, 128


def _require_an_axis(op: ops.Op, x: Traced) -> None:
    if not x.rank:
        raise ArgumentError(f"x has no axes; {op.op} works along the last one")


@lower.register
def _truncate_dim(op: ops.TruncateDim, x: Traced) -> None:
    _require_an_axis(op, x)
    has_no_width = x.builder.is_part_of_table and x.shape[0] == 0  # As a column of lists without rows.
    if op.size > x.shape[-1] and not has_no_width:
        raise ArgumentError(f"size is {op.size}; expected at most {x.shape[-1]}, the last axis of x {list(x.shape)}")
    if op.out_dtype or x.dtype in FLOATS:
        dtype = begin_floats(op, op.out_dtype, x)
    elif x.dtype == "float8_e5m2":
        raise ArgumentError("x is float8_e5m2, whose infinities would saturate; give out_dtype, or send it as uint8")
    else:
        dtype = x.dtype
        x.work_in("int64" if dtype in INTEGERS and BITS[dtype] >= 32 else "float32")
    x.keep_first(op.size)
    x.cast(dtype)


@lower.register
def _stats(op: ops.Stats, x: Traced) -> None:
    refuse_bare_uint16(op, x)
    outer, positions, inner = x.size, 1, 1
    if not op.per_tensor:
        axis = arguments.resolve_axis("axis", op.axis, x)
        outer, positions, inner = prod(x.shape[:axis]), x.shape[axis], prod(x.shape[axis + 1 :])
    if 0 in (outer, inner) and not (x.builder.is_part_of_table and x.shape[0] == 0):
        raise ArgumentError(f"x has shape {list(x.shape)}, so there is nothing to reduce over")
    results = [x.builder.output(name, work_for(x.dtype), () if op.per_tensor else (positions,)) for name in op.outputs]
    if x.size:
        summarize(x, outer, positions, inner, results)
    else:
        for buffer in results:
            x.builder.fill(buffer, nan)


def _along_last_axis(name: str, value: object, x: Traced) -> tuple[Input, Operand]:
    """It may have leading axes of one, as the one row of a table of statistics has."""
    tensor = arguments.require_floats(name, value, x)
    if tensor.is_column:
        raise ArgumentError(f"{name} names a column; expected a number, or one tensor for all rows")
    if prod(tensor.shape) == 1:
        return tensor, Operand(tensor.buffer, (WHOLE,) * x.rank)
    if prod(tensor.shape[:-1]) == 1:
        tensor = tensor._replace(shape=tensor.shape[-1:])
    return tensor, arguments.along_axis(name, tensor, arguments.resolve_axis("the axis", -1, x), x)


def _require_range(place: str, least: Any, greatest: Any) -> None:
    with np.errstate(all="ignore"):
        spans = np.subtract(greatest, least, dtype=np.float32, casting="unsafe").ravel()
    if not (good := (spans >= 0) & (spans < np.inf)).all():
        at = int(good.argmin())
        low, high = (np.broadcast_to(np.ravel(each), spans.shape)[at] for each in (least, greatest))
        where = f" at position {at}" if len(spans) > 1 else ""
        raise ArgumentError(
            f"{place}min is {low} and max is {high}{where}; expected min <= max, a finite float32 apart"
        )


def _bound(name: str, value: object, x: Traced) -> tuple[Input | Number, Operand | Number]:
    """As it is given, and in float32."""
    if isinstance(value, int | float):
        number = numbers.real(name, value, x, work="float32")
        return number, number
    tensor, operand = _along_last_axis(name, value, x)
    if tensor.dtype == "float64":
        operand = operand._replace(buffer=x.builder.in_float32(tensor.buffer))
    return tensor, operand


def _least_and_step(op: ops.Range, x: Traced, *, to_divide_by: bool) -> tuple[Operand | Number, Operand]:
    (given_least, least), (given_greatest, greatest) = _bound("min", op.min, x), _bound("max", op.max, x)
    x.builder.require(partial(_require_range, x.builder.place), given_least, given_greatest)
    vectors = [each for each in (least, greatest) if isinstance(each, Operand) and each.buffer.length != 1]
    length, blocks = (vectors[0].buffer.length, vectors[0].blocks) if vectors else (1, (WHOLE,) * x.rank)
    steps = Traced(x.builder, x.builder.allocate("int8", length, zeroed=True), (1, length))
    for primitive, bound in ((Primitive.ADD, greatest), (Primitive.SUB, least)):
        is_vector = bound in vectors
        steps.apply(
            primitive,
            Operand(bound.buffer, (WHOLE, 1 if is_vector else WHOLE)) if isinstance(bound, Operand) else bound,
        )
    steps.apply(Primitive.DIV, _STEPS)
    if to_divide_by:
        steps.emit(Pending(Primitive.ONE_FOR_ZERO))
    steps.store(step := x.builder.allocate("float32", length))
    return least, Operand(step, blocks)


@lower.register
def _quantize_range(op: ops.QuantizeRange, x: Traced) -> None:
    if x.dtype not in FLOATS:
        raise ArgumentError(f"x is {x.dtype}; expected one of {', '.join(FLOATS)}")
    x.work_in(work_for(x.dtype))
    least, step = _least_and_step(op, x, to_divide_by=True)
    x.refuse_nan()
    x.apply(Primitive.SUB, least)
    x.apply(Primitive.DIV, step)
    x.emit(Pending(Primitive.FLOOR))
    if op.dtype == "int8":
        x.apply(Primitive.SUB, _INT8_OFFSET)
    x.cast(op.dtype)


@lower.register
def _dequantize_range(op: ops.DequantizeRange, x: Traced) -> None:
    if x.dtype not in ("int8", "uint8"):
        raise ArgumentError(f"x is {x.dtype}; expected int8 or uint8")
    x.work_in("float32")
    least, step = _least_and_step(op, x, to_divide_by=False)
    x.apply(Primitive.ADD, 0.5 + _INT8_OFFSET * (x.dtype == "int8"))
    x.apply(Primitive.MUL, step)
    x.apply(Primitive.ADD, least)
    x.cast(op.out_dtype or "float32")


def _refuse_nan_threshold(place: str, threshold: np.ndarray) -> None:
    if np.isnan(threshold).any():
        raise ArgumentError(f"{place}threshold holds NaN, which nothing is above")


@lower.register
def _binarize(op: ops.Binarize, x: Traced) -> None:
    _require_an_axis(op, x)
    begin_floats(op, "float32", x)
    # A difference has the sign that the comparison would give, since subnormals are kept.
    if not isinstance(op.threshold, int | float):
        tensor, threshold = _along_last_axis("threshold", op.threshold, x)
        x.builder.require(partial(_refuse_nan_threshold, x.builder.place), tensor)
        x.apply(Primitive.SUB, threshold)
    elif op.threshold:
        x.apply(Primitive.SUB, numbers.real("threshold", op.threshold, x))
    x.pack_signs()
