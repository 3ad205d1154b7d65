"""Shares new connections evenly among workers.

Left to the kernel, the worker that wakes first takes a whole burst, and kept-alive callers then stay with it.
"""

import asyncio
import os
import socket
import time
from collections.abc import Callable, Mapping, Sized
from contextlib import suppress
from typing import Any

from quantwire_service.runtime.service import Seat

_PATIENCE_SECONDS = 0.01
"""How long a worker waits for a less busy one that is not accepting."""
_OUT_OF_FILES_SECONDS = 1


class Acceptor:
    """It stands in uvicorn's list of listening servers."""

    def __init__(
        self,
        seat: Seat,
        listeners: Mapping[socket.socket, Mapping[str, Any]],
        connections: Sized,
        new: Callable[[], asyncio.Protocol],
    ) -> None:
        """Each listener has the TLS options of its connections."""
        self._seat, self._listeners, self._connections, self._new = seat, listeners, connections, new
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._others_accepts, self._waiting_since = -1, 0.0
        self._listen()

    def _listen(self) -> None:
        for listener in self._listeners:
            if listener.fileno() >= 0:
                listener.setblocking(False)
                self._loop.add_reader(listener.fileno(), self._accept, listener)

    def close(self) -> None:
        for listener in self._listeners:
            self._loop.remove_reader(listener.fileno())

    async def wait_closed(self) -> None:
        for opening in self._opening:  # One that is still in its handshake has made no call.
            opening.cancel()
        await asyncio.gather(*self._opening, return_exceptions=True)

    def _is_my_turn(self) -> bool:
        board, worker = self._seat.board, self._seat.worker
        board.connections[worker] = mine = len(self._connections) + len(self._opening)
        if mine == min(board.connections):
            return True
        if (others := sum(board.accepts) - board.accepts[worker]) != self._others_accepts:
            self._others_accepts, self._waiting_since = others, time.monotonic()
        return time.monotonic() - self._waiting_since > _PATIENCE_SECONDS

    def _accept(self, listener: socket.socket) -> None:
        if not self._is_my_turn():  # The loop calls again for as long as the connection waits.
            os.sched_yield()
            return
        try:
            connection, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            self.close()
            self._loop.call_later(_OUT_OF_FILES_SECONDS, self._listen)
            return
        self._seat.board.accepts[self._seat.worker] += 1
        self._seat.board.connections[self._seat.worker] += 1
        opening = self._loop.create_task(self._open(connection, self._listeners[listener]))
        self._opening.add(opening)
        opening.add_done_callback(self._opening.discard)

    async def _open(self, connection: socket.socket, tls: Mapping[str, Any]) -> None:
        with suppress(OSError):  # A failed handshake is the caller's affair.
            await self._loop.connect_accepted_socket(self._new, connection, **tls)
