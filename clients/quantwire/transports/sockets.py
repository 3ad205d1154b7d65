"""HTTP/1.1 on kept-alive sockets, plain or TLS, written once for both clients.

httpx spends longer on a small call than the whole round trip takes, and copies a large one several times. Here
arrays go to the kernel from where they lie, and the reply is read straight into the result's memory.
"""

import asyncio
import os
import re
import select
import socket
import ssl
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from itertools import groupby
from typing import TypeVar

import httptools
import httpx
import numpy as np

from quantwire.transports.messages import Incoming, Outgoing
from quantwire_protocol.codecs.base import Part
from quantwire_protocol.tensor import Bytes

T = TypeVar("T")
READ, WRITE = 1, 4  # As in poll(2).
Waits = Generator[int, None, T]
"""Yields READ or WRITE whenever the socket is not ready for it."""

_FIRST_READ_BYTES = 64 << 10
# Matching this takes a fifth of the time that parsing it would.
_SERVERS_OWN_HEAD = re.compile(
    rb"HTTP/1\.1 200 OK\r\ncontent-type: \S+\r\ncontent-length: (\d+)\r\nx-request-id: \S+\r\n\r\n"
)
_MAX_PARTS = 512  # Under IOV_MAX.
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_CLOSED_TLS = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)


def _awaited(error: OSError, usual: int) -> int:
    """TLS may have to read before it can write, and the reverse."""
    return (
        READ
        if isinstance(error, ssl.SSLWantReadError)
        else WRITE
        if isinstance(error, ssl.SSLWantWriteError)
        else usual
    )


def _send_encrypted(connection: ssl.SSLSocket, parts: list[Part]) -> Waits[None]:
    """Short parts are joined, since each write is at least a record and a packet."""
    for is_short, run in groupby(parts, lambda part: len(part) < _FIRST_READ_BYTES):
        for part in [b"".join(run)] if is_short else run:
            rest = memoryview(part)
            while rest:
                try:
                    rest = rest[connection.send(rest) :]
                except _NOT_READY as error:
                    yield _awaited(error, WRITE)


def _send(connection: socket.socket, parts: list[Part]) -> Waits[None]:
    if isinstance(connection, ssl.SSLSocket):
        return (yield from _send_encrypted(connection, parts))
    index = 0
    while index < len(parts):
        try:
            sent = connection.sendmsg(parts[index : index + _MAX_PARTS])
        except BlockingIOError:
            yield WRITE
            continue
        while index < len(parts) and sent >= len(parts[index]):
            sent -= len(parts[index])
            index += 1
        if sent:
            parts[index] = memoryview(parts[index])[sent:]


def _more(connection: socket.socket) -> Waits[bytes]:
    awaited = READ
    while True:
        yield awaited
        try:
            return connection.recv(_FIRST_READ_BYTES)
        except _NOT_READY as error:
            awaited = _awaited(error, READ)


def _read_sized(connection: socket.socket, start: Part, size: int) -> Waits[Bytes]:
    body = np.empty(size, np.uint8)
    view, filled = body.data, len(start)
    view[:filled] = start
    while filled < size:
        try:
            if not (count := connection.recv_into(view[filled:])):
                raise ConnectionError("the reply was cut off")
            filled += count
        except _NOT_READY as error:
            yield _awaited(error, READ)
    return body


class _Parsed:
    """What httptools finds in one reply."""

    def __init__(self) -> None:
        self.headers: dict[bytes, bytes] = {}
        self.body = bytearray()
        self.is_complete = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value.rstrip()

    def on_body(self, piece: bytes) -> None:
        self.body += piece

    def on_message_complete(self) -> None:
        self.is_complete = True


def _read_reply(connection: socket.socket) -> Waits[tuple[Incoming, bool]]:
    """The reply, and whether the connection can take another request."""
    data, status = (yield from _more(connection)), 0
    if usual := _SERVERS_OWN_HEAD.match(data):
        return Incoming(
            200, {}, (yield from _read_sized(connection, memoryview(data)[usual.end() :], int(usual[1])))
        ), True
    while status < 200:  # A gateway may send 100 Continue first.
        while (end := data.find(b"\r\n\r\n")) < 0:
            if len(data) > _FIRST_READ_BYTES or not (more := (yield from _more(connection))):
                raise ConnectionError("the connection closed without an HTTP reply")
            data += more
        parser = httptools.HttpResponseParser(parsed := _Parsed())
        parser.feed_data(data[: end + 4])
        data, status = data[end + 4 :], parser.get_status_code()
    headers = parsed.headers
    if length := headers.get(b"content-length"):
        body = yield from _read_sized(connection, data, int(length))
    else:  # The server always gives a length, but a gateway may not.
        parser.feed_data(data)
        while not parsed.is_complete and (data := (yield from _more(connection))):
            parser.feed_data(data)
        if not parsed.is_complete and b"transfer-encoding" in headers:
            raise ConnectionError("the reply was cut off")
        body = np.frombuffer(parsed.body, np.uint8)
    if coding := headers.get(b"content-encoding"):
        decoded = httpx.Response(status, headers={b"content-encoding": coding}, content=body.tobytes()).content
        body = np.frombuffer(bytearray(decoded), np.uint8)
    return Incoming(status, headers, body), bool(length) and parser.should_keep_alive()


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
                yield from _send(connection, [f"{head}\r\n".encode(), *request.parts])
            except (BrokenPipeError, ConnectionResetError, *_CLOSED_TLS):  # An early refusal may be waiting to be read.
                sent_all = False
            reply, keeps_alive = yield from _read_reply(connection)
            is_reusable = sent_all and keeps_alive
            return reply
        except _CLOSED_TLS as error:
            raise ConnectionError(error) from None
        except (ValueError, httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise ConnectionError("the reply is not HTTP") from None
        finally:
            if is_reusable:
                self._idle.append(connection)
            else:
                connection.close()
