"""The ops that work with scales and zero points."""

from functools import partial
from math import prod

from quantwire_kernels.plan import TILE_WIDTH, Number, Primitive
from quantwire_kernels.planning import arguments, numbers
from quantwire_kernels.planning.builder import Input
from quantwire_kernels.planning.fusion import Operand, Pending, block_counts
from quantwire_kernels.planning.lowerings.base import lower, work_for
from quantwire_kernels.planning.traced import Traced
from quantwire_kernels.sizes import blocks_in
from quantwire_protocol import ops
from quantwire_protocol.dtypes import BITS, FLOATS, INTEGERS, LIMITS, MINIFLOATS, QUANTIZED, is_unsigned
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.tensor import WHOLE, Blocks


def _begin_quantizing(x: Traced) -> None:
    if x.dtype not in (*FLOATS, "int32"):
        raise ArgumentError(f"x is {x.dtype}; expected one of {', '.join(FLOATS)} (dequantize it first)")
    x.work_in(work_for(x.dtype))


def _quantize(x: Traced, scale: Operand | Number, zero_point: Operand | Number | None, dtype: str) -> None:
    x.apply(Primitive.DIV, scale)
    if zero_point:
        x.emit(Pending(Primitive.RINT))
        x.apply(Primitive.ADD, zero_point)
    x.cast(dtype)


def _scale_tensor(op: ops.Linear, x: Traced, scale_dtype: str | None = None) -> Input | None:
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


def _zero_point(op: ops.Linear, x: Traced, dtype: str) -> Operand | Number | None:
    if op.zero_point is None or isinstance(op.zero_point, int | float):
        return numbers.zero_point(op.zero_point, dtype, x) if op.zero_point else None
    tensor = arguments.require_tensor("zero_point", op.zero_point)
    # Plain JSON lists are float32, and formats without 4-bit types hold such zero points in 8 bits.
    if tensor.dtype not in (dtype, *FLOATS, *(("int8", "uint8") if BITS[dtype] == 4 else ())):
        may_be_packed = (dtype, tensor.dtype) == ("uint8", "int8") and isinstance(op, ops.DequantizeLinear)
        way_out = ', or x_dtype="uint4" or "int4" if x holds packed 4-bit codes' if may_be_packed else ""
        raise ArgumentError(f"zero_point is {tensor.dtype}, which conflicts with {dtype}; expected the same{way_out}")
    if tensor.dtype != dtype or dtype in MINIFLOATS:
        x.builder.require(partial(arguments.require_zero_point, f"{x.builder.place}zero_point", dtype=dtype), tensor)
    operand = arguments.linear("zero_point", tensor, op, x)
    return None if dtype in MINIFLOATS else operand


@lower.register
def _quantize_linear(op: ops.QuantizeLinear, x: Traced) -> None:
    _begin_quantizing(x)
    implied = getattr(op.zero_point, "dtype", None)
    dtype = op.dtype or (implied if implied in QUANTIZED else "int8")
    scale: Operand | Number
    if tensor := _scale_tensor(op, x):
        x.builder.require(partial(arguments.require_divisor, f"{x.builder.place}scale", work=x.work), tensor)
        scale = arguments.linear("scale", tensor, op, x)
    else:
        scale = numbers.divisor("scale", op.scale, x)
    if not dtype.startswith("float8"):
        x.refuse_nan()
    _quantize(x, scale, _zero_point(op, x, dtype), dtype)


def _refuse_narrow_zero_point(dtype: str, zero_point: float) -> float:
    if zero_point <= LIMITS["uint4"][1]:
        raise ArgumentError(
            f"x is a {dtype} column, which with this zero_point may also be 4-bit values or floats whose tag "
            f'Polars or pandas dropped; say which with x_dtype, such as "{dtype}"'
        )
    return zero_point


@lower.register
def _dequantize_linear(op: ops.DequantizeLinear, x: Traced) -> None:
    if x.dtype not in (*QUANTIZED, "int32"):
        raise ArgumentError(f"x is {x.dtype}; expected one of {', '.join(QUANTIZED)} or int32")
    if is_unsigned(x.dtype) and op.zero_point is None and op.x_dtype is None:
        raise ArgumentError(
            f"x is {x.dtype}, which may be raw storage or offset codes; give x_dtype if it holds 4-bit values or "
            "narrow floats, and otherwise zero_point (0 if there is none)"
        )
    if x.is_column and x.dtype in ("uint8", "uint16") and op.x_dtype is None and isinstance(op.zero_point, int | float):
        x.builder.argument("zero_point", op.zero_point, partial(_refuse_narrow_zero_point, x.dtype))
    x.work_in("float32")
    tensor = _scale_tensor(op, x, op.scale_dtype)
    if zero_point := _zero_point(op, x, x.dtype):
        x.apply(Primitive.SUB, zero_point)
    x.apply(Primitive.MUL, arguments.linear("scale", tensor, op, x) if tensor else numbers.real("scale", op.scale, x))
    x.cast(op.out_dtype or (tensor.dtype if tensor and tensor.dtype in FLOATS else "float32"))


@lower.register
def _dynamic_quantize(op: ops.DynamicQuantize, x: Traced) -> None:
    _begin_quantizing(x)
    blocks = arguments.trimmed(x.shape, op.blocks(x.rank))
    shape = () if op.per_tensor else block_counts(x.shape, blocks)
    scale = Operand(x.builder.output("scale", "float32", shape), blocks)
    zero_point = None
    if op.symmetric is False or is_unsigned(op.dtype):
        zero_point = Operand(x.builder.allocate("float32", prod(shape)), blocks)
        x.builder.convert_last(zero_point.buffer, x.builder.output("zero_point", op.dtype, shape))
    fitted = (scale, zero_point) if zero_point else (scale,)
    if not x.size:
        for operand, value in zip(fitted, (1, LIMITS[op.dtype][0]), strict=False):
            x.builder.fill(operand.buffer, value)
    elif op.per_tensor and x.rank:
        _fit_to(_extents(x), (WHOLE,), fitted, op.dtype)
    elif any(block != 1 for block in op.blocks(x.rank)[:-1]):
        _fit_to(*x.merged_rows(blocks), fitted, op.dtype)
    else:
        x.emit(Pending(Primitive.FIT, fitted, dtype=op.dtype))
    _quantize(x, scale, zero_point, op.dtype)


def _fit_to(summary: Traced, blocks: Blocks, fitted: tuple[Operand, ...], dtype: str) -> None:
    """Fits each scale to a block of a smaller tensor, which has the same range as its block of x."""
    summary.emit(Pending(Primitive.FIT, tuple(Operand(each.buffer, blocks) for each in fitted), dtype=dtype))
    summary.store(None)


def _extents(x: Traced) -> Traced:
    """A pair of values for each stretch of x, so that many threads can share the reading."""
    pairs = x.builder.allocate(x.work, 2 * blocks_in(x.size, TILE_WIDTH))
    flat = x.reshaped((x.size,))
    flat.emit(Pending(Primitive.EXTENT, (Operand(pairs, (TILE_WIDTH,)),)))
    flat.store(None)
    return Traced(x.builder, pairs, (pairs.length,), x.work)
