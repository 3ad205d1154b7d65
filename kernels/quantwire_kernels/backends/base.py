"""What the server asks of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from quantwire_kernels.plan import Pass, Plan
from quantwire_protocol.dtypes import BITS, DTYPES
from quantwire_protocol.tensor import Bytes

Program = Callable[[Sequence[Bytes]], Bytes]
"""Starts a plan on its inputs. The block of outputs that it returns is valid after `synchronize`."""


class Backend(ABC):
    name: str
    device = "cpu"
    operand_dtypes = frozenset(dtype for dtype in DTYPES if BITS[dtype] > 4)
    queues_work = False
    """Whether programs only enqueue work, so that one thread must own the device."""
    compiles = 0
    warming = True
    """What is compiled while this holds is kept for good."""

    @abstractmethod
    def load(self, plan: Plan) -> Program:
        """Slow only where `must_compile` says so."""

    def must_compile(self, plan: Plan) -> bool:
        return False

    @abstractmethod
    def working_bytes(self, step: Pass) -> int:
        """The memory that a pass takes while it runs, beyond the plan's own buffers."""

    def allocate(self, size: int) -> Bytes:
        """Uninitialised host memory that the device reads quickly."""
        return np.empty(size, np.uint8)

    def adopt_thread(self) -> None:  # noqa: B027 (only CUDA has a current device)
        """Makes the calling thread's work go to this device."""

    def keep(self, data: Bytes) -> None:  # noqa: B027 (host memory is already resident)
        """Makes this very array resident: programs that are given it skip the upload."""

    def synchronize(self) -> None:  # noqa: B027 (a CPU program has finished when it returns)
        """Waits for every program started so far."""

    def trim(self, keep: int) -> None:  # noqa: B027 (malloc does this for ordinary memory)
        """Gives back host memory that is cached for `allocate`, if there is more of it than `keep` bytes."""

    def footprint(self, plan: Plan) -> int:
        return plan.output_bytes + plan.scratch_bytes + max(map(self.working_bytes, plan.passes), default=0)
