"""The table of lowerings, and how an op begins."""

from functools import singledispatch

from quantwire_kernels.planning.traced import Traced
from quantwire_protocol import ops
from quantwire_protocol.dtypes import BITS, FLOATS, INTEGERS
from quantwire_protocol.errors import ArgumentError


@singledispatch
def lower(op: ops.Op, x: Traced) -> None:
    """Applies `op` to x. If it has a `y`, it ends with a cast to that dtype."""
    raise NotImplementedError(f"{op.op} has no lowering")


def lower_step(op: ops.Op, x: Traced) -> None:
    if not isinstance(op, ops.Chain):
        x.relabel(op.x_dtype)
        if x.dtype == "float8_e8m0fnu":
            raise ArgumentError("x is float8_e8m0fnu, which is for scales only")
    lower(op, x)


def work_for(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def refuse_bare_uint16(op: ops.Op, x: Traced) -> None:
    if x.dtype == "uint16" and op.x_dtype is None:
        raise ArgumentError(
            'x is uint16, which is also how bfloat16 is stored; say which with x_dtype="bfloat16" or "uint16"'
        )


def begin_floats(op: ops.Op, out_dtype: str | None, x: Traced) -> str:
    """Starts an op on real numbers; returns the dtype of its result."""
    refuse_bare_uint16(op, x)
    if out_dtype is None and x.dtype not in FLOATS:
        raise ArgumentError(f"x is {x.dtype}; expected one of {', '.join(FLOATS)}, or a float out_dtype")
    dtype = out_dtype or x.dtype
    if x.dtype in INTEGERS:  # float32 does not hold every 32-bit integer.
        x.work_in("float64" if BITS[x.dtype] >= 32 else work_for(dtype))
    else:
        x.work_in(work_for(x.dtype))
    return dtype
