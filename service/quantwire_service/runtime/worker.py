"""The thread that owns the device. It takes all that is queued, starts it, and synchronises once."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from quantwire_kernels.engine.engine import Engine, Job
from quantwire_kernels.engine.sample_calls import make_call, random_array
from quantwire_protocol.errors import UnavailableError
from quantwire_protocol.tensor import Bytes

PROBE_SECONDS = 5.0
HUNG_SECONDS = 120.0


class Finished(NamedTuple):
    blocks: list[Bytes]
    started: float


_Item = tuple[list[Job], "Future[Finished]"]


def is_out_of_memory(error: BaseException) -> bool:
    # Torch's allocators for host and pinned memory raise a plain RuntimeError.
    return isinstance(error, MemoryError) or any(words in str(error) for words in ("out of memory", "allocate memory"))


class Worker:
    def __init__(self, engine: Engine, on_fatal: Callable[[str], None]) -> None:
        self._engine = engine
        self._on_fatal = on_fatal
        self._queue: queue.SimpleQueue[_Item] = queue.SimpleQueue()
        self._busy_since: float | None = None
        self._probe = make_call("scale", x=random_array("float32", (16,)))
        threading.Thread(target=self._serve, name="quantwire-device", daemon=True).start()

    def submit(self, jobs: list[Job]) -> "Future[Finished]":
        """Cancelling the future drops work that has not started."""
        future: Future[Finished] = Future()
        self._queue.put((jobs, future))
        return future

    @property
    def is_hung(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > HUNG_SECONDS

    def _serve(self) -> None:
        self._engine.backend.adopt_thread()
        while True:
            self._run(self._take())

    def _take(self) -> list[_Item]:
        try:
            items = [self._queue.get(timeout=PROBE_SECONDS)]
        except queue.Empty:  # A device that dies while idle must not go on passing its health checks.
            return [([self._engine.job(self._probe)], Future())]
        while self._engine.backend.queues_work and not self._queue.empty():
            items.append(self._queue.get())
        return items

    def _run(self, items: list[_Item]) -> None:
        self._busy_since = time.monotonic()
        outcomes: list[tuple[Future[Finished], Finished | Exception]] = []
        for jobs, future in items:
            if future.set_running_or_notify_cancel():
                started = time.perf_counter()
                try:
                    outcomes.append((future, Finished([job.start() for job in jobs], started)))
                except Exception as error:
                    outcomes.append((future, error))
        try:
            # A fatal CUDA error is sticky, so this tells a broken device from a call that merely failed.
            self._engine.backend.synchronize()
        except Exception as error:
            self._on_fatal(f"the device failed: {error}")
            outcomes = [(future, UnavailableError("the device failed; try again")) for future, _ in outcomes]
        self._busy_since = None
        for future, outcome in outcomes:
            if isinstance(outcome, Finished):
                future.set_result(outcome)
            else:
                future.set_exception(outcome)
