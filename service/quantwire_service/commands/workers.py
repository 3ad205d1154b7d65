"""`--workers`: several servers on the same sockets, under uvicorn's supervisor."""

import multiprocessing
import os
import signal
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import multiprocess

from quantwire_kernels import container
from quantwire_protocol.errors import StartError
from quantwire_service.commands.process import configure_process, end_process
from quantwire_service.commands.reloading import Commit, HangUps, Prepare, describe, in_background
from quantwire_service.commands.serve import DRAIN_SECONDS, LAME_DUCK_SECONDS, Server
from quantwire_service.runtime.board import DRAINING, WARMING, Board
from quantwire_service.runtime.configuration import Configuration
from quantwire_service.runtime.service import Seat, Service
from quantwire_service.settings import Settings

HUNG_CHECKS = 120
"""The supervisor checks twice a second, and replaces a worker whose event loop has not turned for so many."""
_COMMIT, _FORGET = "commit", "forget"


def _take_orders(supervisor: Connection, prepare: Prepare) -> None:
    """It answers a configuration, and then what to do with that, each with None or with what went wrong."""
    commit = None
    with suppress(EOFError, OSError):
        while True:
            order, fault = supervisor.recv(), None
            if commit and order == _COMMIT:
                commit()
            try:
                commit = prepare(order) if isinstance(order, Configuration) else None
            except Exception as error:
                commit, fault = None, describe(error)
            supervisor.send(fault)


def _faults(workers: "list[_Worker]", order: Configuration | str) -> list[str]:
    """A worker that has died has none, since its replacement starts afresh."""
    answers = []
    for worker in workers:
        with suppress(OSError):
            worker.orders.send(order)
    for worker in workers:
        with suppress(EOFError, OSError):
            answers.append(worker.orders.recv())
    return [each for each in answers if each]


class _Worker(multiprocess.Process):
    """It is made in the supervisor, and sent whole to its own process."""

    def __init__(
        self,
        settings: Settings,
        configuration: Configuration,
        seat: Seat,
        config: uvicorn.Config,
        sockets: list[socket.socket],
    ) -> None:
        super().__init__(config, sockets)
        self._settings, self._configuration, self.seat = settings, configuration, seat
        self._ticks = self._silent_checks = 0
        self.orders, self._own_end = multiprocessing.Pipe()

    def start(self) -> None:
        super().start()
        self._own_end.close()  # So that `orders` ends when the process does.
        del self._configuration

    def is_alive(self, timeout: float = 0) -> bool:
        """uvicorn's own waits for an answer, and meanwhile the supervisor sees no signal and no other death."""
        self._ticks, before = self.seat.board.ticks[self.seat.worker], self._ticks
        self._silent_checks = self._silent_checks + 1 if self._ticks == before else 0
        return self.process.is_alive() and self._silent_checks < HUNG_CHECKS

    def target(self, sockets: list[socket.socket] | None = None) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # One that is sent to the whole group is the supervisor's.
        configure_process(self._settings)
        service = Service(self._settings, self._configuration, self.seat)
        del self._configuration  # A reload must be able to free its tensors.
        self._server = server = Server(service)
        in_background(partial(_take_orders, self._own_end, server.prepare))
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

    def __init__(self, settings: Settings, configuration: Configuration, sockets: list[socket.socket]) -> None:
        self._settings, self._configuration = settings, configuration
        self.board = Board(settings.workers, partial(multiprocessing.get_context("spawn").RawArray, "B"))
        self._started: list[_Worker] = []
        self._starting = threading.Lock()
        on_hang_up = signal.getsignal(signal.SIGHUP)
        super().__init__(uvicorn.Config("", workers=settings.workers, log_config=None), sockets)
        signal.signal(signal.SIGHUP, on_hang_up)  # uvicorn's own would restart the workers.

    def new_worker(self, config: uvicorn.Config, sockets: list[socket.socket]) -> _Worker:
        with self._starting:
            # The supervisor has reaped the one that this replaces, and closed its pipe.
            self._started = [each for each in self._started if not each.parent_conn.closed]
            worker = min(set(range(self.board.workers)) - {each.seat.worker for each in self._started})
            seat = Seat(self.board, worker, os.getpid())
            self._started.append(new := _Worker(self._settings, self._configuration, seat, config, sockets))
        return new

    def prepare(self, configuration: Configuration) -> Commit:
        if faults := _faults(prepared := list(self._started), configuration):
            _faults(prepared, _FORGET)
            raise StartError(faults[0])

        def commit() -> None:
            with self._starting:
                self._configuration, late = configuration, [each for each in self._started if each not in prepared]
            _faults(prepared, _COMMIT)
            _faults(late, configuration)  # These have replaced others meanwhile.
            _faults(late, _COMMIT)

        return commit

    def terminate_all(self) -> None:
        self.board.phase[0] = DRAINING
        super().terminate_all()
        for listener in self.sockets:  # Otherwise callers would queue here once no worker accepts.
            listener.close()

    def join_all(self) -> None:
        deadline = time.monotonic() + LAME_DUCK_SECONDS + DRAIN_SECONDS + 1
        for worker in self.processes:
            worker.process.join(max(deadline - time.monotonic(), 0))
            worker.process.kill()
            worker.process.join()

    def handle_ttin(self) -> None:
        """The board has a fixed number of seats."""

    handle_ttou = handle_ttin


def supervise(settings: Settings, configuration: Configuration, sockets: list[socket.socket], hang_ups: HangUps) -> int:
    os.environ.setdefault("NUMBA_NUM_THREADS", str(max(container.cores() // settings.workers, 1)))
    supervisor = _Supervisor(settings, configuration, sockets)
    hang_ups.serve(settings, supervisor.prepare, supervisor.board)
    multiprocess.Process = supervisor.new_worker  # type: ignore[misc, assignment] # uvicorn has no hook for this.
    supervisor.run()
    return int(any(each.exitcode == STARTUP_FAILURE for each in supervisor.processes))
