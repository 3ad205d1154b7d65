"""Threads that do calls' work a turn at a time, so that a long call holds up no other and an abandoned one stops."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

from quantwire_kernels.backends.base import Routine

T = TypeVar("T")
TURN_SECONDS = 0.02


class Turn(NamedTuple):
    seconds: float
    is_last: bool
    result: Any = None


class Worker:
    def __init__(self, name: str, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, f"quantwire-{name}")
        self.busy_since: float | None = None
        """When the present turn began. It has a meaning only with one thread."""

    def submit(self, function: Callable[..., T], *arguments: Any) -> "Future[T]":
        return self._pool.submit(function, *arguments)

    def take_turn(self, routine: Routine[Any]) -> "Future[Turn]":
        """It goes to the back of the queue."""
        return self._pool.submit(self._advance, routine)

    def _advance(self, routine: Routine[Any]) -> Turn:
        self.busy_since = began = perf_counter()
        try:
            while perf_counter() - began < TURN_SECONDS:
                if event := next(routine):
                    event.synchronize()
        except StopIteration as finished:
            return Turn(perf_counter() - began, is_last=True, result=finished.value)
        finally:
            self.busy_since = None
        return Turn(perf_counter() - began, is_last=False)
