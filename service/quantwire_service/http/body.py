"""Takes a request in: each byte is charged to its ticket before it is read, inflated or decoded."""

import asyncio
from collections.abc import Callable, Generator
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
from starlette.types import Receive, Scope

from quantwire_protocol.errors import MalformedError
from quantwire_protocol.tensor import Bytes
from quantwire_service.http import reply as wire
from quantwire_service.runtime.admission import Ticket
from quantwire_service.runtime.service import State

T = TypeVar("T")

CALL_BYTES = 8 << 10
"""Charged for each request, for the objects that describe it."""
INLINE_BYTES = 2 << 20
"""Work on up to this much stays on the event loop, since a hop to a thread would cost more."""
_SLOW_TO_PIN_BYTES = 32 << 20


def _advance(steps: Generator[int, None, T]) -> int | tuple[T]:
    try:
        return next(steps)
    except StopIteration as finished:
        return (finished.value,)


class Intake:
    __slots__ = ("queued", "receive", "received", "scope", "state", "ticket")

    def __init__(self, state: State, scope: Scope, receive: Receive) -> None:
        self.state = state
        self.scope = scope
        self.receive = receive
        self.ticket = Ticket(state.budget)
        self.received = 0
        self.queued = 0.0

    async def read(self, headers: dict[bytes, bytes]) -> Bytes:
        limit, backend = self.state.settings.max_body_bytes, self.state.engine.backend
        declared = headers.get(b"content-length")
        size = 0 if declared is None else int(declared)
        wire.require_within(size, limit)
        # Most results are the size of the body; taking that now spares a second wait with the body in hand.
        if waiting := self.ticket.charge(CALL_BYTES + size, size + CALL_BYTES):
            await self.wait(waiting)
        piece, more = _piece(await self.receive())
        if declared is None:
            body = await self._read_unsized(piece, more)
        elif len(piece) == size and not backend.queues_work:
            body = np.frombuffer(piece, np.uint8)
        else:
            body = await self._read_sized(piece, more, size)
        self.received = len(body)
        if (coding := headers.get(b"content-encoding")) and coding.lower() != b"identity":
            return await self.drive(wire.inflate(body, coding.lower(), limit, backend.allocate), 32 * len(body))
        return body

    async def _read_sized(self, piece: bytes, more: bool, size: int) -> Bytes:
        backend = self.state.engine.backend
        slow = backend.queues_work and size > _SLOW_TO_PIN_BYTES
        body = await self.offload(backend.allocate, size) if slow else backend.allocate(size)
        rest, fill = body.data, (self.scope.get("extensions") or {}).get(wire.FILL)
        while True:
            rest[: len(piece)] = piece
            rest = rest[len(piece) :]
            if not rest:
                return body
            if not more:  # uvicorn drops the body of a request that asks to switch protocols.
                raise MalformedError("the body ended early; send it over HTTP/1.1, without an Upgrade header")
            if filling := fill and fill(rest):
                if not await filling:
                    raise wire.HungUpError("the caller hung up while sending")
                return body
            piece, more = _piece(await self.receive())

    async def _read_unsized(self, piece: bytes, more: bool) -> Bytes:
        pieces, size = [], 0
        while True:
            size += len(piece)
            wire.require_within(size, self.state.settings.max_body_bytes)
            await self.wait(self.ticket.charge(2 * len(piece) + 64))
            pieces.append(piece)
            if not more:
                break
            piece, more = _piece(await self.receive())
        allocate = self.state.engine.backend.allocate
        body = await self.offload(wire.join, pieces, allocate) if size > INLINE_BYTES else wire.join(pieces, allocate)
        self.ticket.used -= size  # The pieces are gone.
        return body

    async def drive(self, steps: Generator[int, None, T], weight: int = 0) -> T:
        """Runs a decoder, charging each size that it yields before it goes on."""
        while True:
            step = await self.offload(_advance, steps) if weight > INLINE_BYTES else _advance(steps)
            if isinstance(step, tuple):
                return step[0]
            weight += step
            if waiting := self.ticket.charge(step):
                await self.wait(waiting)

    async def wait(self, waiting: "asyncio.Future[None] | None") -> None:
        if waiting:
            started = perf_counter()
            await waiting
            self.queued += perf_counter() - started

    async def offload(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.state.codec_pool, function, *arguments)


def _piece(message: Any) -> tuple[bytes, bool]:
    if message["type"] != "http.request":
        raise wire.HungUpError("the caller hung up while sending")
    return message.get("body", b""), message.get("more_body", False)
