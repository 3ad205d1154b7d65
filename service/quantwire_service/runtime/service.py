"""What one server holds, and its life: warming, ready, then draining or failed."""

import asyncio
import gc
import logging
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count

from quantwire_kernels.backends.choose import choose_device
from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.pipeline_file import load_pipelines
from quantwire_kernels.engine.sample_calls import example_call
from quantwire_kernels.engine.warmup import start_for_serving
from quantwire_protocol.errors import StartError, UnavailableError
from quantwire_protocol.ops import Scale
from quantwire_service.runtime import malloc
from quantwire_service.runtime.admission import Budget
from quantwire_service.runtime.metrics import Metrics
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


class Service:
    engine: Engine

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.pipelines = load_pipelines(settings.pipelines)
        self.device, self.fallback = choose_device(settings.device)
        if self.fallback:
            log.warning("serving from the CPU, though this machine has a GPU: %s", self.fallback)
        self.budget = Budget(settings.max_inflight_bytes, reserve=settings.max_inflight_bytes // _RESERVED_SHARE)
        self.metrics = Metrics(self.pipelines, self.gauges)
        self.phase = "warming"
        self.failure: str | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self.device_worker = Worker("device", threads=1)
        self.compiler = Worker("compiler", threads=1)
        self.helpers = Worker("helper", threads=4)

    def warm(self) -> None:
        try:
            self.engine, fallback = start_for_serving(self.device, self.pipelines)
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
            log.info("ready, with %d pipelines", len(self.pipelines))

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
        if self.phase != "ready":
            self.require_alive()
            raise UnavailableError(f"the server is {self.phase}; try again")

    def describe(self) -> dict[str, str | None]:
        return {
            "status": self.phase,
            "backend": self.engine.backend.name,
            "device": self.device,
            "fallback": self.fallback,
        }

    def gauges(self) -> tuple[Budget, Engine | None]:
        return self.budget, getattr(self, "engine", None)

    async def watch(self) -> None:
        await asyncio.gather(self._trim_when_idle(), *([] if self.device == "cpu" else [self._watch_card()]))

    async def _trim_when_idle(self) -> None:
        calls, quiet = 0, IDLE_SECONDS
        while True:
            await asyncio.sleep(1)
            calls, before = self.metrics.calls, calls
            quiet = quiet + 1 if calls == before and not self.budget.held else 0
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
