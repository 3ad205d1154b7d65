"""Plans a call, admits it and runs it. Each stage stays on the event loop while that is cheaper than a thread."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.joining import ITEM_BYTES
from quantwire_protocol.batch import as_batch
from quantwire_protocol.call import Call
from quantwire_protocol.codecs.base import Exchange
from quantwire_protocol.errors import ArgumentError, TooLargeError
from quantwire_protocol.tensor import MAIN_OUTPUT, Tensor, Tensors
from quantwire_service.runtime.service import Service
from quantwire_service.runtime.visit import INLINE_BYTES, Visit

INLINE_NANOSECONDS = 300_000
INLINE_PLANS = 4
INLINE_ITEMS = 256
_PLAN_BYTES_PER_ARGUMENT_BYTE = 64


async def dispatch_batch(
    service: Service, engine: Engine, visit: Visit, call: Call, exchange: Exchange
) -> tuple[Sequence[Tensors], int]:
    """As `dispatch`, with like items run as one."""
    items = as_batch(call.items or [])
    await visit.charge(ITEM_BYTES * len(items))
    used = visit.ticket.used
    with suppress(ArgumentError, TooLargeError):  # Apart, the items show which is at fault, and need no copy.
        weight = INLINE_BYTES * (len(items.lone) + len(items.stacks)) // INLINE_PLANS
        if joined := await visit.decode(engine.join(call), weight):
            results, encoding_bytes = await dispatch(service, engine, visit, joined.call, exchange)
            return joined.results(results), encoding_bytes
    joined, visit.ticket.used = None, used
    await visit.charge(ITEM_BYTES * sum(len(stack.indices) * len(stack.tensors) for stack in items.stacks))
    return await dispatch(service, engine, visit, call, exchange)


async def dispatch(
    service: Service, engine: Engine, visit: Visit, call: Call, exchange: Exchange
) -> tuple[Sequence[Tensors], int]:
    """The outputs, and the memory that encoding them will need, which is charged with the rest."""
    items = 1 if call.items is None else len(call.items)
    if has_many := items > INLINE_PLANS:
        await visit.charge(items * (ITEM_BYTES + _PLAN_BYTES_PER_ARGUMENT_BYTE * len(call.arguments)))
        job = await visit.do(engine.plan_in_turns(call), service.helpers)
    else:
        job = engine.plan(call)

    encoding_bytes = job.over_outputs(exchange.encoding_bytes) if exchange.encoding_bytes else 0
    into = None
    if exchange.place_for_y and (y := job.tasks[0].binding.outputs.get(MAIN_OUTPUT)):
        into = None if (place := exchange.place_for_y(y)) is None else Tensor(*y, place)
        encoding_bytes -= y.nbytes if into else 0
    if granted := visit.ticket.charge(job.memory_bytes() + encoding_bytes):
        await visit.wait_for(granted)

    if job.verifying_bytes:
        await visit.do(job.verify(), service.helpers if has_many or job.verifying_bytes > INLINE_BYTES else None)
    if job.must_compile:
        await visit.do(job.compile(), service.compiler)
    is_long = job.nanoseconds > INLINE_NANOSECONDS or items > INLINE_ITEMS
    visit.queued, visit.computed = visit.queued + visit.computed, 0  # Getting ready to run counts as waiting.
    results = await visit.do(job.execute(into), service.device_worker if is_long else None)
    if into and (computed := results[0][MAIN_OUTPUT].data) is not into.data:
        if len(computed) > INLINE_BYTES:
            await visit.offload(np.copyto, into.data, computed)
        else:
            np.copyto(into.data, computed)
        results[0][MAIN_OUTPUT] = into
    return results, encoding_bytes
