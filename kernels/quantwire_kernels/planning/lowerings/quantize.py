"""The lowerings of the ops that work with scales and zero points."""

from math import prod

from quantwire_kernels.plan import TILE_WIDTH
from quantwire_kernels.planning import arguments
from quantwire_kernels.planning.builder import Flow, Input
from quantwire_kernels.planning.fusion import Operand, Primitive, block_counts, ranges_per_block
from quantwire_kernels.planning.lowerings.base import lower, work_for
from quantwire_protocol import ops
from quantwire_protocol.dtypes import FLOATS, INTEGERS, LIMITS, MINIFLOATS, QUANTIZED, is_unsigned
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.tensor import WHOLE, Shape


def _begin_quantizing(x: Flow) -> None:
    if x.dtype not in (*FLOATS, "int32"):
        raise ArgumentError(f"x is {x.dtype}; expected one of {', '.join(FLOATS)} (dequantize it first)")
    x.work_in(work_for(x.dtype))


def _quantize(x: Flow, scale: Operand | float, zero_point: Operand | float, dtype: str) -> None:
    x.apply("div", scale)
    if zero_point != 0:
        x.emit(Primitive("rint"))
        x.apply("add", zero_point)
    x.cast(dtype)


def _scale_tensor(op: ops.Linear, x: Flow, scale_dtype: str | None = None) -> Input | None:
    """The scale, if it is a tensor. Also checks what says where it applies."""
    if op.axis is not None:
        arguments.resolve_axis("axis", op.axis, x)
    if isinstance(op.scale, int | float):
        if scale_dtype:
            raise ArgumentError("scale_dtype relabels a tensor, but scale is a number")
        return None
    scale = arguments.require_tensor("scale", op.scale)
    dtype, shape = scale.spec.relabel(scale_dtype, "scale_dtype")
    if dtype in INTEGERS:
        raise ArgumentError(
            f"scale is {dtype}; expected floats. If these are raw bits, have dequantize_linear relabel them "
            'with scale_dtype, such as "float8_e8m0fnu" for MX formats'
        )
    return scale._replace(dtype=dtype, shape=shape)


def _zero_point(op: ops.Linear, x: Flow, dtype: str) -> Operand | float:
    if op.zero_point is None or isinstance(op.zero_point, int | float):
        arguments.require_zero_point("zero_point", op.zero_point or 0, dtype)
        return op.zero_point or 0
    tensor = arguments.require_tensor("zero_point", op.zero_point)
    # Plain JSON lists are float32, and formats without 4-bit types hold such zero points in 8 bits.
    if tensor.dtype not in (dtype, dtype.replace("int4", "int8"), *FLOATS):
        raise ArgumentError(f"zero_point is {tensor.dtype}, which conflicts with {dtype}; expected the same")
    if tensor.dtype != dtype or dtype in MINIFLOATS:
        x.draft.check(tensor, arguments.require_zero_point, dtype)
    operand = arguments.linear("zero_point", tensor, op, x)
    return 0 if dtype in MINIFLOATS else operand


@lower.register
def _quantize_linear(op: ops.QuantizeLinear, x: Flow) -> None:
    _begin_quantizing(x)
    implied = getattr(op.zero_point, "dtype", None)
    dtype = op.dtype or (implied if implied in QUANTIZED else "int8")
    scale: Operand | float
    if tensor := _scale_tensor(op, x):
        x.draft.check(tensor, arguments.require_divisor, x.work)
        scale = arguments.linear("scale", tensor, op, x)
    else:
        arguments.require_divisor("scale", op.scale, x.work)
        scale = x.rounded("scale", op.scale)
    if not dtype.startswith("float8"):
        x.refuse_nan()
    _quantize(x, scale, _zero_point(op, x, dtype), dtype)


@lower.register
def _dequantize_linear(op: ops.DequantizeLinear, x: Flow) -> None:
    if x.dtype not in (*QUANTIZED, "int32"):
        raise ArgumentError(f"x is {x.dtype}; expected one of {', '.join(QUANTIZED)} or int32")
    if is_unsigned(x.dtype) and op.zero_point is None and op.x_dtype is None:
        raise ArgumentError(
            f"x is {x.dtype}, which may be offset codes or raw storage; "
            "give zero_point (0 if there is none), or x_dtype to relabel it"
        )
    x.work_in("float32")
    tensor = _scale_tensor(op, x, op.scale_dtype)
    if (zero_point := _zero_point(op, x, x.dtype)) != 0:
        x.apply("sub", zero_point)
    x.apply("mul", arguments.linear("scale", tensor, op, x) if tensor else x.rounded("scale", op.scale))
    x.cast(op.out_dtype or (tensor.dtype if tensor and tensor.dtype in FLOATS else "float32"))


@lower.register
def _dynamic_quantize(op: ops.DynamicQuantize, x: Flow) -> None:
    _begin_quantizing(x)
    draft = x.draft
    blocks = arguments.trimmed(x.shape, op.blocks(x.rank))
    shape = () if op.per_tensor else block_counts(x.shape, blocks)
    scale = Operand(draft.output("scale", "float32", shape), blocks)
    fitted = [scale]
    if op.symmetric is False or is_unsigned(op.dtype):
        fitted.append(Operand(draft.allocate("float32", prod(shape)), blocks))
        draft.last_passes.append((fitted[1].buffer, draft.output("zero_point", op.dtype, shape)))
    if not x.size:
        for operand, value in zip(fitted, (1, LIMITS[op.dtype][0]), strict=False):
            draft.fill(operand.buffer, value)
    elif (op.per_tensor and x.rank) or any(block != 1 for block in op.blocks(x.rank)[:-1]):
        _fit_across_rows(x, op.dtype, fitted, blocks)
    else:
        x.emit(Primitive("fit", tuple(fitted), dtype=op.dtype))
    _quantize(x, scale, fitted[1] if fitted[1:] else 0, op.dtype)


def _fit_across_rows(x: Flow, dtype: str, fitted: list[Operand], blocks: Shape) -> None:
    """One pass notes the range of each row's part of a block; a second fits each block's ranges."""
    shape, groups = x.shape, fitted[0].buffer.length
    whole = not any(blocks)
    if whole:
        shape, blocks = (x.size,), (TILE_WIDTH,)
    length = 2 * prod(block_counts(shape, blocks)) * ranges_per_block(shape, blocks)
    # Short blocks and spare places leave gaps, and zero is in every range.
    ranges = x.draft.allocate(x.work, length, zeroed=not whole)
    first = Flow(x.draft, x.materialize(), shape, x.work)
    first.emit(Primitive("range", (Operand(ranges, blocks),)))
    first.store(None)
    second = Flow(x.draft, ranges, (length,) if whole else (groups, length // groups), x.work)
    per_row = (WHOLE,) if whole else (1, WHOLE)
    second.emit(Primitive("fit", tuple(Operand(each.buffer, per_row) for each in fitted), dtype=dtype))
    second.store(None)
