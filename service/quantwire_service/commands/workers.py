"""`--workers`: several servers on the same sockets, under uvicorn's supervisor."""

import multiprocessing
import os
import socket
import time
from functools import partial
from typing import Any

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import multiprocess

from quantwire_kernels import container
from quantwire_kernels.engine.pipeline_file import load_pipelines
from quantwire_service.commands.serve import DRAIN_SECONDS, LAME_DUCK_SECONDS, Server, configure_process, end_process
from quantwire_service.runtime.board import DRAINING, WARMING, Board
from quantwire_service.runtime.metrics import counters_for
from quantwire_service.runtime.service import Seat, Service
from quantwire_service.settings import Settings

HUNG_CHECKS = 120
"""The supervisor checks twice a second, and replaces a worker whose event loop has not turned for so many."""


class _Worker(multiprocess.Process):
    """It is made in the supervisor, and sent whole to its own process."""

    def __init__(self, settings: Settings, seat: Seat, config: uvicorn.Config, sockets: list[socket.socket]) -> None:
        super().__init__(config, sockets)
        self._settings, self.seat = settings, seat
        self._ticks = self._silent_checks = 0

    def is_alive(self, timeout: float = 0) -> bool:
        """uvicorn's own waits for an answer, and meanwhile the supervisor sees no signal and no other death."""
        self._ticks, before = self.seat.board.ticks[self.seat.worker], self._ticks
        self._silent_checks = self._silent_checks + 1 if self._ticks == before else 0
        return self.process.is_alive() and self._silent_checks < HUNG_CHECKS

    def target(self, sockets: list[socket.socket] | None = None) -> None:
        configure_process(self._settings)
        service = Service(self._settings, self.seat)
        self._server = Server(service)
        super().target(sockets)
        # What fails the first warm-up would fail every one, and this status stops the supervisor.
        end_process(0 if not service.failure else STARTUP_FAILURE if self.seat.board.phase[0] == WARMING else 1)

    def kill(self) -> None:
        super().kill()
        self.process.join()
        self.seat.board.vacate(self.seat.worker)
        self.seat.board.replacements[0] += 1


class _Supervisor(multiprocess.Multiprocess):
    processes: list[Any]

    def __init__(self, settings: Settings, sockets: list[socket.socket]) -> None:
        # Read once, so that a replacement has what its fellows have.
        self._settings, self._pipelines = settings, load_pipelines(settings.pipelines)
        shared = partial(multiprocessing.get_context("spawn").RawArray, "B")
        self._board = Board(settings.workers, counters_for(self._pipelines), shared)
        config = uvicorn.Config("", workers=settings.workers, log_config=None)
        super().__init__(config, sockets)

    def new_worker(self, config: uvicorn.Config, sockets: list[socket.socket]) -> _Worker:
        # The supervisor has reaped the one that this replaces, and closed its pipe.
        taken = {each.seat.worker for each in self.processes if not each.parent_conn.closed}
        worker = min(set(range(self._board.workers)) - taken)
        return _Worker(self._settings, Seat(self._board, worker, self._pipelines, os.getpid()), config, sockets)

    def terminate_all(self) -> None:
        self._board.phase[0] = DRAINING
        super().terminate_all()
        for listener in self.sockets:  # Otherwise callers would queue here once no worker accepts.
            listener.close()

    def join_all(self) -> None:
        deadline = time.monotonic() + LAME_DUCK_SECONDS + DRAIN_SECONDS + 1
        for worker in self.processes:
            worker.process.join(max(deadline - time.monotonic(), 0))
            worker.process.kill()
            worker.process.join()

    def handle_hup(self) -> None:
        self.should_exit.set()

    def handle_ttin(self) -> None:
        """The board has a fixed number of seats."""

    handle_ttou = handle_ttin


def supervise(settings: Settings, sockets: list[socket.socket]) -> int:
    os.environ.setdefault("NUMBA_NUM_THREADS", str(max(container.cores() // settings.workers, 1)))
    supervisor = _Supervisor(settings, sockets)
    multiprocess.Process = supervisor.new_worker  # type: ignore[misc, assignment] # uvicorn has no hook for this.
    supervisor.run()
    return int(any(each.exitcode == STARTUP_FAILURE for each in supervisor.processes))
