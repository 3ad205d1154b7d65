"""Explicit vectors and raw memory for Numba.

Numba's own vectoriser gives up on sums and on loops that branch, which is all that the kernels do. A `Vector`
is an LLVM vector of any length; LLVM splits it over the registers that the CPU has. Python's operators work
on it lane by lane, and a plain number on the right is broadcast.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

F = TypeVar("F", bound=Callable[..., Any])
_BYTE_POINTER = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)


def inlined(function: F) -> F:
    """Compiles a helper into its callers, so that vectors stay in registers."""
    return _compile(function, forceinline=True)


def compiled(function: F) -> F:
    return _compile(function, forceinline=False)


def _compile(function: F, *, forceinline: bool) -> F:
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return njit(forceinline=forceinline, **options)(function)  # type: ignore[no-any-return]


def _intrinsic(definition: Callable[..., Any]) -> Any:
    return intrinsic(prefer_literal=True)(definition)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        self.is_float = isinstance(element, types.Float)
        self.is_signed = getattr(element, "signed", False)
        self.bits = getattr(element, "bitwidth", 1)
        scalar = {32: ir.FloatType(), 64: ir.DoubleType()}[self.bits] if self.is_float else ir.IntType(self.bits)
        self.llvm = ir.VectorType(scalar, lanes)
        self.suffix = f"v{lanes}{'f' if self.is_float else 'i'}{self.bits}"
        super().__init__(f"Vector({element}, {lanes})")


register_model(Vector)(lambda manager, vector: models.PrimitiveModel(manager, vector, vector.llvm))


def _call(builder: Any, name: str, result: Any, *arguments: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments, **flags)


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT32, len(order)), order))


def _broadcast(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    scalar = context.cast(builder, value, kind, vector.element)
    one = builder.insert_element(ir.Constant(vector.llvm, ir.Undefined), scalar, _INT32(0))
    return _shuffle(builder, one, one, [0] * vector.lanes)


@_intrinsic
def splat(_: Any, value: Any, lanes: Any) -> Any:
    vector = Vector(value, lanes.literal_value)
    return vector(value, lanes), lambda context, builder, _, args: _broadcast(context, builder, args[0], value, vector)


@_intrinsic
def lane_numbers(_: Any, lanes: Any) -> Any:
    vector = Vector(types.int32, lanes.literal_value)
    return vector(lanes), lambda *_: ir.Constant(vector.llvm, list(range(vector.lanes)))


@_intrinsic
def address_of(_: Any, array: Any) -> Any:
    return types.int64(array), lambda context, builder, _, args: builder.ptrtoint(
        context.make_array(array)(context, builder, args[0]).data, ir.IntType(64)
    )


@_intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """An address as something to index."""
    kind = types.CPointer(dtype.dtype)
    return kind(types.int64, dtype), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(kind)
    )


@_intrinsic
def load(_: Any, address: Any, dtype: Any, lanes: Any) -> Any:
    vector = Vector(dtype.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], vector.llvm.as_pointer()), align=1)

    return vector(types.int64, dtype, lanes), emit


@_intrinsic
def store(_: Any, address: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], vector.llvm.as_pointer()), align=1)

    return types.void(types.int64, vector), emit


@_intrinsic
def store_past_cache(_: Any, address: Any, vector: Any) -> Any:
    """To an address on a cache line, without first reading that line. Call `finish_stores` afterwards."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        stored = builder.store(args[1], builder.inttoptr(args[0], vector.llvm.as_pointer()), align=64)
        stored.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

    return types.void(types.int64, vector), emit


@_intrinsic
def finish_stores(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@_intrinsic
def load_where(_: Any, mask: Any, address: Any, other: Any) -> Any:
    """Touches memory only in the mask's lanes; the rest come from `other`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        at = builder.inttoptr(args[1], other.llvm.as_pointer())
        return _call(builder, f"llvm.masked.load.{other.suffix}.p0", other.llvm, at, _INT32(1), args[0], args[2])

    return other(mask, types.int64, other), emit


@_intrinsic
def gather(_: Any, address: Any, indices: Any) -> Any:
    """The float32 values at these int64 indices from `address`."""
    result = Vector(types.float32, indices.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        offsets = builder.mul(args[1], ir.Constant(indices.llvm, [4] * indices.lanes))
        addresses = builder.add(_broadcast(context, builder, args[0], types.int64, indices), offsets)
        at = builder.inttoptr(addresses, ir.VectorType(ir.FloatType().as_pointer(), indices.lanes))
        every_lane = ir.Constant(Vector(types.boolean, indices.lanes).llvm, [1] * indices.lanes)
        name = f"llvm.masked.gather.{result.suffix}.v{indices.lanes}p0"
        return _call(builder, name, result.llvm, at, _INT32(1), every_lane, ir.Constant(result.llvm, ir.Undefined))

    return result(types.int64, indices), emit


@_intrinsic
def store_where(_: Any, mask: Any, address: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        at = builder.inttoptr(args[1], vector.llvm.as_pointer())
        _call(builder, f"llvm.masked.store.{vector.suffix}.p0", ir.VoidType(), args[2], at, _INT32(1), args[0])

    return types.void(mask, types.int64, vector), emit


@_intrinsic
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, *(builder.inttoptr(at, _BYTE_POINTER) for at in args[:2]), args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@_intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        at = builder.inttoptr(args[0], _BYTE_POINTER)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), at, _INT32(0), _INT32(3), _INT32(1))

    return types.void(types.int64), emit


@_intrinsic
def add_atomically(_: Any, address: Any, amount: Any) -> Any:
    """Adds to the int64 at `address`, and returns what it held."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        at = builder.inttoptr(args[0], args[0].type.as_pointer())
        return builder.atomic_rmw("add", at, args[1], "seq_cst")

    return types.int64(types.int64, types.int64), emit


@_intrinsic
def load_atomically(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], args[0].type.as_pointer()), "seq_cst", 8)

    return types.int64(types.int64), emit


@_intrinsic
def call_c(_: Any, name: Any, words: Any) -> Any:
    """Calls a function that this process has loaded, with a tuple of integers or addresses."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, name.literal_value, ir.IntType(64), *cgutils.unpack_tuple(builder, args[1]))

    return types.int64(name, words), emit


@_intrinsic
def bits_as(_: Any, vector: Any, dtype: Any) -> Any:
    result = Vector(dtype.dtype, vector.lanes * vector.bits // dtype.dtype.bitwidth)
    return result(vector, dtype), lambda context, builder, _, args: builder.bitcast(args[0], result.llvm)


@_intrinsic
def convert(_: Any, vector: Any, dtype: Any) -> Any:
    """C's conversions: integers wrap, and a float must be in range of the integer that it becomes."""
    result = Vector(dtype.dtype, vector.lanes)
    grows = result.bits > vector.bits
    if vector.is_float:
        name = ("fpext" if grows else "fptrunc") if result.is_float else "fptosi"
    elif result.is_float:
        name = "sitofp" if vector.is_signed else "uitofp"
    else:
        name = ("sext" if vector.is_signed else "zext") if grows else "trunc"
    return result(vector, dtype), lambda context, builder, _, args: getattr(builder, name)(args[0], result.llvm)


@_intrinsic
def from_half(_: Any, codes: Any) -> Any:
    result = Vector(types.float32, codes.lanes)
    halves = ir.VectorType(ir.HalfType(), codes.lanes)
    return result(codes), lambda context, builder, _, args: builder.fpext(builder.bitcast(args[0], halves), result.llvm)


@_intrinsic
def to_half(_: Any, vector: Any) -> Any:
    result = Vector(types.uint16, vector.lanes)
    halves = ir.VectorType(ir.HalfType(), vector.lanes)
    return result(vector), lambda context, builder, _, args: builder.bitcast(
        builder.fptrunc(args[0], halves), result.llvm
    )


@_intrinsic
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    vector = chosen if isinstance(chosen, Vector) else other

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        both = zip(args[1:], (chosen, other), strict=True)
        return builder.select(args[0], *(_broadcast(context, builder, *each, vector) for each in both))

    return vector(mask, chosen, other), emit


@_intrinsic
def any_lane(_: Any, mask: Any) -> Any:
    return types.boolean(mask), lambda context, builder, _, args: _call(
        builder, f"llvm.vector.reduce.or.{mask.suffix}", ir.IntType(1), args[0]
    )


@_intrinsic
def packed(_: Any, mask: Any) -> Any:
    """Eight lanes to a byte, the first in the top bit."""
    result = Vector(types.uint8, mask.lanes // 8)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(
            _shuffle(builder, args[0], args[0], [lane ^ 7 for lane in range(mask.lanes)]), result.llvm
        )

    return result(mask), emit


@_intrinsic
def evens_first(_: Any, vector: Any) -> Any:
    order = [*range(0, vector.lanes, 2), *range(1, vector.lanes, 2)]
    return vector(vector), lambda context, builder, _, args: _shuffle(builder, args[0], args[0], order)


def _lanewise(name: str) -> Any:
    def definition(_: Any, vector: Any) -> Any:
        return vector(vector), lambda context, builder, _, args: _call(
            builder, f"llvm.{name}.{vector.suffix}", vector.llvm, args[0]
        )

    return _intrinsic(definition)


rint, floor, magnitude, root = _lanewise("rint"), _lanewise("floor"), _lanewise("fabs"), _lanewise("sqrt")


def _apply(builder: Any, name: str, vector: Vector, left: Any, right: Any) -> Any:
    if name == "max":  # Takes `right` if either is NaN, as one x86 instruction does.
        return builder.select(_apply(builder, ">", vector, left, right), left, right)
    if name == "min":
        return builder.select(_apply(builder, "<", vector, left, right), left, right)
    if name == "shr":
        return (builder.ashr if vector.is_signed else builder.lshr)(left, right)
    if name[0].isalpha():
        return getattr(builder, f"f{name}" if vector.is_float else name)(left, right)
    if vector.is_float:
        return (builder.fcmp_unordered if name == "!=" else builder.fcmp_ordered)(name, left, right)
    return (builder.icmp_signed if vector.is_signed else builder.icmp_unsigned)(name, left, right)


def _binary(name: str, python_operator: Any = None) -> Any:
    def result_of(left: Vector) -> Vector:
        return left if name[0].isalpha() else Vector(types.boolean, left.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right = signature.args
        return _apply(builder, name, left, args[0], _broadcast(context, builder, args[1], right, left))

    if python_operator:
        type_callable(python_operator)(
            lambda _: lambda left, right: result_of(left) if isinstance(left, Vector) else None
        )
        for right in (Vector, types.Number):
            lower_builtin(python_operator, Vector, right)(emit)
    return _intrinsic(lambda _, left, right: (result_of(left)(left, right), emit))


def _reduction(name: str) -> Any:
    """Folds a vector in halves, down to `lanes`; to one lane, it gives a plain number."""

    def definition(_: Any, vector: Any, lanes: Any) -> Any:
        left = lanes.literal_value

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value, count = args[0], vector.lanes
            while count > left:
                count //= 2
                halves = (_shuffle(builder, value, value, list(range(at, at + count))) for at in (0, count))
                value = _apply(builder, name, vector, *halves)
            return value if left > 1 else builder.extract_element(value, _INT32(0))

        return (Vector(vector.element, left) if left > 1 else vector.element)(vector, lanes), emit

    return _intrinsic(definition)


maximum, minimum = _binary("max"), _binary("min")
fold_sum, fold_max = _reduction("add"), _reduction("max")
for _name, _operator in {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "and_": operator.and_,
    "or_": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "<": operator.lt,
    ">": operator.gt,
    "==": operator.eq,
    "!=": operator.ne,
}.items():
    _binary(_name, _operator)
