"""Bodies in and replies out, over plain ASGI."""

import json
import zlib
from collections.abc import Callable, Generator

from starlette.types import Scope, Send

from quantwire_protocol.codecs import JSON, Headers, Part, Reply
from quantwire_protocol.errors import MalformedError, MediaTypeError, QuantwireError, TooLargeError, show
from quantwire_protocol.tensor import Bytes

Allocate = Callable[[int], Bytes]
JOIN_BYTES = 64 << 10
"""Up to here a copy costs less than another write."""
SHORT_REPLY, FILL = "quantwire.short_reply", "quantwire.fill"
"""The ASGI extensions that `Connection` offers."""
_INFLATE_BYTES = 4 << 20
_WINDOWS = {b"gzip": 31, b"x-gzip": 31, b"deflate": 15}


class HungUpError(QuantwireError):
    """The caller has gone, so there is nobody to answer."""

    status, code = 499, "hung_up"


def require_within(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(
            f"the body has {size} bytes or more, and the server's --max-body-bytes is {limit}; "
            "send it in smaller pieces"
        )


def join(pieces: list[bytes], allocate: Allocate) -> Bytes:
    body = allocate(sum(map(len, pieces)))
    end = len(body)
    while pieces:
        piece = pieces.pop()
        body.data[end - len(piece) : end] = piece
        end -= len(piece)
    return body


def inflate(body: Bytes, coding: bytes, limit: int, allocate: Allocate) -> Generator[int, None, Bytes]:
    """Yields the size of each piece before it is inflated: a small body can hold gigabytes."""
    if coding not in _WINDOWS:
        raise MediaTypeError(f"Content-Encoding is {show(coding.decode('latin-1'))}; expected gzip or deflate")
    inflater = zlib.decompressobj(_WINDOWS[coding])
    pieces: list[bytes] = []
    position = size = 0
    allowance = room = 0
    while not inflater.eof:
        if not room:
            allowance = room = min(max(2 * allowance, JOIN_BYTES), _INFLATE_BYTES)
            yield 2 * room
        fed = inflater.unconsumed_tail or body.data[position : position + JOIN_BYTES]
        position += 0 if inflater.unconsumed_tail else len(fed)
        try:
            pieces.append(inflater.decompress(fed, room))
        except zlib.error as error:
            raise MalformedError(f"the body is not {coding.decode()} data: {error}") from None
        if not (fed or pieces[-1] or inflater.eof):
            raise MalformedError(f"the {coding.decode()} body is cut off")
        size, room = size + len(pieces[-1]), room - len(pieces[-1])
        require_within(size, limit)
    if inflater.unused_data or position < len(body):
        raise MalformedError(f"found more bytes after the end of the {coding.decode()} data")
    return join(pieces, allocate)


def asked_coding(accept_encoding: bytes | None) -> bytes | None:
    """Compression is slower than most networks, so only a caller that names one coding alone gets it."""
    return accept_encoding if accept_encoding in (b"gzip", b"deflate") else None


def deflate(reply: Reply, coding: bytes) -> Reply:
    deflater = zlib.compressobj(1, wbits=_WINDOWS[coding])
    parts: list[Part] = [*map(deflater.compress, reply.parts), deflater.flush()]
    return Reply([*reply.headers, (b"content-encoding", coding)], parts)


def error_reply(error: QuantwireError) -> Reply:
    headers = [(b"content-type", JSON.encode())]
    if error.status == 503:
        headers.append((b"retry-after", b"1"))
    elif error.status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    return Reply(headers, [json.dumps({"error": str(error), "code": error.code}).encode()])


async def respond(scope: Scope, send: Send, status: int, reply: Reply, request_id: bytes) -> int:
    """Returns the size of the body, once all but its last few kilobytes have left this process."""
    size = sum(map(len, reply.parts))
    headers: Headers = [*reply.headers, (b"content-length", b"%d" % size), (b"x-request-id", request_id)]
    at_once = (scope.get("extensions") or {}).get(SHORT_REPLY)
    if at_once and status == 200 and size <= JOIN_BYTES and at_once(headers, reply.parts):
        return size
    await send({"type": "http.response.start", "status": status, "headers": headers})
    pending = reply.parts
    if at_once and size > JOIN_BYTES:  # Our connection takes views; ASGI at large, such as Ray's, wants bytes.
        pending, waiting = [], 0
        for part in reply.parts:
            if waiting and waiting + len(part) > JOIN_BYTES:
                await send({"type": "http.response.body", "body": b"".join(pending), "more_body": True})
                pending, waiting = [], 0
            if len(part) > JOIN_BYTES:
                await send({"type": "http.response.body", "body": part, "more_body": True})
            else:
                pending.append(part)
                waiting += len(part)
    # The server makes each send wait until the one before it has drained.
    await send({"type": "http.response.body", "body": b"".join(pending)})
    return size
