"""Copies between the host and a torch device: as few as can be, and none long enough to hold up another call."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import torch

from quantwire_kernels.backends.base import Routine
from quantwire_kernels.backends.reference import as_torch
from quantwire_kernels.plan import padded
from quantwire_protocol.tensor import Bytes

PIECE_BYTES = 4 << 20
"""The most that one turn moves, up and down together."""
GATHER_BYTES = 256 << 10
"""Up to here, gathering tensors on the host costs less than finding out whether they already lie together."""
ALIGNMENT = 16
"""What the kernels assume of every buffer's address."""


class Region(NamedTuple):
    """One of a plan's spaces on the device."""

    memory: torch.Tensor
    start: int
    address: int

    @classmethod
    def of(cls, memory: torch.Tensor) -> "Region":
        return cls(memory, 0, memory.data_ptr())

    def after(self, offset: int) -> "Region":
        return Region(self.memory, self.start + offset, self.address + offset)

    def bytes(self, start: int, stop: int) -> torch.Tensor:
        return self.memory[self.start + start : self.start + stop]

    def upload(self, host: Bytes, place: slice) -> None:
        self.bytes(place.start, place.stop).copy_(as_torch(host[place]), non_blocking=True)

    def download(self, host: Bytes, place: slice) -> None:
        torch.from_numpy(host[place]).copy_(self.bytes(place.start, place.stop), non_blocking=True)


class Bundle(NamedTuple):
    """Tensors that lie in one stretch of host memory."""

    host: Bytes
    offsets: list[int]


def gathered(tensors: Collection[Bytes], allocate: Callable[[int], Bytes]) -> Bundle:
    offsets, size = [], 0
    for data in tensors:
        offsets.append(size)
        size += padded(len(data))
    host = allocate(size)
    for data, offset in zip(tensors, offsets, strict=True):
        host[offset : offset + len(data)] = data
    return Bundle(host, offsets)


def where_they_lie(tensors: Collection[Bytes]) -> Bundle | None:
    """The tensors of an SDK call are aligned neighbours in its body, and need no gathering."""
    size = sum(padded(len(data)) for data in tensors)
    if size <= GATHER_BYTES:
        return None
    first, *others = tensors
    if not others:
        return Bundle(first, [0])
    body = first.base
    if not isinstance(body, np.ndarray) or body.strides != (1,) or any(data.base is not body for data in others):
        return None
    offsets = [data.ctypes.data - body.ctypes.data for data in tensors]
    start, stop = min(offsets), max(offset + len(data) for offset, data in zip(offsets, tensors, strict=True))
    if stop - start > size or any((offset - start) % ALIGNMENT for offset in offsets):
        return None
    return Bundle(body[start:stop].view(np.uint8), [offset - start for offset in offsets])


def pieces(size: int, length: int) -> Iterator[slice]:
    return (slice(start, min(start + length, size)) for start in range(0, size, length))


class _Turn(NamedTuple):
    done: Any
    held: list[object]


class Conveyor:
    """Gives one call's pieces to streams in turn, so that one goes up while another runs and a third comes down."""

    def __init__(self, streams: Sequence[Any], device: torch.device) -> None:
        self._streams, self._capacity, self._device = cycle(streams), len(streams), device
        self._runtime: Any = torch.get_device_module(device)
        self._turns: deque[_Turn] = deque()

    @contextmanager
    def turn(self) -> Iterator[list[object]]:
        """Work in here goes to the next stream. What is put in the list lives until that work is done."""
        stream, turn = next(self._streams), _Turn(self._runtime.Event(), [])
        self._turns.append(turn)
        # Leaving a stream of another device than the current one would open a context on that one.
        on_device = torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()
        with on_device, self._runtime.stream(stream):
            try:
                yield turn.held
            finally:
                turn.done.record(stream)

    def make_room(self) -> Routine[None]:
        return self._wait(self._capacity - 1)

    def drain(self) -> Routine[None]:
        """Memory that was allocated or filled in one turn may be used in another only after this."""
        return self._wait(0)

    def abandon(self) -> None:
        """Buffers must outlive the work that is queued on them."""
        while self._turns:
            self._turns[0].done.synchronize()
            self._turns.popleft()

    def _wait(self, left: int) -> Routine[None]:
        while len(self._turns) > left:
            yield self._turns[0].done
            self._turns.popleft()
