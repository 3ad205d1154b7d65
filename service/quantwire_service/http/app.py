"""The ASGI app: serves the two data routes itself, and hands the rest to FastAPI.

FastAPI's router and request objects would more than double the cost of a small call.
"""

import itertools
import logging
import re
import secrets
from collections.abc import Callable

from starlette.types import Message, Receive, Scope, Send

from quantwire_kernels.engine.catalog import unknown_op
from quantwire_protocol.codecs import binary, json_text, kserve
from quantwire_protocol.codecs.arrow import codec as arrow
from quantwire_protocol.codecs.base import ARROW_FILE, ARROW_STREAM, BINARY, JSON, Decoding, Reply, Request
from quantwire_protocol.codecs.windows import NO_REGIONS
from quantwire_protocol.errors import ArgumentError, AuthError, MediaTypeError, QuantwireError, show
from quantwire_service.http import compression
from quantwire_service.http.auth import PUBLIC_PATHS, Keys
from quantwire_service.http.body import BodyReader
from quantwire_service.http.reply import error_reply, respond
from quantwire_service.http.routes import make_api
from quantwire_service.http.shared_memory_routes import CALLER
from quantwire_service.runtime.dispatch import INLINE_ITEMS, dispatch, dispatch_batch
from quantwire_service.runtime.service import Service
from quantwire_service.runtime.visit import INLINE_BYTES, Visit

log = logging.getLogger("quantwire")

SLOW_CALL_SECONDS = 1.0
_CALL_LINE = "id=%s op=%r status=200 in=%d out=%d queue=%.6f compute=%.6f"
_OPS_PREFIX = "/v1/ops/"
_INFER = re.compile(r"/v2/models/([^/]+)(?:/versions/1)?/infer")
_REQUEST_ID = re.compile(rb"[\w.:=/+-]{1,128}")

_Decoder = Callable[[Request], Decoding]
_Headers = dict[bytes, bytes]
_DECODERS: dict[bytes, _Decoder] = {
    BINARY.encode(): binary.decode,
    ARROW_STREAM.encode(): arrow.decode,
    ARROW_FILE.encode(): arrow.decode,
    # What curl, browsers and bare sockets send JSON as.
    **dict.fromkeys((JSON.encode(), b"application/x-www-form-urlencoded", b"text/plain", b""), json_text.decode),
}


def _decoder(content_type: bytes, query: bytes) -> _Decoder:
    decode = _DECODERS.get(content_type) or _DECODERS.get(content_type.partition(b";")[0].strip().lower())
    if decode is None:
        raise MediaTypeError(
            f"Content-Type is {show(content_type.decode('latin-1'))}; "
            f"expected {JSON}, {BINARY}, {ARROW_STREAM} or {ARROW_FILE}"
        )
    if query and decode is not arrow.decode:
        raise ArgumentError("only Arrow calls take arguments in the query string; put them in the body")
    return decode


class App:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._api = make_api(service)
        self._keys = Keys(service.settings.api_key)
        self._bodies = BodyReader(service.settings.max_body_bytes, lambda size: service.engine.backend.allocate(size))
        self._id_format = secrets.token_hex(4).encode() + b"-%x"
        self._ids = itertools.count()

    async def _answer(
        self, visit: Visit, op: str, is_kserve: bool, scope: Scope, receive: Receive, headers: _Headers
    ) -> Reply:
        """One request, from its headers to its reply."""
        service, query = self._service, scope["query_string"]
        caller = self._keys.authorize(headers)
        if op not in service.metrics.by_op:
            raise unknown_op(op, service.pipelines)
        service.require_ready()
        decode = kserve.decode if is_kserve else _decoder(headers.get(b"content-type", b""), query)
        body = await self._bodies.read(visit, scope, receive, headers)
        regions = service.shared_memory.of(caller) if service.shared_memory else NO_REGIONS
        exchange = await visit.decode(decode(Request(op, body, headers, query, regions)))
        if is_kserve:
            exchange = compression.as_asked(exchange, headers.get(b"accept-encoding"))
        run = dispatch_batch if exchange.call.is_batch else dispatch
        results, encoding_bytes = await run(service, visit, exchange.call, exchange)
        if encoding_bytes * exchange.effort > INLINE_BYTES or len(results) > INLINE_ITEMS:
            return await visit.offload(exchange.encode, results)
        return exchange.encode(results)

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

        service, op = self._service, infer[1] if infer else path[len(_OPS_PREFIX) :]
        metrics = service.metrics.by_op.get(op, service.metrics.unknown)
        metrics.count_call()
        visit = Visit(service.budget, service.helpers)
        try:
            try:
                status, reply = 200, await self._answer(visit, op, not is_v1, scope, receive, headers)
            except Exception as failure:
                code, status, reply = self._refusal(failure, op, request_id)
                metrics.count_error(code)
                status = 400 if infer and status == ArgumentError.status else status
            sent = await respond(scope, send, status, reply, request_id)
        finally:
            visit.end()
        if status == 200:
            metrics.record(visit.received, sent, visit.queued, visit.computed)
            level = logging.INFO if visit.queued + visit.computed > SLOW_CALL_SECONDS else logging.DEBUG
            if log.isEnabledFor(level):
                log.log(level, _CALL_LINE, request_id.decode(), op, visit.received, sent, visit.queued, visit.computed)
        return None

    async def _delegate(self, scope: Scope, receive: Receive, send: Send, headers: _Headers, request_id: bytes) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            await send(message)

        try:
            if scope["path"] not in PUBLIC_PATHS:
                scope[CALLER] = self._keys.authorize(headers)
        except AuthError as error:
            await respond(scope, send, error.status, error_reply(error), request_id)
        else:
            await self._api(scope, receive, send_with_id)

    def _refusal(self, failure: Exception, op: str, request_id: bytes) -> tuple[str, int, Reply]:
        """Logs a failure. Returns the code, the status and the reply that the caller gets."""
        place = f"id={request_id.decode()} op={show(op)}"
        error: QuantwireError | None
        if isinstance(failure, QuantwireError):
            log.info("%s status=%d code=%s error=%r", place, failure.status, failure.code, str(failure))
            error = failure
        elif error := self._service.diagnose(failure):
            log.warning("%s status=%d code=%s error=%r", place, error.status, error.code, str(failure))
        else:
            log.error("%s status=500 code=internal", place, exc_info=failure)
            error = QuantwireError(f"internal error; the server's log has it under id={request_id.decode()}")
        # Tracebacks hold the call's buffers, in cycles that only a later collection would break.
        failure.__traceback__ = failure.__context__ = None
        return error.code, error.status, error_reply(error)
