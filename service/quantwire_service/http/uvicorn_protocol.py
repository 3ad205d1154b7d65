"""uvicorn's HTTP protocol, with limits on stalls and on headers, and with less work for each call."""

import asyncio
import fcntl
import math
import socket
import sys
import termios
from collections.abc import Sized
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT, FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from quantwire_protocol.codecs.base import Headers, Part

SHORT_REPLY, FILL = "quantwire.short_reply", "quantwire.fill"
FIRST_BYTE, HAS_HUNG_UP = "quantwire.first_byte", "quantwire.has_hung_up"
"""The ASGI extensions that `Connection` offers."""
MAX_HEAD_BYTES = 128 << 10
MAX_PIPELINED = 1024
PROGRESS_STEPS = 100
_ASSUMED_BODY_BYTES = 1 << 20  # So that a hundredth of a body of unknown length is not a few bytes.


def _level(size: int) -> int:
    """Changes whenever the size does by a hundredth."""
    return int(math.log(size, 1 + 1 / PROGRESS_STEPS))


class _Backpressure(FlowControl):
    """Reads no further while requests wait their turn, since nothing has admitted them yet."""

    def __init__(self, transport: asyncio.Transport, waiting: Sized) -> None:
        super().__init__(transport)
        self._waiting = waiting

    def resume_reading(self) -> None:
        if self.read_paused and not self._waiting:
            super().resume_reading()


class _Filler(asyncio.BufferedProtocol):
    """Stands in for a connection while the rest of a body goes from the socket straight into its buffer."""

    def __init__(self, connection: "Connection", view: memoryview) -> None:
        self._connection, self._view = connection, view
        self._hundredth = len(view) // PROGRESS_STEPS + 1
        self.filled: asyncio.Future[bool] = connection.loop.create_future()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._view

    def buffer_updated(self, nbytes: int) -> None:
        left, self._view = len(self._view), self._view[nbytes:]
        self._connection.hundredths_filled += left // self._hundredth - len(self._view) // self._hundredth
        if not self._view:
            self._hand_back(True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._hand_back(False)
        self._connection.connection_lost(exc)

    def resume_writing(self) -> None:
        self._connection.resume_writing()

    def _hand_back(self, whole: bool) -> None:
        self._view = memoryview(b"")
        if whole:
            self._connection.switch_to(self._connection)
        if not self.filled.done():
            self.filled.set_result(whole)


class Connection(HttpToolsProtocol):
    hundredths_filled = 0
    _requests = _head_bytes = _body_bytes = _drains = 0
    _is_lingering = False
    _running: RequestResponseCycle | None = None
    """The request that the app has. With pipelining, `cycle` is a later one."""
    _last_seen: tuple[int, ...] = ()
    _stalled_for = _first_byte = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Backpressure(transport, self.pipeline)
        # A reply gives back its share of memory when writing resumes, so resume only once all of it is out.
        transport.set_write_buffer_limits(HIGH_WATER_LIMIT, 0)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._drains += 1
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        if self._is_lingering:
            self._body_bytes += len(data)
            return
        if not self._head_bytes:
            self._first_byte = perf_counter()
        cycle = self.cycle
        before = cycle, self._body_bytes, cycle and cycle.more_body
        self._unset_keepalive_if_required()
        self._parse(data)
        cycle = self.cycle
        only_head_came = before == (cycle, self._body_bytes, cycle and cycle.more_body)
        self._head_bytes = self._head_bytes + len(data) if only_head_came else 0
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response("The request's headers are too large.")
        elif len(self.pipeline) > MAX_PIPELINED:
            self.pipeline.clear()
            self.transport.abort()

    def _parse(self, data: bytes) -> None:
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    return self.send_400_response("This server is not a proxy.")
                # The parser stops at an offer to switch protocols, so it gets the request again, without the offer.
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self._renew_parser()
            except httptools.HttpParserError:
                return self.send_400_response("Invalid HTTP request received.")

    def _head_without_upgrade(self) -> bytes:
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        return b"\r\n".join([start, *(b": ".join(each) for each in self.headers if each[0] != b"upgrade"), b"", b""])

    def _renew_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's own.

    def _should_upgrade(self) -> bool:
        """Asked only of a request that offers to. This keeps uvicorn from serving it before `_parse` has."""
        return True

    def on_body(self, body: bytes) -> None:
        self._body_bytes += len(body)
        cycle = self.cycle
        if cycle.body or cycle.response_complete:
            if not isinstance(cycle.body, bytearray):
                cycle.body = bytearray(cycle.body)
            super().on_body(body)
        else:  # Usually the app keeps up, and can have the very bytes that were read.
            cycle.body = body  # type: ignore[assignment]
            cycle.message_event.set()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._requests += 1
        self._running, self._body_bytes = cycle, 0
        if cycle.waiting_for_100_continue or not cycle.keep_alive:
            cycle.send = partial(self._send_before_body, cycle)  # type: ignore[method-assign]
        offered: Any = {
            SHORT_REPLY: self._reply,
            FILL: self._fill,
            FIRST_BYTE: self._first_byte,
            HAS_HUNG_UP: self._has_hung_up,
        }
        cycle.scope["extensions"] = offered
        HttpToolsProtocol._start_asgi_task(self, cycle, app)

    async def _send_before_body(self, cycle: RequestResponseCycle, message: Any) -> None:
        """A reply that comes before the body has must end the connection, but not so fast that it is lost."""
        if cycle.more_body and cycle.waiting_for_100_continue:  # The body may or may not follow.
            cycle.keep_alive = False
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        must_linger = is_last and cycle.more_body and not cycle.keep_alive
        cycle.keep_alive |= must_linger  # Closing with unread bytes would reset the connection.
        await RequestResponseCycle.send(cycle, message)
        if must_linger and not self.transport.is_closing():
            self._is_lingering = True
            if self.transport.can_write_eof():  # TLS cannot.
                self.transport.write_eof()

    def switch_to(self, protocol: asyncio.BaseProtocol) -> None:
        self.flow.pause_reading()  # uvloop chooses how to read when reading starts.
        self.transport.set_protocol(protocol)
        self.flow.resume_reading()

    def _fill(self, rest: memoryview) -> "asyncio.Future[bool] | None":
        """Reads what is left of a body of known length, sparing three copies. None if ASGI must deliver it."""
        cycle = self.cycle
        if cycle.body or not cycle.more_body or self.pipeline or self.transport.is_closing():
            return None
        filler = _Filler(self, rest)
        self.switch_to(filler)

        # The parser never sees these bytes, so the next request gets a new one.
        self._renew_parser()

        def finish(_: object) -> None:
            cycle.more_body = False

        filler.filled.add_done_callback(finish)
        return filler.filled

    def _reply(self, headers: Headers, parts: list[Part]) -> bool:
        """Sends a short 200 in one write, where ASGI takes two. Returns False in any case but the plainest."""
        cycle = self.cycle
        if cycle.disconnected or not cycle.keep_alive or cycle.more_body or self.pipeline or self.flow.write_paused:
            return False
        head = b"\r\n".join(map(b": ".join, headers))
        self.transport.write(b"".join([b"HTTP/1.1 200 OK\r\n", head, b"\r\n\r\n", *parts]))
        cycle.response_started = cycle.response_complete = True
        cycle.message_event.set()
        self.flow.resume_reading()  # No keep-alive timer: `cut_if_stalled` closes what stays idle.
        return True

    def _has_hung_up(self) -> bool:
        """ASGI's `send` drops what comes after that, and says nothing."""
        return self._running is not None and self._running.disconnected

    def _unread_level(self) -> int:
        """Changes whenever the caller has read another hundredth of what is left, the kernel's share included."""
        if not (unsent := self.transport.get_write_buffer_size()):
            return 0
        queued = fcntl.ioctl(self.transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        return 1 + _level(unsent + int.from_bytes(queued, sys.byteorder))

    def _stop_reading(self) -> None:
        """Closing TLS waits for the caller's own farewell, which an idle one never sends. What is unsent still goes."""
        if own := self.transport.get_extra_info("socket"):
            with suppress(OSError), socket.fromfd(own.fileno(), own.family, own.type) as same:
                same.shutdown(socket.SHUT_RD)

    def cut_if_stalled(self, elapsed: float, timeout: float) -> None:
        """Called now and then. A trickle does not count as progress, since it could hold memory for ever."""
        if self.scheme == "https" and self.transport.is_closing():
            self._stop_reading()
        cycle, unread = self._running, self._unread_level()
        seen = (
            self._requests,
            self._drains,
            self.hundredths_filled,
            _level(_ASSUMED_BODY_BYTES + self._body_bytes),
            unread,
        )
        is_computing = cycle and not cycle.more_body and not cycle.response_complete
        is_owed_more = cycle is None or self._head_bytes or (cycle.more_body and not cycle.body)
        waits_for_peer = unread or (is_owed_more and not is_computing)
        waiting = waits_for_peer or (cycle and cycle.response_complete)
        self._stalled_for = self._stalled_for + elapsed if waiting and seen == self._last_seen else 0
        self._last_seen = seen
        if self._stalled_for >= (timeout if waits_for_peer else self.timeout_keep_alive):
            self.transport.abort()
