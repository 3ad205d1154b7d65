"""The ASGI app: serves the two data routes itself, and hands the rest to FastAPI.

FastAPI's router and request objects would more than double the cost of a small call.
"""

import itertools
import re
import secrets
from collections.abc import Callable
from time import perf_counter

from starlette.types import Message, Receive, Scope, Send

from quantwire_kernels.engine.catalog import unknown_op
from quantwire_protocol.codecs import binary, json_text, kserve
from quantwire_protocol.codecs.arrow import codec as arrow
from quantwire_protocol.codecs.base import ARROW_FILE, ARROW_STREAM, BINARY, JSON, Decoding, Reply, Request
from quantwire_protocol.codecs.windows import NO_REGIONS
from quantwire_protocol.errors import ArgumentError, AuthError, MediaTypeError, show
from quantwire_service.http import compression, docs_page
from quantwire_service.http.body import BodyReader
from quantwire_service.http.record import CallRecord
from quantwire_service.http.reply import error_reply, respond
from quantwire_service.http.routes import make_api
from quantwire_service.http.shared_memory_routes import CALLER
from quantwire_service.http.uvicorn_protocol import FIRST_BYTE
from quantwire_service.runtime.dispatch import INLINE_ITEMS, dispatch, dispatch_batch
from quantwire_service.runtime.keys import unauthorized
from quantwire_service.runtime.service import Service
from quantwire_service.runtime.visit import INLINE_BYTES, HungUpError, Visit

_PUBLIC_PATHS = {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready", "/openapi.json", *docs_page.PATHS}
_OPS_ROUTE, _INFER_ROUTE = "/v1/ops/{}", "/v2/models/{}/infer"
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
        self._bodies = BodyReader(service.settings.max_body_bytes, lambda size: service.engine.backend.allocate(size))
        self._id_format = secrets.token_hex(4).encode() + b"-%x"
        self._ids = itertools.count()

    async def _answer(
        self,
        visit: Visit,
        record: CallRecord,
        op: str,
        is_kserve: bool,
        scope: Scope,
        receive: Receive,
        headers: _Headers,
    ) -> Reply:
        """One request, from its headers to its reply."""
        service, query = self._service, scope["query_string"]
        if (caller := record.caller) is None:
            raise unauthorized()
        if not record.is_known:
            raise unknown_op(op, service.configuration.pipelines)
        service.require_ready()
        engine = service.engine
        decode = kserve.decode if is_kserve else _decoder(headers.get(b"content-type", b""), query)
        body = await self._bodies.read(visit, scope, receive, headers)
        if record.span:
            record.span.begin("run")
        regions = service.shared_memory.of(caller.digest) if service.shared_memory else NO_REGIONS
        exchange = await visit.decode(decode(Request(op, body, headers, query, regions)))
        if is_kserve:
            exchange = compression.as_asked(exchange, headers.get(b"accept-encoding"))
        run = dispatch_batch if exchange.call.is_batch else dispatch
        results, encoding_bytes = await run(service, engine, visit, exchange.call, exchange)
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
        began = (scope.get("extensions") or {}).get(FIRST_BYTE) or perf_counter()
        record = CallRecord(service, op, _INFER_ROUTE if infer else _OPS_ROUTE, headers, request_id, began)
        visit, status, sent = Visit(service.budget, service.helpers), HungUpError.status, 0
        try:
            try:
                status, reply = 200, await self._answer(visit, record, op, not is_v1, scope, receive, headers)
            except Exception as failure:
                error = record.refusal(failure, service)
                status, reply = (
                    400 if infer and error.status == ArgumentError.status else error.status,
                    error_reply(error),
                )
            if record.span:
                record.span.begin("send")
            sent = await respond(scope, send, status, reply, request_id) or 0
            if status == 200 and not sent:
                status = record.refusal(HungUpError("the caller hung up before it had its reply"), service).status
        finally:
            visit.end()
            record.end(status, visit, sent)
        return None

    async def _delegate(self, scope: Scope, receive: Receive, send: Send, headers: _Headers, request_id: bytes) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
            await send(message)

        caller = self._service.configuration.keys.find(headers.get(b"authorization", b""))
        if caller is None and scope["path"] not in _PUBLIC_PATHS:
            await respond(scope, send, AuthError.status, error_reply(unauthorized()), request_id)
        else:
            await self._api({**scope, CALLER: caller}, receive, send_with_id)
