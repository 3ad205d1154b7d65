"""What the engine asks of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from quantwire_kernels.binding import Binding
from quantwire_kernels.plan import ARITHMETIC, BYTE_DTYPES, Grid, Pass, Plan
from quantwire_protocol.dtypes import BITS
from quantwire_protocol.tensor import Bytes, Tensors

T = TypeVar("T")
_TEMPORARY_BYTES = 48
MAY_BLOCK_NANOSECONDS = 1_000_000
"""The cost of a pass that may wait for a device or a thread, which no event loop can afford."""


class Event(Protocol):
    """A point in a device's queue of work."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


Routine = Generator[Event | None, None, T]
"""Work that pauses: with an event that must pass before it goes on, or with None where it could be set aside.

Whoever drives it chooses how to wait, what else to do in between, and whether to close it unfinished.
"""


def finish(routine: Routine[T]) -> T:
    """Does the work on this thread."""
    try:
        while True:
            if event := next(routine):
                event.synchronize()
    except StopIteration as finished:
        return finished.value  # type: ignore[no-any-return]
    except BaseException:
        routine.close()
        raise


class Kernel(ABC):
    """A pass as one back end runs it, whatever the row count and the numbers."""

    is_ready = True

    def compile(self) -> None:  # noqa: B027 (most are ready from the start)
        """It may take seconds."""

    @abstractmethod
    def working_bytes(self, grid: Grid) -> int:
        """The memory that it takes while it runs, beyond the plan's own buffers."""

    @abstractmethod
    def nanoseconds(self, grid: Grid) -> int:
        """Roughly how long it keeps the calling thread."""


class Program:
    def __init__(self, plan: Plan, kernels: Sequence[Any]) -> None:
        self.plan = plan
        self.kernels = kernels
        """One for each pass, of the back end's own kind."""
        self.is_ready = all(kernel.is_ready for kernel in kernels)

    def compile(self) -> None:
        for kernel in self.kernels:
            kernel.compile()
        self.is_ready = True


@dataclass(slots=True)
class Task:
    program: Program
    binding: Binding
    inputs: Sequence[Bytes]
    main: Bytes | None = None
    """Memory for `y`, apart from every input. A back end puts its own here if there is none that it can use."""
    further: Bytes | None = None
    """A back end puts the other outputs here."""

    def results(self) -> Tensors:
        assert self.main is not None and self.further is not None
        return self.binding.results(self.main, self.further)


def reference_bytes(pass_: Pass, grid: Grid) -> int:
    """The memory that torch takes for a pass."""
    same_type = pass_.sink and pass_.source.dtype == pass_.sink.dtype == pass_.work
    in_place = same_type and all(each.primitive in ARITHMETIC and not each.operands for each in pass_.code)
    elements = grid.rows * (grid.width if grid.bands else max(grid.width, grid.pitch))
    return elements * (BITS[pass_.work] // 8 if in_place else _TEMPORARY_BYTES * (1 + bool(grid.bands)))


class Backend(ABC):
    name: str
    device = "cpu"
    operand_dtypes = BYTE_DTYPES
    copies_inputs = False
    compiles = 0
    keeps_every_kernel = True
    """While this holds, what is compiled stays loaded and cached on disk."""

    @abstractmethod
    def kernel(self, pass_: Pass) -> Kernel:
        """It compiles nothing yet."""

    @abstractmethod
    def execute(self, tasks: Sequence[Task]) -> Routine[None]:
        """Several threads may each drive one of these."""

    def load(self, plan: Plan) -> Program:
        return Program(plan, [self.kernel(pass_) for pass_ in plan.passes])

    def allocate(self, size: int) -> Bytes:
        """Uninitialised host memory that the device reads quickly."""
        return np.empty(size, np.uint8)

    def keep(self, data: Bytes) -> None:  # noqa: B027 (host memory is already resident)
        """Makes this very array resident for as long as it lives: tasks that are given it skip the upload."""

    def trim(self) -> None:  # noqa: B027 (malloc does this for ordinary memory)
        """Gives back host memory that is cached for `allocate`."""

    def failure(self) -> str | None:
        """Why the device can do no more work, if it cannot. This does not wait."""
        return None
