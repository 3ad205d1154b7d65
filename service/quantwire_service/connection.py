"""uvicorn's HTTP protocol, with what it lacks: limits on stalls and on headers, and bodies without spare copies."""

import asyncio
from typing import Any

from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 128 << 10


class Connection(HttpToolsProtocol):
    _body_bytes = 0
    _head_bytes = 0
    _last_seen: tuple[Any, ...] = ()
    _stalled_for = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # A reply gives back its share of memory when writing resumes, so resume only once all of it is out.
        transport.set_write_buffer_limits(HIGH_WATER_LIMIT, 0)

    def data_received(self, data: bytes) -> None:
        before, cycle = self._body_bytes, self.cycle
        super().data_received(data)
        self._head_bytes = 0 if self.cycle is not cycle or self._body_bytes != before else self._head_bytes + len(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response("The request's headers are too large.")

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

    def cut_if_stalled(self, elapsed: float, timeout: float) -> None:
        """Called now and then. Dribbling out headers does not count as progress."""
        cycle, unsent = self.cycle, self.transport.get_write_buffer_size()
        seen = self._body_bytes, unsent, id(cycle)
        uploading = cycle is not None and cycle.more_body and not cycle.body
        waits_for_peer = unsent or uploading or cycle is None or self._head_bytes
        self._stalled_for = self._stalled_for + elapsed if waits_for_peer and seen == self._last_seen else 0
        self._last_seen = seen
        if self._stalled_for >= timeout:
            self.transport.abort()
