"""Shared memory that this process owns. A segment is used again only once no array refers to it."""

import fcntl
import mmap
import os
import secrets
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np

from quantwire_protocol import segments
from quantwire_protocol.codecs.windows import Window
from quantwire_protocol.tensor import Bytes

MAX_IDLE, MAX_IDLE_BYTES = 16, 1 << 30
_SIZES_PER_DOUBLING = 4
_POOLS: "weakref.WeakSet[SegmentPool]" = weakref.WeakSet()


def _before_fork() -> None:
    """The other process may go on using an array that this one has given up."""
    for pool in _POOLS:
        pool.stop_reusing_lent()


def _in_child() -> None:
    """It would keep idle segments locked, and never use them."""
    for pool in _POOLS:
        pool.trim()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            path.unlink()


def address_of(data: Bytes) -> int:
    return data.__array_interface__["data"][0]  # type: ignore[no-any-return]


class Segment:
    def __init__(self, size: int) -> None:
        self.name, self.size = segments.PREFIX + secrets.token_hex(16), size
        self.is_registered = False
        self.may_be_reused = True
        descriptor = os.open(path := segments.FOLDER / self.name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        remove = weakref.finalize(self, _remove, path, os.getpid())
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)  # The mapping keeps the file open, and so locked.
            os.posix_fallocate(descriptor, 0, size)  # Touching a page that a full tmpfs cannot give would be fatal.
            self.memory = mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        except OSError:
            remove()
            raise
        finally:
            os.close(descriptor)
        self.address = address_of(np.frombuffer(self.memory, np.uint8))


class SegmentPool:
    """Safe across threads. It belongs to the process that made it."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.lent: dict[str, Segment] = {}
        self._idle: dict[str, Segment] = {}
        segments.remove_abandoned()
        _POOLS.add(self)

    def take(self, size: int) -> tuple[Segment, Bytes]:
        unit = max((1 << size.bit_length()) // (2 * _SIZES_PER_DOUBLING), mmap.PAGESIZE)
        capacity = max(size + -size % unit, unit)
        # The one used last is the likeliest to be in a cache.
        fitting = (self._idle.pop(each.name, None) for each in [*self._idle.values()][::-1] if each.size == capacity)
        segment = next(filter(None, fitting), None) or self._new(capacity)
        lease = np.frombuffer(segment.memory, np.uint8, size)  # Every view of it keeps it alive.
        self.lent[segment.name] = segment
        weakref.finalize(lease, self._give_back, segment).atexit = False
        return segment, lease

    def locate(self, data: Bytes) -> Window | None:
        address = address_of(data)
        for segment in [*self.lent.values()]:
            if 0 <= address - segment.address <= segment.size - len(data):
                return Window(segment.name, address - segment.address, len(data))
        return None

    def forget_registrations(self) -> None:
        for segment in [*self.lent.values(), *self._idle.values()]:
            segment.is_registered = False

    def stop_reusing_lent(self) -> None:
        """They are removed when they come back."""
        for segment in [*self.lent.values()]:
            segment.may_be_reused = False

    def retire(self) -> None:
        self.stop_reusing_lent()
        self.trim()

    def trim(self) -> None:
        self._idle.clear()

    def _new(self, size: int) -> Segment:
        try:
            return Segment(size)
        except OSError:
            self.trim()
            return Segment(size)

    def _give_back(self, segment: Segment) -> None:
        del self.lent[segment.name]
        if segment.may_be_reused:
            self._idle[segment.name] = segment
            idle = [*self._idle.values()]
            while len(idle) > MAX_IDLE or (len(idle) > 1 and sum(each.size for each in idle) > MAX_IDLE_BYTES):
                self._idle.pop(idle.pop(0).name, None)
