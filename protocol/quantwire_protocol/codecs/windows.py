"""Tensors that lie in a caller's shared memory, and not in the body."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from quantwire_protocol.errors import ArgumentError, MalformedError, show
from quantwire_protocol.tensor import Bytes

OFF = "shared memory is off; start the server with --shared-memory"
OUTPUT_ALIGNMENT = 8  # Of the widest dtype.


class Window(NamedTuple):
    """Some bytes of a registered region."""

    region: str
    offset: int
    size: int

    @classmethod
    def parse(cls, region: Any, offset: Any, size: Any) -> "Window":
        if type(region) is not str or type(offset) is not int or type(size) is not int or min(offset, size) < 0:
            raise MalformedError(
                f"found the region {show(region)}, the offset {show(offset)} and the size {show(size)}; "
                "expected a name and two integers, neither negative"
            )
        return cls(region, offset, size)


class Regions:
    """Those that one caller has registered. This class stands for a server that takes none."""

    def view(self, window: Window) -> Bytes:
        raise ArgumentError(OFF)

    def may_fill(self, window: Window, inputs: Iterable[Window]) -> bool:
        """Whether a kernel may write there while it reads these."""
        file, start = self._place(window)
        for other in inputs:
            other_file, other_start = self._place(other)
            if file == other_file and other_start - window.size < start < other_start + other.size:
                return False
        return not start % OUTPUT_ALIGNMENT

    def _place(self, window: Window) -> tuple[int, int]:
        """Which file it lies in, and where."""
        raise NotImplementedError


NO_REGIONS = Regions()
