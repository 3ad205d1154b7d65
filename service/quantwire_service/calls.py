"""The one path from a request's bytes to its reply's: admit, read, decode, plan, run, encode.

Each stage runs on the event loop while it is cheaper than a hop to a thread, and leaves it otherwise.
"""

import asyncio
from collections.abc import Callable, Generator
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
from starlette.types import Receive

from quantwire_protocol.codecs import Decoding, Exchange, Reply, Request
from quantwire_protocol.errors import QuantwireError
from quantwire_protocol.tensor import Bytes, Tensors
from quantwire_service import wire
from quantwire_service.admission import Ticket
from quantwire_service.engine import Job
from quantwire_service.state import State

T = TypeVar("T")

CALL_BYTES = 8 << 10
"""Charged for each call and batch item, for the objects that describe it."""
INLINE_BYTES = 2 << 20
INLINE_EFFORT = 3_000_000
INLINE_CALLS = 4
_BYTES_PER_ARGUMENT_BYTE = 64  # What a plan weighs beside the text of its steps.
_HANG_UP_WATCH_SECONDS = 0.02


def _advance(steps: Generator[int, None, T]) -> int | tuple[T]:
    try:
        return next(steps)
    except StopIteration as finished:
        return (finished.value,)


class Handling:
    """One request on its way through."""

    __slots__ = ("computed", "queued", "receive", "received", "state", "ticket")

    def __init__(self, state: State, receive: Receive) -> None:
        self.state = state
        self.receive = receive
        self.ticket = Ticket(state.budget)
        self.received = 0
        self.queued = self.computed = 0.0

    async def answer(
        self,
        decode: Callable[[Request], Decoding],
        op: str,
        headers: dict[bytes, bytes],
        query: bytes,
        compress: bytes | None,
    ) -> Reply:
        state = self.state
        backend = state.engine.backend
        body = await self._read(headers.get(b"content-length"))
        self.received = len(body)
        if (coding := headers.get(b"content-encoding")) and coding.lower() != b"identity":
            limit = state.settings.max_body_bytes
            body = await self._drive(wire.inflate(body, coding.lower(), limit, backend.allocate), len(body) * 32)
        exchange = await self._drive(decode(Request(op, body, headers, query)), 0)

        many = len(exchange.calls) > INLINE_CALLS
        if many:
            each = CALL_BYTES // 4 + _BYTES_PER_ARGUMENT_BYTE * len(exchange.calls[0].arguments)
            await self._wait(self.ticket.charge(each * len(exchange.calls)))
        jobs = await self._offload(self._jobs, exchange) if many else self._jobs(exchange)
        memory = effort = encoding = checked = 0
        ready = True
        for prepared, _ in jobs:
            memory += prepared.footprint
            effort += prepared.effort
            checked += prepared.checked_bytes
            ready &= prepared.program is not None
            if exchange.encoding_bytes:
                encoding += sum([exchange.encoding_bytes(spec) for _, spec, _ in prepared.plan.outputs])
        if compress:
            encoding = 2 * encoding + sum(job.prepared.plan.output_bytes for job in jobs)
        if backend.queues_work:  # The device holds its own copy of the inputs.
            memory += sum(
                {
                    id(data): len(data)
                    for job in jobs
                    for data in job.inputs[: len(job.inputs) - len(job.prepared.resident)]
                }.values()
            )
        if waiting := self.ticket.charge(memory + encoding + checked):
            await self._wait(waiting)

        if checked > INLINE_BYTES or (checked and many):
            await self._offload(_each, exchange, Job.verify, jobs)
        elif checked:
            _each(exchange, Job.verify, jobs)
        if not ready:
            await self._wait(asyncio.get_running_loop().run_in_executor(state.compile_pool, state.engine.compile, jobs))
        if backend.queues_work or effort > INLINE_EFFORT or len(jobs) > 64 * INLINE_CALLS:
            blocks = await self._run_on_worker(jobs)
        else:
            started = perf_counter()
            blocks = [job.start() for job in jobs]
            self.computed = perf_counter() - started
        if encoding * (32 if compress else 1) > INLINE_BYTES or len(jobs) > 64 * INLINE_CALLS:
            return await self._offload(_reply, exchange, jobs, blocks, compress)
        return _reply(exchange, jobs, blocks, compress)

    async def _read(self, declared: bytes | None) -> Bytes:
        limit, backend = self.state.settings.max_body_bytes, self.state.engine.backend
        size = 0 if declared is None else int(declared)
        wire.require_within(size, limit)
        # Most results are the size of the body; taking that now spares a second wait with the body in hand.
        if waiting := self.ticket.charge(CALL_BYTES + size, size + CALL_BYTES // 4):
            await self._wait(waiting)
        piece, more = await self._piece()
        if declared is None:
            return await self._read_unsized(piece, more)
        if not more and not backend.queues_work:
            return np.frombuffer(piece, np.uint8)
        # Pinning fresh memory is slow.
        body = (
            await self._offload(backend.allocate, size)
            if backend.queues_work and size > 8 * INLINE_BYTES
            else backend.allocate(size)
        )
        view, filled = body.data, 0
        while True:
            view[filled : filled + len(piece)] = piece
            filled += len(piece)
            if not more:
                break
            piece, more = await self._piece()
        if filled != size:
            raise wire.HungUpError("the body ended early")
        return body

    async def _read_unsized(self, piece: bytes, more: bool) -> Bytes:
        pieces, size = [], 0
        while True:
            size += len(piece)
            wire.require_within(size, self.state.settings.max_body_bytes)
            await self._wait(self.ticket.charge(2 * len(piece) + 64))
            pieces.append(piece)
            if not more:
                break
            piece, more = await self._piece()
        allocate = self.state.engine.backend.allocate
        body = await self._offload(wire.join, pieces, allocate) if size > INLINE_BYTES else wire.join(pieces, allocate)
        self.ticket.used -= size
        return body

    async def _piece(self) -> tuple[bytes, bool]:
        message = await self.receive()
        if message["type"] != "http.request":
            raise wire.HungUpError("the caller hung up while sending")
        return message.get("body", b""), message.get("more_body", False)

    async def _drive(self, steps: Generator[int, None, T], weight: int) -> T:
        """Runs a decoder, charging each size that it yields before it goes on."""
        while True:
            step = await self._offload(_advance, steps) if weight > INLINE_BYTES else _advance(steps)
            if isinstance(step, tuple):
                return step[0]
            weight += step
            if waiting := self.ticket.charge(step):
                await self._wait(waiting)

    def _jobs(self, exchange: Exchange) -> list[Job]:
        return _each(exchange, self.state.engine.job, exchange.calls)

    async def _run_on_worker(self, jobs: list[Job]) -> list[Bytes]:
        loop, submitted = asyncio.get_running_loop(), perf_counter()
        work = self.state.worker.submit(jobs)
        watchers: list[asyncio.Future[Any]] = []

        def watch() -> None:
            # With the body read, the next message can only say that the caller has gone.
            watchers.append(asyncio.ensure_future(self.receive()))
            watchers[0].add_done_callback(lambda _: work.cancel())

        timer = loop.call_later(_HANG_UP_WATCH_SECONDS, watch)
        try:
            blocks, started = await asyncio.wrap_future(work)
        except asyncio.CancelledError:
            if not (watchers and watchers[0].done()):
                raise
            jobs.clear()  # The queue still holds the list.
            raise wire.HungUpError("the caller hung up while queued") from None
        finally:
            timer.cancel()
            for watcher in watchers:
                watcher.cancel()
        self.queued += started - submitted
        self.computed = perf_counter() - started
        return blocks

    async def _wait(self, waiting: "asyncio.Future[None] | None") -> None:
        if waiting:
            started = perf_counter()
            await waiting
            self.queued += perf_counter() - started

    async def _offload(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.state.codec_pool, function, *arguments)


def _each(exchange: Exchange, function: Callable[[Any], T], items: list[Any]) -> list[T]:
    """Maps over a request's calls, naming the batch item that is refused."""
    done: list[T] = []
    try:
        for item in items:
            done.append(function(item))
    except QuantwireError as error:
        raise error.within(f"batch item {len(done)}") if exchange.is_batch else error from None
    return done


def _results(pair: tuple[Job, Bytes]) -> Tensors:
    return pair[0].prepared.plan.results(pair[1])


def _reply(exchange: Exchange, jobs: list[Job], blocks: list[Bytes], compress: bytes | None) -> Reply:
    reply = exchange.encode(_each(exchange, _results, list(zip(jobs, blocks, strict=True))))
    return wire.deflate(reply, compress) if compress else reply
