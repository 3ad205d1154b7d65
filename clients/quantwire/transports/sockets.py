"""Plain HTTP/1.1 on kept-alive sockets, written once for both clients.

httpx spends longer on a small call than the whole round trip takes, and copies a large one several times. Here
arrays go to the kernel from where they lie, and the reply is read straight into the result's memory.
"""

import os
import socket
from collections.abc import Generator, Mapping
from typing import TypeVar

import numpy as np

from quantwire.session import Request, Response
from quantwire_protocol.codecs import Part
from quantwire_protocol.tensor import Bytes

T = TypeVar("T")
READ, WRITE = 1, 4  # As in poll(2).
Waits = Generator[int, None, T]
"""Yields READ or WRITE whenever the socket is not ready for it."""

_FIRST_READ_BYTES = 64 << 10
_MAX_PARTS = 512  # Under IOV_MAX.


def _send(connection: socket.socket, parts: list[Part]) -> Waits[None]:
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
    while True:
        yield READ
        try:
            return connection.recv(_FIRST_READ_BYTES)
        except BlockingIOError:
            continue


def _read_sized(connection: socket.socket, start: memoryview, size: int) -> Waits[Bytes]:
    body = np.empty(size, np.uint8)
    view, filled = body.data, len(start)
    view[:filled] = start
    while filled < size:
        try:
            if not (count := connection.recv_into(view[filled:])):
                raise ConnectionError("the reply was cut off")
            filled += count
        except BlockingIOError:
            yield READ
    return body


def _read_unsized(connection: socket.socket, start: memoryview, *, chunked: bool) -> Waits[Bytes]:
    """The server always gives a length, but a proxy may not."""
    raw, body = bytearray(start), bytearray()
    while True:
        while chunked and (end := raw.find(b"\r\n")) >= 0:
            size = int(raw[:end].partition(b";")[0], 16)
            if not size:
                return np.frombuffer(body, np.uint8)
            if len(raw) < end + size + 4:
                break
            body += raw[end + 2 : end + 2 + size]
            del raw[: end + size + 4]
        if more := (yield from _more(connection)):
            raw += more
        elif chunked:
            raise ConnectionError("the reply was cut off")
        else:
            return np.frombuffer(raw, np.uint8)


def _header(head: bytes, name: bytes) -> bytes | None:
    start = head.find(name)
    return None if start < 0 else head[start + len(name) : head.find(b"\r", start + 1)].strip()


class SocketPool:
    """Safe across threads: a connection belongs to one call at a time."""

    def __init__(self, host: str, port: int, prefix: str, headers: Mapping[str, str]) -> None:
        self._address = host, port
        self._prefix = prefix
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._idle: list[socket.socket] = []
        self._process = os.getpid()

    def take(self) -> socket.socket | None:
        if self._process != os.getpid():  # Sharing a parent's sockets would hand out each other's replies.
            self.close()
            self._process = os.getpid()
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def connect(self, timeout: float) -> socket.socket:
        connection = socket.create_connection(self._address, timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)
        return connection

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def exchange(self, connection: socket.socket, request: Request) -> Waits[Response]:
        """Afterwards the connection is back in the pool, or closed."""
        reusable = False
        try:
            start = f"{self._prefix}{request.path} HTTP/1.1\r\n{self._headers}"
            if request.content_type:
                size = sum(map(len, request.parts))
                start = f"POST {start}Content-Type: {request.content_type}\r\nContent-Length: {size}\r\n"
            sent_all = True
            try:
                yield from _send(
                    connection, [f"{'' if request.content_type else 'GET '}{start}\r\n".encode(), *request.parts]
                )
            except (BrokenPipeError, ConnectionResetError):  # An early refusal may be waiting to be read.
                sent_all = False
            data = b""
            while (end := data.find(b"\r\n\r\n")) < 0:
                if len(data) > _FIRST_READ_BYTES or not (more := (yield from _more(connection))):
                    raise ConnectionError("the connection closed without an HTTP reply")
                data += more
            head, rest = data[: end + 2].lower(), memoryview(data)[end + 4 :]
            if length := _header(head, b"\ncontent-length:"):
                body = yield from _read_sized(connection, rest, int(length))
                reusable = sent_all and head.startswith(b"http/1.1") and _header(head, b"\nconnection:") != b"close"
            else:
                body = yield from _read_unsized(connection, rest, chunked=b"\ntransfer-encoding:" in head)
            status = int(head[9:12])
            retry_after = None if status == 200 else _header(head, b"\nretry-after:")
            return Response(status, body, (retry_after and retry_after.decode("latin-1")) or None)
        except ValueError:
            raise ConnectionError("the reply is not HTTP") from None
        finally:
            if reusable:
                self._idle.append(connection)
            else:
                connection.close()
