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
from quantwire_protocol.codecs import Decoding, Reply, Request, binary, json_text, kserve
from quantwire_protocol.codecs.arrow import table
from quantwire_protocol.errors import ArgumentError, AuthError, MediaTypeError, QuantwireError, UnavailableError, show
from quantwire_service.http import reply as wire
from quantwire_service.http.body import Intake
from quantwire_service.http.routes import make_api, unknown_op
from quantwire_service.runtime.dispatch import answer
from quantwire_service.runtime.service import State
from quantwire_service.runtime.worker import is_out_of_memory

log = logging.getLogger("quantwire")

SLOW_CALL_SECONDS = 1.0
_CALL_LINE = "id=%s op=%r status=200 in=%d out=%d queue=%.6f compute=%.6f"
_OPS_PREFIX = "/v1/ops/"
_INFER = re.compile(r"/v2/models/([^/]+)(?:/versions/1)?/infer")
_PUBLIC = {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/openapi.json", "/docs"}
_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")
_DECODERS: dict[bytes, Callable[[Request], Decoding]] = {
    codecs.BINARY.encode(): binary.decode,
    codecs.ARROW_STREAM.encode(): table.decode,
    codecs.ARROW_FILE.encode(): table.decode,
    # What curl, browsers and bare sockets send JSON as.
    **dict.fromkeys((codecs.JSON.encode(), b"application/x-www-form-urlencoded", b"text/plain", b""), json_text.decode),
}


def _decoder(content_type: bytes, scope: Scope) -> Callable[[Request], Decoding]:
    decode = _DECODERS.get(content_type) or _DECODERS.get(content_type.partition(b";")[0].strip().lower())
    if decode is None:
        raise MediaTypeError(
            f"Content-Type is {show(content_type.decode('latin-1'))}; expected {codecs.JSON}, {codecs.BINARY}, "
            f"{codecs.ARROW_STREAM} or {codecs.ARROW_FILE}"
        )
    if scope["query_string"] and decode is not table.decode:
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
        intake = Intake(state, scope, receive)
        try:
            try:
                if self._keys:
                    self._authorize(headers)
                if metrics is state.metrics.unknown:
                    raise unknown_op(state, op)
                state.require_ready()
                decode = kserve.decode if infer else _decoder(headers.get(b"content-type", b""), scope)
                compress = wire.asked_coding(headers.get(b"accept-encoding")) if infer else None
                status, (reply, computed) = 200, await answer(intake, decode, op, headers, compress)
            except Exception as failure:
                code, status, reply = _refusal(failure, op, request_id)
                metrics.errors[code] += 1
                status = 400 if infer and status == 422 else status
            sent = await wire.respond(scope, send, status, reply, request_id)
        finally:
            intake.ticket.release()
        if status == 200:
            metrics.record(intake.received, sent, intake.queued, computed)
            level = logging.INFO if intake.queued + computed > SLOW_CALL_SECONDS else logging.DEBUG
            if log.isEnabledFor(level):
                log.log(level, _CALL_LINE, request_id.decode(), op, intake.received, sent, intake.queued, computed)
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
            await wire.respond(scope, send, error.status, wire.error_reply(error), request_id)
        else:
            await self._api(scope, receive, send_with_id)

    def _authorize(self, headers: dict[bytes, bytes]) -> None:
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        digest = _digest(key.strip())
        if not sum(hmac.compare_digest(digest, known) for known in self._keys) or scheme.lower() != b"bearer":
            raise AuthError("the API key is missing or wrong; send it as Authorization: Bearer KEY")


def _refusal(failure: Exception, op: str, request_id: bytes) -> tuple[str, int, Reply]:
    """Logs a failure. Returns the code, the status and the reply that the caller gets."""
    place = f"id={request_id.decode()} op={show(op)}"
    if isinstance(failure, QuantwireError):
        log.info("%s status=%d code=%s error=%r", place, failure.status, failure.code, str(failure))
        error = failure
    elif is_out_of_memory(failure):
        log.warning("%s status=503 code=unavailable error=%r", place, str(failure))
        error = UnavailableError("the device ran out of memory for this call; try again, or send smaller pieces")
    else:
        log.error("%s status=500 code=internal", place, exc_info=failure)
        error = QuantwireError(f"internal error; the server's log has it under id={request_id.decode()}")
    # Tracebacks hold the call's buffers, in cycles that only a later collection would break.
    failure.__traceback__ = failure.__context__ = None
    return error.code, error.status, wire.error_reply(error)
