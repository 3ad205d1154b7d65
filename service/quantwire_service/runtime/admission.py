"""Admission by bytes: a call holds a ticket for its memory from before it is allocated until the reply is out."""

import asyncio
from collections import deque
from typing import Any

from quantwire_protocol.errors import TooLargeError, UnavailableError

MAX_WAITING = 256
MAX_WAIT_SECONDS = 2.0
SMALL_CALL_BYTES = 4 << 20
_SMALL_CALLS_AT_LEAST = 8
_POLL_SECONDS = 0.002


class Ticket:
    __slots__ = ("budget", "held", "used")

    def __init__(self, budget: "Budget") -> None:
        self.budget = budget
        self.held = 0
        self.used = 0
        """What the call needs so far; it may hold more, in expectation."""

    def charge(self, size: int, expected: int = 0) -> "asyncio.Future[None] | None":
        """Takes `size` bytes, and `expected` more for later. If that means waiting, returns what to await."""
        budget = self.budget
        self.used += size
        if self.used <= self.held:
            return None
        if self.used > budget.limit:
            raise TooLargeError(
                f"this call needs {self.used} bytes of memory or more, and the server's --max-inflight-bytes "
                f"is {budget.limit}; send it in smaller pieces"
            )
        more = min(self.used + expected, budget.limit) - self.held
        is_next = self.held or not budget.waiting
        if not (is_next and budget.take(more)) and not budget.take_reserve(self.held + more, more):
            return budget.enqueue(self, more)
        self.held += more
        return None

    def release(self) -> None:
        budget = self.budget
        budget.ledger[budget.worker] -= self.held
        self.held = 0
        if budget.waiting:
            budget.wake()


class Budget:
    """For use on the event loop alone."""

    def __init__(self, limit: int, reserve: int = 0, ledger: Any = None, worker: int = 0) -> None:
        """`reserve` is beyond the limit, and for small calls alone: large ones can neither take it nor go first.

        `ledger` has what each of the server's workers holds.
        """
        self.limit = limit
        self._reserve = reserve
        self.ledger, self.worker = ledger or [0], worker
        self._is_polling = False
        self.waiting: deque[tuple[Ticket, int, asyncio.Future[None]]] = deque()

    @property
    def held(self) -> int:
        return sum(self.ledger)

    def take(self, size: int, beyond_limit: int = 0) -> bool:
        """It claims first and then looks, so that two workers cannot both take the last of the memory."""
        ledger, worker = self.ledger, self.worker
        ledger[worker] += size
        if sum(ledger) <= self.limit + beyond_limit:
            return True
        ledger[worker] -= size
        return False

    def take_reserve(self, call_bytes: int, more: int) -> bool:
        """The largest that may use it get only half, so that their stalled uploads leave room for the smallest."""
        most = min(self._reserve // _SMALL_CALLS_AT_LEAST, SMALL_CALL_BYTES)
        open_to_it = self._reserve if call_bytes <= most // _SMALL_CALLS_AT_LEAST else self._reserve // 2
        return call_bytes <= most and self.take(more, open_to_it)

    def enqueue(self, ticket: Ticket, size: int) -> "asyncio.Future[None]":
        # If all that is held belongs to calls that wait for more, none of it will ever come free.
        deadlocked = ticket.held and ticket.held + sum(other.held for other, _, _ in self.waiting) == self.held
        if deadlocked or len(self.waiting) >= MAX_WAITING:
            raise self._full()
        loop = asyncio.get_running_loop()
        granted = loop.create_future()
        entry = ticket, size, granted
        # A call that is under way goes first: finishing it is what frees memory.
        (self.waiting.appendleft if ticket.held else self.waiting.append)(entry)

        def give_up() -> None:
            if not granted.done():
                granted.set_exception(self._full())

        def leave(_: object) -> None:
            timer.cancel()
            if entry in self.waiting:
                self.waiting.remove(entry)
                self.wake()

        timer = loop.call_later(MAX_WAIT_SECONDS, give_up)
        granted.add_done_callback(leave)
        if len(self.ledger) > 1 and not self._is_polling:
            self._poll()
        return granted

    def _poll(self) -> None:
        """Other workers give memory back without saying so."""
        self.wake()
        self._is_polling = bool(self.waiting)
        if self._is_polling:
            asyncio.get_running_loop().call_later(_POLL_SECONDS, self._poll)

    def wake(self) -> None:
        passed_over = False
        for entry in list(self.waiting):
            ticket, size, granted = entry
            if granted.done():
                continue
            if (ticket.held or not passed_over) and self.take(size):
                self.waiting.remove(entry)
                ticket.held += size
                granted.set_result(None)
            else:
                passed_over = True
        stuck = [entry for entry in self.waiting if entry[0].held and not entry[2].done()]
        if stuck and sum(ticket.held for ticket, _, _ in stuck) == self.held:
            stuck[0][2].set_exception(self._full())

    def _full(self) -> UnavailableError:
        return UnavailableError(f"the server is full: calls hold {self.held} of its {self.limit} bytes; try again")
