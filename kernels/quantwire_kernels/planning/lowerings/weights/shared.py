"""What encoding and decoding share."""

from quantwire_kernels.plan import Buffer, Number, Primitive
from quantwire_kernels.planning import numbers
from quantwire_kernels.planning.traced import Traced
from quantwire_kernels.sizes import DependsOnRowsError, RowSize
from quantwire_protocol import ops
from quantwire_protocol.errors import ArgumentError
from quantwire_protocol.weights import WeightFormat


def begin(op: ops.EncodeWeight | ops.DecodeWeight, x: Traced) -> None:
    if x.shape and isinstance(x.shape[0], RowSize):
        raise DependsOnRowsError
    if not x.size or (x.rank != 2 and not op.layout.is_flat):
        raise ArgumentError(f"x has shape {list(x.shape)}; expected a matrix with at least one element")
    x.work_in("float32")


def global_scale_of(op: ops.EncodeWeight | ops.DecodeWeight, x: Traced) -> Number | None:
    if op.global_scale is None:
        return None
    check = numbers.divisor if op.layout.global_scale == "divides" else numbers.real
    return check("global_scale", op.global_scale, x)


def steps_of(scales: Buffer, layout: WeightFormat, global_scale: Number | None, x: Traced) -> Buffer:
    """What each block's elements are multiplied by."""
    if global_scale is None:
        return scales
    steps = Traced(x.builder, scales, (scales.length,))
    steps.apply(Primitive.DIV if layout.global_scale == "divides" else Primitive.MUL, global_scale)
    steps.store(buffer := x.builder.allocate("float32", scales.length))
    return buffer
