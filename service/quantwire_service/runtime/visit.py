"""One call's stay in the server: the memory that it holds, its waits, and whether its caller is still there."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from time import perf_counter
from typing import Any, TypeVar

from quantwire_kernels.backends.base import Event, Routine
from quantwire_protocol.errors import QuantwireError
from quantwire_service.runtime.admission import Budget, Ticket
from quantwire_service.runtime.worker import Worker

T = TypeVar("T")

INLINE_BYTES = 2 << 20
"""Work on up to this much stays on the event loop, since a hop to a thread would cost more."""
_WATCH_AFTER_SECONDS = 0.02  # Most calls are done before watching for a hang-up would be worth its cost.
_SPIN_SECONDS, _POLL_SECONDS = 0.002, 0.001


class HungUpError(QuantwireError):
    """The caller has gone, so there is nobody to answer."""

    status, code = 499, "hung_up"


def _next_size(decoding: Generator[int, None, T]) -> int | list[T]:
    """Or, at the end, the result in a list."""
    try:
        return next(decoding)
    except StopIteration as finished:
        return [finished.value]


async def _passed(event: Event) -> None:
    """Polls, since a small call is done on the card sooner than a thread could be woken to wait for it."""
    began = perf_counter()
    while not event.query():
        await asyncio.sleep(0 if perf_counter() - began < _SPIN_SECONDS else _POLL_SECONDS)


class Visit:
    __slots__ = (
        "_awaited",
        "_helpers",
        "_is_abandoned",
        "_watcher",
        "computed",
        "hang_up",
        "queued",
        "received",
        "ticket",
    )

    def __init__(self, budget: Budget, helpers: Worker) -> None:
        self.ticket = Ticket(budget)
        self.received = 0
        self.queued = self.computed = 0.0
        self.hang_up: Callable[[], Awaitable[None]] | None = None
        """Returns once the caller has gone. From when it is set, a hang-up ends any wait with HungUpError."""
        self._helpers = helpers
        self._watcher: asyncio.TimerHandle | asyncio.Future[None] | None = None
        self._awaited: Future[Any] | asyncio.Future[Any] | None = None
        self._is_abandoned = False

    def end(self) -> None:
        self.ticket.release()
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None

    async def charge(self, size: int) -> None:
        """Before the memory is allocated. Where every call passes, asking the ticket first spares a coroutine."""
        if granted := self.ticket.charge(size):
            await self.wait_for(granted)

    async def wait_for(self, granted: asyncio.Future[None]) -> None:
        began = perf_counter()
        await self._wait(granted)
        self.queued += perf_counter() - began

    async def offload(self, function: Callable[..., T], *arguments: Any) -> T:
        return await self._wait(self._helpers.submit(function, *arguments))

    async def decode(self, decoding: Generator[int, None, T], weight: int = 0) -> T:
        """Charges each size that a decoder yields, before it goes on."""
        while True:
            size = await self.offload(_next_size, decoding) if weight > INLINE_BYTES else _next_size(decoding)
            if isinstance(size, list):
                return size[0]
            weight += size
            await self.charge(size)

    async def do(self, routine: Routine[T], worker: Worker | None) -> T:
        """In turns with the worker's other calls or, without one, on the event loop."""
        began = perf_counter()
        try:
            while worker is None:
                if event := next(routine):
                    await _passed(event)
            while True:
                turn = await self._wait(worker.take_turn(routine))
                self.queued += perf_counter() - began - turn.seconds
                self.computed += turn.seconds
                if turn.is_last:
                    return turn.result  # type: ignore[no-any-return]
                began = perf_counter()
        except StopIteration as finished:
            self.computed += perf_counter() - began
            return finished.value  # type: ignore[no-any-return]
        except HungUpError:
            with suppress(Exception):  # It waits for what the device has queued, which fails if the device has.
                await asyncio.wrap_future(self._helpers.submit(routine.close))
            raise

    async def _wait(self, future: Future[T] | asyncio.Future[T]) -> T:
        """Work that has begun on a thread is waited for in any case, since it uses the ticket's memory."""
        if self.hang_up and not self._watcher:
            self._watcher = asyncio.get_running_loop().call_later(_WATCH_AFTER_SECONDS, self._start_watching)
        self._awaited = future
        try:
            result = await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if not self._is_abandoned:
                raise
        finally:
            self._awaited = None
        if self._is_abandoned:
            raise HungUpError("the caller hung up")
        return result

    def _start_watching(self) -> None:
        self._watcher = asyncio.ensure_future(self._watch())

    async def _watch(self) -> None:
        assert self.hang_up
        await self.hang_up()
        self._is_abandoned = True
        if self._awaited:
            self._awaited.cancel()
