"""The ops that normalise."""

from math import nan

from quantwire_kernels.plan import Primitive
from quantwire_kernels.planning import arguments, numbers
from quantwire_kernels.planning.fusion import Operand, Pending
from quantwire_kernels.planning.lowerings.base import begin_floats, lower, work_for
from quantwire_kernels.planning.traced import Traced
from quantwire_protocol import ops
from quantwire_protocol.tensor import WHOLE


def _normalize(norm: Primitive, axis: int, epsilon: float, x: Traced, stats: tuple[Operand, ...] = ()) -> None:
    x.emit(Pending(norm, stats, x.builder.index_of(numbers.real("epsilon", epsilon, x)), axis=axis))


@lower.register
def _layer_norm(op: ops.LayerNorm, x: Traced) -> None:
    dtype = begin_floats(op, op.out_dtype, x)
    axis = arguments.resolve_axis("begin_norm_axis", op.begin_norm_axis, x)
    stats = []
    for name in ("mean", "variance") if op.return_stats else ():
        buffer = x.builder.output(name, work_for(x.dtype), x.shape[:axis])
        stats.append(Operand(buffer, (1,) * axis + (WHOLE,) * (x.rank - axis)))
        if not x.size:
            x.builder.fill(buffer, nan)
    _normalize(Primitive.CENTER, axis, op.epsilon, x, tuple(stats))
    if op.weight is not None:
        x.apply(Primitive.MUL, arguments.over_axes("weight", op.weight, axis, x))
    if op.bias is not None:
        x.apply(Primitive.ADD, arguments.over_axes("bias", op.bias, axis, x))
    x.cast(dtype)


@lower.register
def _rms_norm(op: ops.RmsNorm, x: Traced) -> None:
    dtype = begin_floats(op, op.out_dtype, x)
    axis = arguments.resolve_axis("begin_norm_axis", op.begin_norm_axis, x)
    _normalize(Primitive.RMS, axis, op.epsilon, x)
    if op.weight is not None:
        x.apply(Primitive.MUL, arguments.over_axes("weight", op.weight, axis, x))
    x.cast(dtype)


@lower.register
def _l2_normalize(op: ops.L2Normalize, x: Traced) -> None:
    dtype = begin_floats(op, op.out_dtype, x)
    _normalize(Primitive.L2, max(x.rank - 1, 0), op.epsilon, x)
    x.cast(dtype)
