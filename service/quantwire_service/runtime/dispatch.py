"""The one path from a request's bytes to its reply's: read, decode, plan, admit, run, encode.

Each stage runs on the event loop while it is cheaper than a hop to a thread, and leaves it otherwise.
"""

import asyncio
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any, TypeVar

from quantwire_kernels.engine.engine import Job
from quantwire_protocol.codecs import Decoding, Exchange, Reply, Request
from quantwire_protocol.errors import QuantwireError
from quantwire_protocol.tensor import Bytes, Tensors
from quantwire_service.http import reply as wire
from quantwire_service.http.body import INLINE_BYTES, Intake

T = TypeVar("T")

INLINE_EFFORT = 3_000_000
INLINE_PLANS = 4
INLINE_JOBS = 256
_ITEM_BYTES = 2048  # What a batch item's objects weigh, and a plan beside the text of its steps:
_PLAN_BYTES_PER_ARGUMENT_BYTE = 64
_DEFLATE_WEIGHT = 32  # Compressing a byte takes about as long as encoding this many.
_HANG_UP_WATCH_SECONDS = 0.02


async def answer(
    intake: Intake, decode: Callable[[Request], Decoding], op: str, headers: dict[bytes, bytes], compress: bytes | None
) -> tuple[Reply, float]:
    """The reply, and the seconds spent computing it."""
    state, ticket = intake.state, intake.ticket
    engine = state.engine
    body = await intake.read(headers)
    exchange = await intake.drive(decode(Request(op, body, headers, intake.scope["query_string"])))

    calls = exchange.calls
    if many := len(calls) > INLINE_PLANS:
        each = _ITEM_BYTES + _PLAN_BYTES_PER_ARGUMENT_BYTE * len(calls[0].arguments)
        await intake.wait(ticket.charge(each * len(calls)))
    jobs = await intake.offload(_each, exchange, engine.job, calls) if many else _each(exchange, engine.job, calls)

    memory = effort = encoding = checked = 0
    compiled = True
    for prepared, _ in jobs:
        memory += prepared.footprint
        effort += prepared.effort
        checked += prepared.checked_bytes
        compiled &= prepared.program is not None
        if exchange.encoding_bytes:
            encoding += sum([exchange.encoding_bytes(spec) for _, spec, _ in prepared.plan.outputs])
        if compress:
            encoding += prepared.plan.output_bytes
    if engine.backend.queues_work:  # The device holds its own copy of the inputs.
        memory += sum({id(each.data): len(each.data) for call in calls for each in call.tensors.values()}.values())
    if waiting := ticket.charge(memory + encoding + checked):
        await intake.wait(waiting)

    if checked > INLINE_BYTES or (checked and many):
        await intake.offload(_each, exchange, Job.verify, jobs)
    elif checked:
        _each(exchange, Job.verify, jobs)
    if not compiled:
        await intake.wait(asyncio.get_running_loop().run_in_executor(state.compile_pool, engine.compile, jobs))
    if engine.backend.queues_work or effort > INLINE_EFFORT or len(jobs) > INLINE_JOBS:
        blocks, started = await _run_on_worker(intake, jobs)
    else:
        started = perf_counter()
        blocks = [job.start() for job in jobs]
    computed = perf_counter() - started

    if encoding * (_DEFLATE_WEIGHT if compress else 1) > INLINE_BYTES or len(jobs) > INLINE_JOBS:
        return await intake.offload(_encode, exchange, jobs, blocks, compress), computed
    return _encode(exchange, jobs, blocks, compress), computed


async def _run_on_worker(intake: Intake, jobs: list[Job]) -> tuple[list[Bytes], float]:
    submitted = perf_counter()
    work = intake.state.worker.submit(jobs)
    watchers: list[asyncio.Future[None]] = []

    async def cancel_on_hang_up() -> None:
        while (await intake.receive())["type"] != "http.disconnect":
            pass
        work.cancel()

    # Most work is done before a watcher would be worth its cost.
    timer = asyncio.get_running_loop().call_later(
        _HANG_UP_WATCH_SECONDS, lambda: watchers.append(asyncio.ensure_future(cancel_on_hang_up()))
    )
    try:
        blocks, started = await asyncio.wrap_future(work)
    except asyncio.CancelledError:
        if not (watchers and watchers[0].done()):
            raise
        jobs.clear()  # The worker's queue still holds the list.
        raise wire.HungUpError("the caller hung up while queued") from None
    finally:
        timer.cancel()
        for watcher in watchers:
            watcher.cancel()
    intake.queued += started - submitted
    return blocks, started


def _each(exchange: Exchange, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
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


def _encode(exchange: Exchange, jobs: list[Job], blocks: list[Bytes], compress: bytes | None) -> Reply:
    reply = exchange.encode(_each(exchange, _results, zip(jobs, blocks, strict=True)))
    return wire.deflate(reply, compress) if compress else reply
