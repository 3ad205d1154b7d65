"""Runs the app under uvicorn: listens while it warms up, drains on SIGTERM, and exits non-zero on a failure."""

import asyncio
import os
import signal
import socket
import threading
from functools import partial
from types import FrameType
from typing import Any

import uvicorn

from quantwire_service.commands.accepting import Acceptor
from quantwire_service.commands.listeners import BACKLOG
from quantwire_service.commands.reloading import Commit
from quantwire_service.http.app import App
from quantwire_service.http.uvicorn_protocol import Connection
from quantwire_service.runtime.board import WARMING
from quantwire_service.runtime.configuration import Configuration
from quantwire_service.runtime.service import Service
from quantwire_service.runtime.tls import Certificate

LAME_DUCK_SECONDS = 1
"""For this long after SIGTERM the port stays open, so that probes and callers are told rather than refused."""
DRAIN_SECONDS = 25
KEEP_ALIVE_SECONDS = 75


class Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            App(service),
            loop="uvloop",
            http=Connection,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_lame_duck=LAME_DUCK_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._certificate = Certificate(pem.context()) if (pem := service.configuration.certificate) else None
        self._watchers: list[asyncio.Task[None]] = []
        service.on_failure = self._give_up

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        threading.Thread(target=self._service.warm, name="quantwire-warm-up", daemon=True).start()
        seat = self._service.seat
        # A worker that replaces another leaves callers to its fellows until it can serve them.
        while seat.board.phase[0] != WARMING and not self._service.has_tried_warming.is_set() and not self.should_exit:
            seat.board.ticks[seat.worker] += 1
            await asyncio.sleep(0.05)
        if not self.should_exit:
            await super().startup([])
            await self._accept_from(sockets or [])
        self._watchers = [asyncio.create_task(self._service.watch()), asyncio.create_task(self._cut_stalled())]

    async def _accept_from(self, sockets: list[socket.socket]) -> None:
        """uvicorn would put TLS on the Unix socket too."""
        tls: dict[str, Any] = {}
        if self._certificate:
            tls = {"ssl": self._certificate.listening, "ssl_handshake_timeout": self._service.settings.stall_timeout}
        listeners = {each: {} if each.family == socket.AF_UNIX else tls for each in sockets}
        seat, new = self._service.seat, partial(Connection, self.config, self.server_state, {})
        if seat.board.workers > 1:
            self.servers.append(Acceptor(seat, listeners, self.server_state.connections, new))  # type: ignore[arg-type]
            return
        for listener, options in listeners.items():
            self.servers.append(
                await asyncio.get_running_loop().create_server(new, sock=listener, backlog=BACKLOG, **options)
            )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        if self._service.tracing:
            await asyncio.to_thread(self._service.tracing.flush)

    def prepare(self, configuration: Configuration) -> Commit:
        certificate = configuration.certificate.context() if configuration.certificate else None
        commit_service = self._service.prepare(configuration)

        def commit() -> None:
            commit_service()
            if self._certificate and certificate:
                self._certificate.latest = certificate

        return commit

    async def on_tick(self, counter: int) -> bool:
        seat = self._service.seat
        seat.board.ticks[seat.worker] += 1
        if seat.first_process not in (os.getpid(), os.getppid()):  # The supervisor was killed.
            self.handle_exit(signal.SIGTERM, None)
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler raises the signal again at the end, which would make a clean exit non-zero.
        self._service.drain()
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    def _give_up(self) -> None:
        # Calls on a dead device will never finish, so they are not waited for.
        self.config.timeout_graceful_shutdown = 1
        self.should_exit = True

    async def _cut_stalled(self) -> None:
        timeout = self._service.settings.stall_timeout
        interval = min(timeout / 4, 1)
        while True:
            await asyncio.sleep(interval)
            for connection in list(self.server_state.connections):
                if isinstance(connection, Connection):
                    connection.cut_if_stalled(interval, timeout)
