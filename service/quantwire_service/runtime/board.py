"""The numbers that all the workers of one server see. Each worker writes only its own."""

from collections.abc import Callable
from typing import Any

WARMING, READY, DRAINING = range(3)
_COLUMNS = ("held", "waiting", "compiles", "pids", "is_warm", "connections", "accepts", "ticks")
_WORD, _SERVERS_WORDS = 8, 3
METRICS_BYTES = 2 << 20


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

    def __init__(self, workers: int = 1, allocate: Callable[[int], Any] = bytearray) -> None:
        """`allocate` gives zeroed memory, which must be shared if there are several workers."""
        self.workers = workers
        self._memory = allocate(_WORD * (_SERVERS_WORDS + workers * len(_COLUMNS)) + workers * METRICS_BYTES)
        self._lay_out()

    def _lay_out(self) -> None:
        data = memoryview(self._memory).cast("B")
        words = data.cast("q")
        self.phase, self.replacements, self.has_reload_failed = (words[at : at + 1] for at in range(_SERVERS_WORDS))
        for index, name in enumerate(_COLUMNS):
            setattr(self, name, words[_SERVERS_WORDS + index * self.workers :][: self.workers])
        self.metrics = data[-self.workers * METRICS_BYTES :]
        """Each worker's, one after another. They outlive it."""

    def vacate(self, worker: int) -> None:
        self.held[worker] = self.waiting[worker] = self.pids[worker] = self.is_warm[worker] = 0

    def __getstate__(self) -> tuple[int, Any]:
        return self.workers, self._memory

    def __setstate__(self, state: tuple[int, Any]) -> None:
        self.workers, self._memory = state
        self._lay_out()
