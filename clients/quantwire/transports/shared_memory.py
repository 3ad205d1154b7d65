"""Calls over HTTP whose large tensors travel through shared memory."""

import json
import os
from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from quantwire.transports.base import Flow
from quantwire.transports.http import HttpTransport
from quantwire.transports.messages import Attempts
from quantwire.transports.segment_pool import Segment, SegmentPool
from quantwire_protocol import segments
from quantwire_protocol.batch import Batch, Joined, Stack, as_batch, with_data
from quantwire_protocol.call import Call, without_numbers
from quantwire_protocol.codecs import binary
from quantwire_protocol.codecs.base import BINARY, JSON
from quantwire_protocol.codecs.payload import ALIGNMENT
from quantwire_protocol.codecs.windows import OUTPUT_ALIGNMENT, Regions, Window
from quantwire_protocol.dtypes import BITS
from quantwire_protocol.errors import ArgumentError, MalformedError, NotFoundError, TooLargeError
from quantwire_protocol.tensor import Bytes, Tensor, Tensors

LEAST_SHARED_BYTES = 32 << 10
"""Less than this is quicker through the socket."""
MAX_LENT = 64
"""Each segment keeps a file open on both sides. Beyond this many, results are copied out of theirs."""
_REGISTRATIONS = 3
_REMEMBERED_KINDS = 256
_MOST_GROWTH = 8.25  # float64, and a little more. Only very short rows give more.
_PADDING_BYTES = 4 * ALIGNMENT


class _Results(Regions):
    """The one window in which a reply may put outputs."""

    def __init__(self, window: Window, data: Bytes) -> None:
        self.window, self._data = window, data

    def view(self, window: Window) -> Bytes:
        start = window.offset - self.window.offset
        if window.region != self.window.region or not 0 <= start <= len(self._data) - window.size:
            raise MalformedError("the reply points outside the memory that it was offered")
        return self._data if window.size == len(self._data) else self._data[start : start + window.size]


class _Staging:
    """Finds each input a place in shared memory: where it lies, or in one segment for the whole call."""

    def __init__(self, pool: SegmentPool) -> None:
        self._pool = pool
        self.regions: set[str] = set()
        self._copies: list[tuple[dict[str, Any], str, Sequence[Bytes]]] = []
        self._size = 0

    def place(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """The tensors, of an item or a stack, with windows for data. `fill` completes them."""
        placed = tensors.copy()
        for path, tensor in tensors.items():
            parts = tensor.parts if isinstance(tensor, Joined) else [tensor.data]
            if len(parts) == 1 and self._pool.lent and (window := self._pool.locate(parts[0])):
                self.regions.add(window.region)
                placed[path] = _at(tensor, window)
            elif (size := sum(map(len, parts))) >= LEAST_SHARED_BYTES:
                self._copies.append((placed, path, parts))
                self._size += size + -size % ALIGNMENT
        return placed

    def fill(self) -> Bytes | None:
        """Returns the memory that must be held until the call is over."""
        if not self._copies:
            return None
        (segment, memory), offset = self._pool.take(self._size), 0
        self.regions.add(segment.name)
        for placed, path, parts in self._copies:
            size = sum(map(len, parts))
            np.concatenate(parts, out=memory[offset : offset + size])
            placed[path] = _at(placed[path], Window(segment.name, offset, size))
            offset += size + -size % ALIGNMENT
        return memory


def _at(tensor: Any, window: Any) -> Any:
    return tensor._replace(parts=[window]) if isinstance(tensor, Joined) else Tensor(tensor.dtype, tensor.shape, window)


def _entries(items: Sequence[Tensors]) -> Sequence[Any]:
    """The tensors of each lone item and of each stack."""
    return (
        items
        if type(items) is list
        else [*as_batch(items).lone.values(), *(each.tensors for each in as_batch(items).stacks)]
    )


def _every_x(call: Call) -> list[Tensor | Joined]:
    return [tensors["x"] for tensors in _entries(call.items or [call.tensors]) if "x" in tensors]


def _kind_of(call: Call, x: Tensor | Joined) -> tuple[str, str, str]:
    return call.op, without_numbers(call.op, call.arguments)[0], x.dtype


def _output_bytes(results: Sequence[Tensors]) -> int:
    return sum([tensor.spec.nbytes for tensors in _entries(results) for tensor in tensors.values()])


class SharedMemoryTransport(HttpTransport):
    def __init__(self, url: str, **settings: Any) -> None:
        super().__init__(url, **settings)
        if settings["encoding"] != "binary" or not segments.FOLDER.is_dir():
            raise ArgumentError(f"shared_memory needs the binary encoding, and Linux's {segments.FOLDER}")
        self._own_segments = SegmentPool()
        self._has_reached_server = False
        self._growth: dict[tuple[str, str, str], float] = {}
        """For a kind of call, the bytes of outputs that the last one had for each element of x."""

    def _segments(self) -> SegmentPool:
        if self._own_segments.process != os.getpid():
            self._own_segments = SegmentPool()
        return self._own_segments

    def allocate(self, size: int) -> Bytes:
        try:
            return self._segments().take(size)[1]
        except OSError as error:
            raise TooLargeError(f"cannot take {size} bytes of {segments.FOLDER}: {error.strerror}") from None

    def close(self) -> None:
        super().close()
        self._segments().retire()

    async def aclose(self) -> None:
        await super().aclose()
        self._segments().retire()

    def send(self, call: Call, into: Tensor | None = None) -> Flow[Sequence[Tensors]]:
        pool = self._segments()
        if not self._has_reached_server:  # A small call too must show that the set-up is wrong.
            probe, _lease = pool.take(1)
            yield from self._register(probe)
            self._has_reached_server = True
        staging, out = _Staging(pool), pool.locate(into.data) if into else None
        out = None if out and out.offset % OUTPUT_ALIGNMENT else out
        tensors, items = staging.place(call.tensors), None
        if call.items is not None:
            batch = as_batch(call.items)
            stacks = [Stack(indices, rows, staging.place(own)) for indices, rows, own in batch.stacks]
            items = Batch(stacks, {index: staging.place(own) for index, own in batch.lone.items()})
        try:
            _held, results = staging.fill(), _Results(out, into.data) if into and out else self._room(call)
        except OSError:  # Shared memory is full.
            return (yield from super().send(call))
        if results:
            staging.regions.add(results.window.region)
        offer = binary.Into(results.window, into.spec if into and out else None) if results else None
        parts = binary.encode_call(Call(call.op, call.arguments, tensors, items, call.columns), offer)
        used, attempts = [pool.lent[name] for name in staging.regions], Attempts()
        try:
            outputs = yield from self._send_registered(call, parts, used, results, attempts)
        finally:
            for segment in used if attempts.unanswered else ():  # The server may yet read and write there.
                segment.may_be_reused = False
        if out:
            return outputs
        self._learn(call, outputs)
        return (
            with_data(outputs, np.copy) if results and (attempts.unanswered or len(pool.lent) > MAX_LENT) else outputs
        )

    def _room(self, call: Call) -> _Results | None:
        """The server sends what does not fit through the socket."""
        size = 0.0
        for x in _every_x(call):
            guess = BITS[x.dtype] / 8 if BITS[x.dtype] > 8 else 4
            size += prod(x.shape) * self._growth.get(_kind_of(call, x), guess) + _PADDING_BYTES
        if size < LEAST_SHARED_BYTES:
            return None
        segment, data = self._segments().take(int(size))
        return _Results(Window(segment.name, 0, len(data)), data)

    def _learn(self, call: Call, outputs: Sequence[Tensors]) -> None:
        if (size := _output_bytes(outputs)) >= LEAST_SHARED_BYTES:
            if len(self._growth) >= _REMEMBERED_KINDS:
                self._growth.clear()
            every = _every_x(call)
            growth = size / max(sum([prod(x.shape) for x in every]), 1)
            self._growth |= {_kind_of(call, x): min(growth, _MOST_GROWTH) for x in every}

    def _send_registered(
        self, call: Call, parts: list[Any], used: list[Segment], results: _Results | None, attempts: Attempts
    ) -> Flow[Sequence[Tensors]]:
        read = partial(binary.read_outputs, regions=results) if results else binary.read_outputs
        for _ in range(_REGISTRATIONS):
            try:
                for segment in used:
                    if not segment.is_registered:
                        yield from self._register(segment)
            except TooLargeError:  # The server holds all the regions that it will.
                break
            try:
                return (yield from self._fetch(self._path_of(call.op), read, BINARY, parts, attempts))
            except ArgumentError as error:  # The server has restarted, or a caller has unregistered everything.
                if segments.UNKNOWN_REGION not in str(error):
                    raise
                self._segments().forget_registrations()
        return (yield from super().send(call))

    def _register(self, segment: Segment) -> Flow[None]:
        body = json.dumps({"key": f"/{segment.name}", "offset": 0, "byte_size": segment.size}).encode()
        try:
            yield from self._fetch(f"/v2/systemsharedmemory/region/{segment.name}/register", len, JSON, [body])
        except (ArgumentError, MalformedError, NotFoundError) as error:
            raise ArgumentError(
                f"shared_memory is set, but {self._peer} cannot reach this process's memory ({error}); it must run "
                f"with --shared-memory, as the same user, and see the same {segments.FOLDER}"
            ) from None
        segment.is_registered = True
