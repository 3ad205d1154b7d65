"""Writes a request to a socket that never blocks, and reads the reply."""

import re
import socket
import ssl
from collections.abc import Generator
from itertools import groupby
from typing import TypeVar

import httptools
import httpx
import numpy as np

from quantwire.transports.messages import Incoming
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
CLOSED_TLS = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)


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


def send(connection: socket.socket, parts: list[Part]) -> Waits[None]:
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


def read_reply(connection: socket.socket) -> Waits[tuple[Incoming, bool]]:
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
