"""The ASGI app: checks the key, serves the two data routes itself, and hands the rest to FastAPI.

FastAPI's router and request objects would more than double the cost of a small call.
"""

import hashlib
import hmac
import itertools
import logging
import re
import secrets
from collections.abc import Callable

from starlette.types import Message, Receive, Scope, Send

from quantwire_protocol import codecs
from quantwire_protocol.codecs import Decoding, Request, binary, inference, text
from quantwire_protocol.codecs.arrow import table
from quantwire_protocol.errors import ArgumentError, AuthError, MediaTypeError, QuantwireError, UnavailableError, show
from quantwire_service import wire
from quantwire_service.calls import Handling
from quantwire_service.routes import make_api, unknown_op
from quantwire_service.state import State
from quantwire_service.worker import is_out_of_memory

log = logging.getLogger("quantwire")

SLOW_CALL_SECONDS = 1.0
_OPS_PREFIX = "/v1/ops/"
_INFER = re.compile(r"/v2/models/([^/]+)(?:/versions/1)?/infer")
_PUBLIC = {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/openapi.json", "/docs"}
_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")
_DECODERS: dict[bytes, Callable[[Request], Decoding]] = {
    codecs.BINARY.encode(): binary.decode,
    codecs.ARROW_STREAM.encode(): table.decode,
    codecs.ARROW_FILE.encode(): table.decode,
    # What curl, browsers and bare sockets send JSON as.
    **dict.fromkeys((codecs.JSON.encode(), b"application/x-www-form-urlencoded", b"text/plain", b""), text.decode),
}


def _decoder(content_type: bytes, query: bytes) -> Callable[[Request], Decoding]:
    decode = _DECODERS.get(content_type) or _DECODERS.get(content_type.partition(b";")[0].strip().lower())
    if decode is None:
        raise MediaTypeError(
            f"Content-Type is {show(content_type.decode('latin-1'))}; expected {codecs.JSON}, {codecs.BINARY}, "
            f"{codecs.ARROW_STREAM} or {codecs.ARROW_FILE}"
        )
    if query and decode is not table.decode:
        raise ArgumentError("only Arrow calls take arguments in the query string; put them in the body")
    return decode


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


class App:
    def __init__(self, state: State) -> None:
        self.state = state
        self._api = make_api(state)
        # Digests, so that the time taken shows nothing of a key's length either.
        self._keys = [_digest(key.get_secret_value().encode()) for key in state.settings.api_key]
        self._id_format = secrets.token_hex(4).encode() + b"-%x"
        self._ids = itertools.count()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._api(scope, receive, send)
        path, headers = scope["path"], dict(scope["headers"])
        request_id = headers.get(b"x-request-id")
        if request_id is None or not _REQUEST_ID.fullmatch(request_id):
            request_id = self._id_format % next(self._ids)
        is_v1 = path.startswith(_OPS_PREFIX)
        infer = None if is_v1 else _INFER.fullmatch(path)
        if scope["method"] != "POST" or not (is_v1 or infer):
            return await self._delegate(scope, receive, send, headers, request_id)

        state = self.state
        op = infer[1] if infer else path[len(_OPS_PREFIX) :]
        metrics = state.metrics.by_op.get(op, state.metrics.unknown)
        metrics.calls += 1
        handling = Handling(state, receive)
        try:
            try:
                if self._keys:
                    self._authorize(headers)
                if metrics is state.metrics.unknown:
                    raise unknown_op(state, op)
                if state.phase != "ready":
                    raise state.unavailable()
                query = scope["query_string"]
                decode = inference.decode if infer else _decoder(headers.get(b"content-type", b""), query)
                compress = wire.asked_coding(headers.get(b"accept-encoding")) if infer else None
                status, reply = 200, await handling.answer(decode, op, headers, query, compress)
            except Exception as failure:
                error = _public_error(failure, op, request_id)
                metrics.errors[error.code] += 1
                status, reply = (400 if infer and error.status == 422 else error.status, wire.error_reply(error))
                # The traceback holds the call's buffers, in a cycle that only a later collection would break.
                failure.__traceback__ = None
            sent = await wire.respond(send, status, reply, request_id)
        finally:
            handling.ticket.release()
        metrics.received += handling.received
        if status == 200:
            metrics.sent += sent
            metrics.time(handling.queued, handling.computed)
            level = logging.INFO if handling.queued + handling.computed > SLOW_CALL_SECONDS else logging.DEBUG
            if log.isEnabledFor(level):
                figures = handling.received, sent, handling.queued, handling.computed
                log.log(
                    level,
                    "id=%s op=%r status=200 in=%d out=%d queue=%.6f compute=%.6f",
                    request_id.decode(),
                    op,
                    *figures,
                )
        return None

    async def _delegate(
        self, scope: Scope, receive: Receive, send: Send, headers: dict[bytes, bytes], request_id: bytes
    ) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            await send(message)

        try:
            if self._keys and scope["path"] not in _PUBLIC:
                self._authorize(headers)
        except AuthError as error:
            await wire.respond(send, error.status, wire.error_reply(error), request_id)
        else:
            await self._api(scope, receive, send_with_id)

    def _authorize(self, headers: dict[bytes, bytes]) -> None:
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        digest = _digest(key.strip())
        if not sum(hmac.compare_digest(digest, known) for known in self._keys) or scheme.lower() != b"bearer":
            raise AuthError("the API key is missing or wrong; send it as Authorization: Bearer KEY")


def _public_error(failure: Exception, op: str, request_id: bytes) -> QuantwireError:
    """Logs a failure, and returns what the caller is told of it."""
    place = f"id={request_id.decode()} op={show(op)}"
    if isinstance(failure, QuantwireError):
        log.info("%s status=%d code=%s error=%r", place, failure.status, failure.code, str(failure))
        return failure
    if is_out_of_memory(failure):
        log.warning("%s status=503 code=unavailable error=%r", place, str(failure))
        return UnavailableError("the device ran out of memory for this call; try again, or send smaller pieces")
    log.error("%s status=500 code=internal", place, exc_info=failure)
    return QuantwireError(f"internal error; the server's log has it under id={request_id.decode()}")
