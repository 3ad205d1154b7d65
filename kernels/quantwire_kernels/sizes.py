"""Sizes that follow the number of x's rows, so that one plan serves any number of them."""

from dataclasses import dataclass
from math import gcd
from typing import Any, NoReturn, TypeAlias

Size: TypeAlias = Any
"""An int or a RowSize. In a shape, only the first size is ever a RowSize."""


class DependsOnRowsError(Exception):
    """Planning has come to a choice that the number of rows decides."""


@dataclass(frozen=True, slots=True)
class RowSize:
    """`ceil(rows * before / block) * after`, for two rows or more. It equals no int."""

    before: int = 1
    block: int = 1
    after: int = 1

    def __mul__(self, factor: int) -> Size:
        if not isinstance(factor, int):
            raise DependsOnRowsError
        if self.block == 1:
            return factor and RowSize(self.before * factor)
        return factor and RowSize(self.before, self.block, self.after * factor)

    __rmul__ = __mul__

    def _undecided(self, _: object) -> NoReturn:
        raise DependsOnRowsError

    __lt__ = __le__ = __gt__ = __ge__ = __mod__ = __sub__ = _undecided


ROWS: Size = RowSize()
MANY_ROWS = 1 << 32
"""What a back end assumes when it chooses its tiles."""


def size_at(size: Size, rows: int) -> int:
    return size if type(size) is int else -(-rows * size.before // size.block) * size.after


def blocks_in(size: Size, block: Size) -> Size:
    """The last one may be short."""
    if size == block != 0:
        return 1
    if isinstance(block, RowSize) or (isinstance(size, RowSize) and size.after != 1):
        raise DependsOnRowsError
    if isinstance(size, int):
        return -(-size // block)
    common = gcd(size.before, size.block * block)
    return RowSize(size.before // common, size.block * block // common)


def is_never_above(size: Size, other: Size) -> bool:
    if isinstance(size, int) and isinstance(other, int):
        return size <= other
    is_alike = isinstance(size, RowSize) and isinstance(other, RowSize) and size.block == other.block
    return is_alike and size.before <= other.before and size.after <= other.after
