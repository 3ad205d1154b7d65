"""The numbers that all the workers of one server see. Each worker writes only its own."""

from collections.abc import Callable
from typing import Any

WARMING, READY, DRAINING = range(3)
_COLUMNS = ("held", "waiting", "compiles", "pids", "is_warm", "connections", "accepts", "ticks")
_WORD = 8


class Board:
    held: memoryview
    """For each worker, as are the rest: the bytes that its calls hold."""
    waiting: memoryview
    compiles: memoryview
    pids: memoryview
    is_warm: memoryview
    connections: memoryview
    accepts: memoryview
    ticks: memoryview
    """It goes up for as long as the worker's event loop turns."""

    def __init__(self, workers: int = 1, counters: int = 0, allocate: Callable[[int], Any] = bytearray) -> None:
        """`allocate` gives zeroed memory, which must be shared if there are several workers."""
        self.workers, self._counters = workers, counters
        self._memory = allocate(_WORD * (2 + workers * (len(_COLUMNS) + counters)))
        self._lay_out()

    def _lay_out(self) -> None:
        data = memoryview(self._memory).cast("B")
        words = data.cast("q")
        self.phase, self.replacements = words[:1], words[1:2]
        for index, name in enumerate(_COLUMNS):
            setattr(self, name, words[2 + index * self.workers :][: self.workers])
        self.counters: Any = data[_WORD * (2 + len(_COLUMNS) * self.workers) :].cast("d")
        """Each worker's metrics, one after another. They outlive it."""

    def vacate(self, worker: int) -> None:
        self.held[worker] = self.waiting[worker] = self.pids[worker] = self.is_warm[worker] = 0

    def __getstate__(self) -> tuple[int, int, Any]:
        return self.workers, self._counters, self._memory

    def __setstate__(self, state: tuple[int, int, Any]) -> None:
        self.workers, self._counters, self._memory = state
        self._lay_out()
