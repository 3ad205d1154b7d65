"""Where a call can be cut along x's leading axis without changing its result."""

from collections.abc import Mapping
from math import lcm
from typing import NamedTuple

from quantwire_protocol.dtypes import BITS
from quantwire_protocol.ops.base import Combine, Op
from quantwire_protocol.ops.chain import Chain, steps_of
from quantwire_protocol.tensor import WHOLE


class RowRule(NamedTuple):
    grain: int | None
    """Cuts may fall at multiples of this many rows, or nowhere if it is WHOLE."""
    followers: dict[str, int]
    """The tensor arguments to cut along with x, and how many rows of x each of their rows covers."""
    outputs: Mapping[str, Combine]

    @property
    def is_by_rows(self) -> bool:
        return all(combine is Combine.CONCATENATE for combine in self.outputs.values())


def row_rule(op: Op, rank: int) -> RowRule:
    """`op` must hold, for each tensor argument, something with a `shape`."""
    outputs = steps_of(op)[-1].outputs
    uncut = RowRule(WHOLE, {}, outputs)
    if not rank or Combine.NEVER in outputs.values():
        return uncut
    grain, followers = 1, {}
    for index, step in enumerate(steps_of(op)):
        together = step.rows_together(rank)
        unpacks_rows = rank == 1 and any(each.x_dtype and BITS[each.x_dtype] == 4 for each in (op, step))
        if together is WHOLE or unpacks_rows:
            return uncut
        grain = lcm(grain, together)
        for name in step.tensor_arguments:
            shape = getattr(getattr(step, name), "shape", None)
            if shape and step.follows_rows(shape, rank):
                followers[f"steps.{index}.{name}" if isinstance(op, Chain) else name] = together
    return RowRule(grain, followers, outputs)
