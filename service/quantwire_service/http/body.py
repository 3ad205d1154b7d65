"""Reads a request's body. Each byte is charged before it is read or inflated."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from starlette.types import Receive, Scope

from quantwire_protocol.errors import MalformedError, TooLargeError
from quantwire_protocol.tensor import Bytes
from quantwire_service.http import compression
from quantwire_service.http.uvicorn_protocol import FILL
from quantwire_service.runtime.visit import INLINE_BYTES, HungUpError, Visit

CALL_BYTES = 8 << 10
"""Charged for each request, for the objects that describe it."""
_SLOW_TO_PIN_BYTES = 32 << 20
_PIECE_OBJECT_BYTES = 64
_INFLATE_WEIGHT = 32


def _piece(message: Any) -> tuple[bytes, bool]:
    """Some of the body, and whether more will come."""
    if message["type"] != "http.request":
        raise HungUpError("the caller hung up while sending")
    return message.get("body", b""), message.get("more_body", False)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class BodyReader:
    def __init__(self, limit: int, allocate: Callable[[int], Bytes]) -> None:
        self._limit, self._allocate = limit, allocate

    async def read(self, visit: Visit, scope: Scope, receive: Receive, headers: Mapping[bytes, bytes]) -> Bytes:
        declared = headers.get(b"content-length")
        size = 0 if declared is None else int(declared.lstrip(b"0") or 0)
        self._require_within(size)
        # Most results are the size of the body; taking that now spares a second wait with the body in hand.
        if granted := visit.ticket.charge(CALL_BYTES + size, size + CALL_BYTES):
            await visit.wait_for(granted)
        piece, more = _piece(await receive())
        if declared is None:
            body = await self._read_unsized(visit, receive, piece, more)
        elif len(piece) == size:
            body = np.frombuffer(piece, np.uint8)
        else:
            body = await visit.offload(self._allocate, size) if size > _SLOW_TO_PIN_BYTES else self._allocate(size)
            await _read_into(body.data, scope, receive, piece, more)
        visit.received = len(body)
        visit.hang_up = partial(_hang_up, receive)
        if (coding := headers.get(b"content-encoding")) and coding.lower() != b"identity":
            inflating = compression.inflate(body, coding.lower(), self._require_within)
            return await self._joined(visit, await visit.decode(inflating, _INFLATE_WEIGHT * len(body)))
        return body

    def _require_within(self, size: int) -> None:
        if size > self._limit:
            raise TooLargeError(
                f"the body has {size} bytes or more, and the server's --max-body-bytes is {self._limit}; "
                "send it in smaller pieces"
            )

    async def _read_unsized(self, visit: Visit, receive: Receive, piece: bytes, more: bool) -> Bytes:
        pieces, size = [], 0
        while True:
            size += len(piece)
            self._require_within(size)
            await visit.charge(2 * len(piece) + _PIECE_OBJECT_BYTES)
            pieces.append(piece)
            if not more:
                return await self._joined(visit, pieces)
            piece, more = _piece(await receive())

    async def _joined(self, visit: Visit, pieces: list[bytes]) -> Bytes:
        """The pieces have been charged twice: for themselves, which go, and for the whole."""
        size = sum(map(len, pieces))
        body = await visit.offload(self._join, pieces, size) if size > INLINE_BYTES else self._join(pieces, size)
        visit.ticket.used -= size
        return body

    def _join(self, pieces: list[bytes], end: int) -> Bytes:
        body = self._allocate(end)
        while pieces:
            piece = pieces.pop()
            body.data[end - len(piece) : end] = piece
            end -= len(piece)
        return body


async def _read_into(rest: memoryview, scope: Scope, receive: Receive, piece: bytes, more: bool) -> None:
    fill = (scope.get("extensions") or {}).get(FILL)
    while True:
        rest[: len(piece)] = piece
        rest = rest[len(piece) :]
        if not rest:
            return
        if not more:  # A proxy's uvicorn drops the body of a request that asks to switch protocols.
            raise MalformedError("the body ended early; send it over HTTP/1.1, without an Upgrade header")
        if filling := fill and fill(rest):
            if not await filling:
                raise HungUpError("the caller hung up while sending")
            return
        piece, more = _piece(await receive())
