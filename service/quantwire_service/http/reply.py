"""Sends a reply over plain ASGI."""

import json

from starlette.types import Scope, Send

from quantwire_protocol.codecs.base import JSON, Headers, Reply
from quantwire_protocol.errors import QuantwireError
from quantwire_service.http.uvicorn_protocol import HAS_HUNG_UP, PROGRESS_STEPS, SHORT_REPLY

JOIN_BYTES = 64 << 10
"""Up to here a copy costs less than another write."""
_ENCRYPTED_BYTES = 256 << 10


def error_reply(error: QuantwireError) -> Reply:
    headers = [(b"content-type", JSON.encode())]
    if error.status == 503:
        headers.append((b"retry-after", b"1"))
    elif error.status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    return Reply(headers, [json.dumps({"error": str(error), "code": error.code}).encode()])


async def respond(scope: Scope, send: Send, status: int, reply: Reply, request_id: bytes) -> int | None:
    """Returns the size of the body, once all but its last few kilobytes have left this process.

    Returns None if the caller has gone before that.
    """
    size = sum(map(len, reply.parts))
    headers: Headers = [*reply.headers, (b"content-length", b"%d" % size), (b"x-request-id", request_id)]
    at_once = (scope.get("extensions") or {}).get(SHORT_REPLY)
    if at_once and status == 200 and size <= JOIN_BYTES and at_once(headers, reply.parts):
        return size
    await send({"type": "http.response.start", "status": status, "headers": headers})
    pending = reply.parts
    if at_once and size > JOIN_BYTES:  # Our connection takes views; ASGI at large, such as Ray's, wants bytes.
        pending, waiting = [], 0
        # TLS copies all that it is given, outside the budget, so it gets only what the socket will soon take.
        step = max(_ENCRYPTED_BYTES, size // PROGRESS_STEPS) if scope["scheme"] == "https" else size
        for part in reply.parts:
            if waiting and waiting + len(part) > JOIN_BYTES:
                await send({"type": "http.response.body", "body": b"".join(pending), "more_body": True})
                pending, waiting = [], 0
            if len(part) > JOIN_BYTES:
                for start in range(0, len(part), step):
                    body = memoryview(part)[start : start + step]
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            else:
                pending.append(part)
                waiting += len(part)
    # The server makes each send wait until the one before it has drained.
    await send({"type": "http.response.body", "body": b"".join(pending)})
    return None if at_once and scope["extensions"][HAS_HUNG_UP]() else size
