"""Whether a call can be cut along x's leading axis without changing its result."""

from math import lcm
from typing import NamedTuple

from quantwire_protocol.dtypes import BITS
from quantwire_protocol.ops import Chain, Op, steps_of
from quantwire_protocol.tensor import WHOLE


class RowRule(NamedTuple):
    grain: int
    """Cuts may fall at multiples of this many rows, or nowhere if it is WHOLE."""
    followers: dict[str, int]
    """The tensor arguments to cut along with x, and how many rows of x each of their rows covers."""


def row_rule(op: Op, rank: int) -> RowRule:
    """`op` must hold, for each tensor argument, something with a `shape`."""
    if not rank:
        return RowRule(WHOLE, {})
    grain, followers = 1, {}
    for index, step in enumerate(steps_of(op)):
        together = step.rows_together(rank)
        unpacks_rows = rank == 1 and any(BITS.get(each.x_dtype or "") == 4 for each in (op, step))
        grain = WHOLE if unpacks_rows else lcm(grain, together)
        for name in step.tensor_arguments:
            shape = getattr(getattr(step, name), "shape", None)
            if shape and step.follows_rows(shape, rank):
                followers[f"steps.{index}.{name}" if isinstance(op, Chain) else name] = together
    return RowRule(grain, followers)
