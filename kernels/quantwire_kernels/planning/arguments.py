"""The rules for tensor arguments: what they may hold, and where along x their values apply."""

from math import prod

import numpy as np
from numpy.typing import ArrayLike

from quantwire_kernels.planning.builder import Input
from quantwire_kernels.planning.fusion import Operand, block_counts
from quantwire_kernels.planning.traced import Traced
from quantwire_protocol.dtypes import FLOATS, LIMITS, MINIFLOATS
from quantwire_protocol.errors import ArgumentError, show
from quantwire_protocol.ops import Linear
from quantwire_protocol.tensor import WHOLE, Blocks, Shape


def require_tensor(name: str, value: object) -> Input:
    if not isinstance(value, Input):
        raise ArgumentError(f"{name} is {show(value)}; expected a tensor")
    return value


def require_floats(name: str, value: object, x: Traced) -> Input:
    """Raw bits that are stored as x's were, such as bfloat16 in uint16, are what x_dtype said of those."""
    tensor = require_tensor(name, value)
    if x.relabelled.get(tensor.dtype) in FLOATS:
        return tensor._replace(dtype=x.relabelled[tensor.dtype])
    if tensor.dtype not in FLOATS:
        raise ArgumentError(f"{name} is {tensor.dtype}; expected one of {', '.join(FLOATS)}")
    return tensor


def require_divisor(name: str, values: ArrayLike, work: str) -> None:
    with np.errstate(all="ignore"):
        rounded = np.asarray(values, work)
    good = np.isfinite(rounded) & (rounded != 0)
    if not good.all():
        found = np.asarray(values)[~good][0]
        raise ArgumentError(f"{name} holds {found}; to divide by it, it must be finite and not zero in {work}")


def require_zero_point(name: str, values: ArrayLike, dtype: str) -> None:
    with np.errstate(all="ignore"):
        exact = np.asarray(values, np.float64)
    low, high = (0, 0) if dtype in MINIFLOATS else LIMITS[dtype]
    good = (exact >= low) & (exact <= high) & (exact == np.rint(exact))
    if not good.all():
        expected = f"an integer from {low} to {high}" if high else "0"
        raise ArgumentError(f"{name} holds {exact[~good][0]:g}; expected {expected} for {dtype}")


def resolve_axis(name: str, axis: int, x: Traced) -> int:
    if not -x.rank <= axis < x.rank:
        expected = f"{-x.rank} to {x.rank - 1}" if x.rank else "an x with at least one axis"
        raise ArgumentError(f"{name} is {axis}, but x has shape {list(x.shape)}; expected {expected}")
    return axis % x.rank


def trimmed(shape: Shape, blocks: Blocks) -> Blocks:
    """A block that covers its axis is the whole axis, unless more rows could change that."""
    return tuple(
        WHOLE if axis and block is not WHOLE and block >= size > 0 else block
        for axis, (size, block) in enumerate(zip(shape, blocks, strict=True))
    )


def _broadcast(name: str, tensor: Input, shape: Shape, x: Traced, expected: str) -> Operand:
    if len(shape) != x.rank or any(size not in (1, full) for size, full in zip(shape, x.shape, strict=True)):
        raise ArgumentError(f"{name} has shape {list(tensor.shape)}; expected {expected}")
    blocks = [WHOLE if size == 1 else 1 for size in shape]
    if tensor.is_column:
        blocks[0] = 1
    return Operand(tensor.buffer, tuple(blocks))


def _row_part(tensor: Input) -> tuple[int, Shape]:
    """How many rows the tensor covers (1 for all alike), and its shape within a row."""
    return (tensor.shape[0], tensor.shape[1:]) if tensor.is_column else (1, tensor.shape)


def _placed(rows: int, axis: int, sizes: Shape, x: Traced) -> Shape:
    shape = (1,) * axis + sizes + (1,) * (x.rank - axis - len(sizes))
    return (shape[0] * rows, *shape[1:])


def along_axis(name: str, tensor: Input, axis: int, x: Traced) -> Operand:
    rows, own = _row_part(tensor)
    expected = f"[{x.shape[axis]}], the size of axis {axis} of x {list(x.shape)}"
    if own != (x.shape[axis],) and not (tensor.is_column and prod(own) == 1):
        raise ArgumentError(f"{name} has shape {list(own)}; expected {expected}")
    if tensor.is_column and axis == 0 and prod(own) != 1:
        raise ArgumentError(f"{name} holds {prod(own)} values a row; expected one, since axis is 0")
    return _broadcast(name, tensor, _placed(rows, axis, (prod(own),), x), x, expected)


def over_axes(name: str, value: object, axis: int, x: Traced) -> Operand:
    """A norm's weight or bias: flat, or broadcast to the axes from `axis` on."""
    tensor = require_floats(name, value, x)
    rows, own = _row_part(tensor)
    normalized = x.shape[axis:]
    if own == (prod(normalized),):
        own = normalized
    while len(own) > len(normalized) and own[0] == 1:
        own = own[1:]
    expected = f"[{prod(normalized)}] or a shape that broadcasts to the normalised axes {list(normalized)}"
    shape = _placed(rows, x.rank - len(own), own, x) if len(own) <= len(normalized) else ()
    return _broadcast(name, tensor, shape, x, expected)


def linear(name: str, tensor: Input, op: Linear, x: Traced) -> Operand:
    """A scale or zero point of the ONNX ops."""
    rows, own = _row_part(tensor)
    if prod(own) == 1 and (tensor.is_column or op.block_size is None or len(own) != x.rank):
        return _broadcast(name, tensor, _placed(rows, 0, (), x) if x.rank else (), x, "one value a row")
    if op.block_size is not None:
        blocks = op.blocks(x.rank)
        expected = block_counts(x.shape, blocks)
        if tensor.shape != expected:
            raise ArgumentError(
                f"{name} has shape {list(tensor.shape)}; expected {list(expected)}, "
                f"one value for each {list(blocks)} block of x {list(x.shape)}"
            )
        return Operand(tensor.buffer, trimmed(x.shape, blocks))
    if len(tensor.shape) == x.rank > 1:
        expected_shape = f"a shape that broadcasts to x {list(x.shape)}, or block_size for one value a block"
        return _broadcast(name, tensor, tensor.shape, x, expected_shape)
    if len(own) != 1 or not x.rank:
        raise ArgumentError(
            f"{name} has shape {list(tensor.shape)}; expected one value, one axis, or the rank of x {list(x.shape)}"
        )
    if op.axis is None and x.rank > 1:
        raise ArgumentError(f"{name} is 1-D and x has shape {list(x.shape)}; give the axis that it runs along")
    return along_axis(name, tensor, resolve_axis("axis", op.axis or 0, x), x)
