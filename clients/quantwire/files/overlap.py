"""Keeps a few calls under way at once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
CALLS_IN_FLIGHT = 2


def overlapped(call: Callable[[T], R], pieces: Iterable[T]) -> Iterator[R]:
    """Results in order. The caller reads and writes while calls are out."""
    pool = ThreadPoolExecutor(CALLS_IN_FLIGHT)
    pending: deque[Future[R]] = deque()
    try:
        for piece in pieces:
            pending.append(pool.submit(call, piece))
            if len(pending) > CALLS_IN_FLIGHT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
