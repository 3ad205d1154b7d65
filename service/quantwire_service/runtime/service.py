"""What one server holds, and its life: warming, ready, then draining or failed."""

import asyncio
import gc
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric

from quantwire_kernels.backends.choose import choose_device
from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.sample_calls import example_call
from quantwire_kernels.engine.warmup import prove_pipelines, start_for_serving
from quantwire_protocol.errors import StartError, UnavailableError
from quantwire_protocol.ops import Scale
from quantwire_service.runtime import malloc
from quantwire_service.runtime.admission import Budget
from quantwire_service.runtime.board import DRAINING, READY, WARMING, Board
from quantwire_service.runtime.configuration import Configuration
from quantwire_service.runtime.metrics import Metrics
from quantwire_service.runtime.regions import SharedMemory
from quantwire_service.runtime.tracing import start_tracing
from quantwire_service.runtime.worker import Turn, Worker
from quantwire_service.settings import Settings

log = logging.getLogger("quantwire")

IDLE_SECONDS = 10
PROBE_SECONDS = 5
HUNG_SECONDS = 120
_RESERVED_SHARE = 16


def _is_out_of_memory(error: BaseException) -> bool:
    # Torch's allocator for host memory raises a plain RuntimeError.
    return isinstance(error, MemoryError) or any(words in str(error) for words in ("out of memory", "allocate memory"))


async def _drop_abandoned(shared: SharedMemory) -> None:
    while True:
        await asyncio.sleep(1)
        shared.drop(await asyncio.to_thread(shared.abandoned))


class Seat(NamedTuple):
    """One process's part in a server."""

    board: Board
    worker: int
    first_process: int


class Service:
    engine: Engine
    """A reload replaces it and the configuration. A call keeps those that it began with."""

    def __init__(self, settings: Settings, configuration: Configuration, seat: Seat | None = None) -> None:
        self.settings, self.configuration = settings, configuration
        self.seat = board, worker, first_process = seat or Seat(Board(), 0, os.getpid())
        board.pids[worker], self._compiles_told = os.getpid(), 0
        self.shared_memory = SharedMemory() if settings.shared_memory else None
        self.device, self.fallback = choose_device(settings.device)
        if self.fallback:
            log.warning("serving from the CPU, though this machine has a GPU: %s", self.fallback)
        self.budget = Budget(
            settings.max_inflight_bytes, settings.max_inflight_bytes // _RESERVED_SHARE, board.held, worker
        )
        self.metrics = Metrics(board, worker, first_process)
        self.tracing = start_tracing()
        self.has_tried_warming = threading.Event()
        self.phase = "warming"
        """This process's own. The board has the whole server's."""
        self._servers_phase = board.phase
        self.failure: str | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self.device_worker = Worker("device", threads=1)
        self.compiler = Worker("compiler", threads=1)
        self.helpers = Worker("helper", threads=4)

    def warm(self) -> None:
        try:
            self._warm()
        finally:
            self.has_tried_warming.set()

    def prepare(self, configuration: Configuration) -> Callable[[], None]:
        """Warms its pipelines and compares them with the reference. Calling the result puts it to use."""
        self.has_tried_warming.wait()
        self.require_alive()
        if configuration.is_pipelines_file_blank and self.configuration.pipelines:
            raise StartError("the pipelines file is empty; to remove every pipeline, write {} in it")
        prove_pipelines(engine := self.engine.with_pipelines(configuration.pipelines))

        def commit() -> None:
            self.engine, self.configuration = engine, configuration

        return commit

    def _warm(self) -> None:
        try:
            self.engine, fallback = start_for_serving(self.device, self.configuration.pipelines)
        except Exception as error:
            log.debug("warm-up failed", exc_info=True)
            self.fail(str(error) if isinstance(error, StartError) else f"warm-up failed: {error!r}")
            return
        self.fallback = fallback or self.fallback
        gc.collect()
        gc.freeze()  # A full collection over torch's and the compiler's objects would stall the loop.
        malloc.return_freed_memory()
        if self.phase == "warming":
            self.phase = "ready"
            self.seat.board.is_warm[self.seat.worker] = True
            if self._servers_phase[0] == WARMING and all(self.seat.board.is_warm):
                self._servers_phase[0] = READY
                log.info("ready, with %d pipelines", len(self.configuration.pipelines))

    def drain(self) -> None:
        if self.phase != "failed":
            self.phase = "draining"

    def fail(self, reason: str) -> None:
        if self.phase != "failed":
            log.critical("%s", reason)
            self.phase, self.failure = "failed", reason
            self.on_failure()

    def diagnose(self, error: Exception) -> UnavailableError | None:
        """What to tell the caller, if the device and not a bug is behind an unexpected error."""
        if cause := hasattr(self, "engine") and self.engine.backend.failure():
            self.fail(f"the device failed: {cause}")
            return UnavailableError("the device failed; try again")
        if _is_out_of_memory(error):
            return UnavailableError("the device ran out of memory for this call; try again, or send smaller pieces")
        return None

    def require_alive(self) -> None:
        if self.phase == "failed":
            raise UnavailableError("the server has failed")

    def require_ready(self) -> None:
        if self.phase != "ready" or self._servers_phase[0] != READY:
            self.require_alive()
            is_draining = self.phase == "draining" or self._servers_phase[0] == DRAINING
            raise UnavailableError(f"the server is {'draining' if is_draining else 'warming'}; try again")

    def describe(self) -> dict[str, str | None]:
        return {
            "status": self.phase,
            "backend": self.engine.backend.name,
            "device": self.device,
            "fallback": self.fallback,
        }

    def render_metrics(self) -> bytes:
        self._tell_the_board()
        gauges: list[Metric] = [
            GaugeMetricFamily("quantwire_inflight_limit_bytes", "Memory that calls may hold", self.budget.limit)
        ]
        if hasattr(self, "engine"):
            gauges.append(
                backend := GaugeMetricFamily("quantwire_backend", "The back end in use", labels=["backend", "device"])
            )
            backend.add_metric([self.engine.backend.name, self.engine.backend.device], 1)
        if self.shared_memory:
            size = sum(region.size for region in self.shared_memory.regions())
            gauges.append(GaugeMetricFamily("quantwire_shared_memory_bytes", "In registered regions", size))
        return self.metrics.render(self.configuration.pipelines, gauges)

    def _tell_the_board(self) -> None:
        board, worker = self.seat.board, self.seat.worker
        compiles = self.engine.backend.compiles if hasattr(self, "engine") else 0
        board.compiles[worker] += compiles - self._compiles_told
        board.waiting[worker], self._compiles_told = len(self.budget.waiting), compiles

    async def watch(self) -> None:
        watchers = [self._trim_when_idle()]
        watchers += [] if self.device == "cpu" else [self._watch_card()]
        watchers += [_drop_abandoned(self.shared_memory)] if self.shared_memory else []
        await asyncio.gather(*watchers)

    async def _trim_when_idle(self) -> None:
        calls, quiet = 0, IDLE_SECONDS
        while True:
            await asyncio.sleep(1)
            self._tell_the_board()
            calls, before = self.metrics.calls, calls
            quiet = quiet + 1 if calls == before and not self.seat.board.held[self.seat.worker] else 0
            if quiet == IDLE_SECONDS:
                await asyncio.to_thread(malloc.return_freed_memory)
                if self.phase == "ready":
                    await asyncio.to_thread(self.engine.backend.trim)

    async def _watch_card(self) -> None:
        """Ticks are counted rather than the clock, so that a process which was suspended does not blame its card."""
        turn, stuck = None, 0
        for tick in count(1):
            await asyncio.sleep(1)
            turn, before = self.device_worker.busy_since, turn
            stuck = stuck + 1 if turn is not None and turn == before else 0
            if stuck >= HUNG_SECONDS:
                self.fail("the device has stopped answering")
            if self.phase == "ready" and turn is None and not tick % PROBE_SECONDS:
                self._probe()

    def _probe(self) -> None:
        """A card that dies while idle must not go on passing its health checks."""
        routine = self.engine.plan(example_call(Scale)).execute()
        self.device_worker.take_turn(routine).add_done_callback(self._diagnose_probe)

    def _diagnose_probe(self, turn: Future[Turn]) -> None:
        if isinstance(error := turn.exception(), Exception):
            self.diagnose(error)
