"""HTTP/1.1 on kept-alive sockets, plain or TLS, written once for both clients.

httpx spends longer on a small call than the whole round trip takes, and copies a large one several times. Here
arrays go to the kernel from where they lie, and the reply is read straight into the result's memory.
"""

import asyncio
import os
import select
import socket
import ssl
from collections.abc import Callable, Mapping
from contextlib import suppress

import httptools
import httpx

from quantwire.transports.messages import Incoming, Outgoing
from quantwire.transports.socket_io import CLOSED_TLS, READ, Waits, read_reply, send


class SocketPool:
    """Safe across threads: a connection belongs to one call at a time."""

    def __init__(
        self, url: httpx.URL, headers: Mapping[str, str], path: str | None, tls: Callable[[], ssl.SSLContext] | None
    ) -> None:
        """With a path, it connects to that Unix socket."""
        self._address, self._path, self._tls = (url.raw_host.decode(), url.port or (443 if tls else 80)), path, tls
        self._prefix = url.raw_path.decode().rstrip("/")
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._idle: list[socket.socket] = []
        self._process = os.getpid()

    def exchange(self, request: Outgoing) -> Incoming:
        if connection := self._take():
            with suppress(ConnectionError):  # The server may have closed it while it was idle.
                return self._polling(connection, request)
            request.count_unanswered()
        return self._polling(self._connect(request.time_left()), request)

    async def exchange_async(self, request: Outgoing) -> Incoming:
        if connection := self._take():
            with suppress(ConnectionError):
                return await self._on_the_loop(connection, request)
            request.count_unanswered()
        return await self._on_the_loop(await asyncio.to_thread(self._connect, request.time_left()), request)

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    async def aclose(self) -> None:
        self.close()

    def _polling(self, connection: socket.socket, request: Outgoing) -> Incoming:
        poller, waits = select.poll(), self._talk(connection, request)
        try:
            while True:
                poller.register(connection, next(waits))
                while not poller.poll(1000 * request.time_left()):
                    pass
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        finally:
            waits.close()

    async def _on_the_loop(self, connection: socket.socket, request: Outgoing) -> Incoming:
        loop, descriptor, waits = asyncio.get_running_loop(), connection.fileno(), self._talk(connection, request)
        try:
            while True:
                reading, ready = next(waits) == READ, asyncio.Event()
                (loop.add_reader if reading else loop.add_writer)(descriptor, ready.set)
                try:
                    await ready.wait()
                finally:
                    (loop.remove_reader if reading else loop.remove_writer)(descriptor)
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        finally:
            waits.close()

    def _take(self) -> socket.socket | None:
        if self._process != os.getpid():  # Sharing a parent's sockets would hand out each other's replies.
            self.close()
            self._process = os.getpid()
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _connect(self, timeout: float) -> socket.socket:
        if self._path:
            with socket.socket(socket.AF_UNIX) as attempt:
                attempt.settimeout(timeout)
                attempt.connect(self._path)
                connection = attempt.dup()
        else:
            connection = socket.create_connection(self._address, timeout)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                with connection:  # Wrapping takes its descriptor, unless that fails.
                    connection = self._tls().wrap_socket(connection, server_hostname=self._address[0])
        connection.setblocking(False)
        return connection

    def _talk(self, connection: socket.socket, request: Outgoing) -> Waits[Incoming]:
        """Afterwards the connection is back in the pool, or closed."""
        is_reusable = False
        try:
            head = (
                f"{'POST' if request.content_type else 'GET'} {self._prefix}{request.path} HTTP/1.1\r\n{self._headers}"
            )
            if request.content_type:
                head += f"Content-Type: {request.content_type}\r\nContent-Length: {sum(map(len, request.parts))}\r\n"
            sent_all = True
            try:
                yield from send(connection, [f"{head}\r\n".encode(), *request.parts])
            except (BrokenPipeError, ConnectionResetError, *CLOSED_TLS):  # An early refusal may be waiting to be read.
                sent_all = False
            reply, keeps_alive = yield from read_reply(connection)
            is_reusable = sent_all and keeps_alive
            return reply
        except CLOSED_TLS as error:
            raise ConnectionError(error) from None
        except (ValueError, httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise ConnectionError("the reply is not HTTP") from None
        finally:
            if is_reusable:
                self._idle.append(connection)
            else:
                connection.close()
