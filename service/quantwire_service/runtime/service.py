"""What one server holds, and its life: warming, ready, then draining or failed."""

import asyncio
import gc
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.pipelines import load_pipelines
from quantwire_kernels.engine.warmup import resolve_device, start_engine
from quantwire_protocol.errors import StartError, UnavailableError
from quantwire_service.runtime import malloc
from quantwire_service.runtime.admission import Budget
from quantwire_service.runtime.metrics import Metrics
from quantwire_service.runtime.worker import Worker
from quantwire_service.settings import Settings

log = logging.getLogger("quantwire")

IDLE_SECONDS = 10


class State:
    engine: Engine
    worker: Worker

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.pipelines = load_pipelines(settings.pipelines)
        self.device = resolve_device(settings.device)
        self.budget = Budget(settings.max_inflight_bytes)
        self.metrics = Metrics(self.pipelines, self.gauges)
        self.phase = "warming"
        self.fallback: str | None = None
        self.failure: str | None = None
        self.on_failure: Callable[[], None] = lambda: None
        # Codecs get threads of their own, so that a slow compile delays nobody else.
        self.codec_pool = ThreadPoolExecutor(4, "quantwire-codec")
        self.compile_pool = ThreadPoolExecutor(1, "quantwire-compile")

    def warm(self) -> None:
        try:
            self.engine, self.fallback = start_engine(self.device, self.pipelines)
        except Exception as error:
            log.debug("warm-up failed", exc_info=True)
            self.fail(str(error) if isinstance(error, StartError) else f"warm-up failed: {error!r}")
            return
        self.worker = Worker(self.engine, self.fail)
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
        """Notices a device that hangs, and hands memory back to the system once calls stop coming."""
        calls, quiet = 0, IDLE_SECONDS
        while True:
            await asyncio.sleep(1)
            if self.phase == "ready" and self.worker.is_hung:
                self.fail("the device has stopped answering")
            calls, before = self.metrics.calls, calls
            quiet = quiet + 1 if calls == before and not self.budget.held else 0
            if quiet == IDLE_SECONDS:
                await asyncio.to_thread(malloc.return_freed_memory)
            if self.phase == "ready" and self.device != "cpu":
                await asyncio.to_thread(self.engine.backend.trim, 0 if quiet == IDLE_SECONDS else 2 * self.budget.limit)
