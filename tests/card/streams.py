"""Streams and events. Work runs as late as CUDA allows: only once something waits for it."""

import itertools
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch

from tests.card.panel import panel

_running = threading.RLock()
_handles = itertools.count()
by_handle = {}


def require_alive():
    if panel.is_dead:
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")


def busy():
    """How many streams have work queued."""
    return sum(bool(stream._queue) for stream in list(by_handle.values()))


class _Work(NamedTuple):
    run: Callable[[], object]
    can_run: Callable[[], bool]


class Stream:
    device = torch.device("cuda:0")

    def __init__(self, device=None, priority=0):
        self.cuda_stream = next(_handles)
        self.enqueued = 0
        self._queue = deque()
        by_handle[self.cuda_stream] = self

    def enqueue(self, run, can_run=lambda: True):
        require_alive()
        if panel.is_free:
            return
        with _running:
            self._queue.append(_Work(run, can_run))
            self.enqueued += 1
            panel.most_busy_streams = max(panel.most_busy_streams, busy())

    def advance(self, position):
        """Runs the work that was enqueued before `position`. Returns False if some of it is stalled."""
        with _running:
            while not panel.is_dead and self.enqueued - len(self._queue) < position:
                if not self._queue[0].can_run():
                    return False
                try:
                    self._queue.popleft().run()
                except Exception:
                    traceback.print_exc()
                    panel.is_dead = True
        require_alive()
        return True

    def finish(self, position=None):
        position = self.enqueued if position is None else position
        while not self.advance(position):
            time.sleep(0.005)

    def query(self):
        return self.advance(self.enqueued)

    def synchronize(self):
        panel.synchronisations += 1
        self.finish()


DEFAULT = Stream()


class _Current(threading.local):
    stream = DEFAULT


current = _Current()


class Event:
    """Waiting for one counts as one synchronisation, however often it is polled."""

    stream, position = DEFAULT, 0
    _is_counted = False

    def __init__(self, enable_timing=False, blocking=False):
        pass

    def record(self, stream=None):
        require_alive()
        self.stream = stream or current.stream
        self.position, self._is_counted = self.stream.enqueued, False

    def query(self):
        self._count()
        return self.stream.advance(self.position)

    def synchronize(self):
        self._count()
        self.stream.finish(self.position)

    def _count(self):
        panel.synchronisations += not self._is_counted
        self._is_counted = True
