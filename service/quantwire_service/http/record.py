"""What is told of one call: its metrics, its log line and its span."""

import logging
import re
from collections.abc import Mapping
from time import perf_counter

from quantwire_protocol.errors import QuantwireError, show
from quantwire_protocol.ops import OPS
from quantwire_service.runtime.metrics import UNKNOWN
from quantwire_service.runtime.service import Service
from quantwire_service.runtime.visit import Visit

log = logging.getLogger("quantwire")

SLOW_CALL_SECONDS = 1.0
_TRACE_PARENT = re.compile(rb"[0-9a-f]{2}-([0-9a-f]{32})-")


class CallRecord:
    __slots__ = ("_began", "_code", "_headers", "_op", "_request_id", "_row", "caller", "is_known", "span")

    def __init__(
        self, service: Service, op: str, route: str, headers: Mapping[bytes, bytes], request_id: bytes, began: float
    ) -> None:
        configuration, tracing = service.configuration, service.tracing
        self._op, self._headers, self._request_id, self._began, self._code = op, headers, request_id, began, ""
        self.caller = caller = configuration.keys.find(headers.get(b"authorization", b""))
        self.is_known = op in OPS or op in configuration.pipelines
        label = op if self.is_known else UNKNOWN
        self._row = service.metrics.row(label, caller.name if caller else "")
        self._row.count_call()
        self.span = tracing and tracing.begin(f"POST {route.format(label)}", headers, perf_counter() - began)

    def _place(self, status: int) -> str:
        """What starts a line."""
        place = f"id={self._request_id.decode()} op={show(self._op)} status={status}"
        return place + (f" code={self._code}" if self._code else "")

    def _who(self) -> str:
        parent = _TRACE_PARENT.match(self._headers.get(b"traceparent", b""))
        trace_id = self.span.trace_id if self.span else parent and parent[1].decode()
        known = {"caller": self.caller and self.caller.name, "trace_id": trace_id}
        return "".join(f" {name}={value}" for name, value in known.items() if value)

    def refusal(self, failure: Exception, service: Service) -> QuantwireError:
        """Logs a failure, and returns what the caller is told."""
        error = failure if isinstance(failure, QuantwireError) else service.diagnose(failure)
        told = error or QuantwireError(f"internal error; the server's log has it under id={self._request_id.decode()}")
        self._code = told.code
        self._row.count_error(told.code)
        line = f"{self._place(told.status)}{self._who()} seconds={perf_counter() - self._began:.6f}"
        if error:
            log.log(logging.INFO if error is failure else logging.WARNING, "%s error=%r", line, str(failure))
        else:
            log.error("%s", line, exc_info=failure)
        # Tracebacks hold the call's buffers, in cycles that only a later collection would break.
        failure.__traceback__ = failure.__context__ = None
        return told

    def end(self, status: int, visit: Visit, sent: int) -> None:
        self._row.record_whole(seconds := perf_counter() - self._began)
        if status == 200:
            self._row.record_answer(visit.received, sent, visit.queued, visit.computed)
            if log.isEnabledFor(level := logging.INFO if seconds > SLOW_CALL_SECONDS else logging.DEBUG):
                measures = f"in={visit.received} out={sent} queue={visit.queued:.6f} compute={visit.computed:.6f}"
                log.log(level, "%s %s seconds=%.6f%s", self._place(status), measures, seconds, self._who())
        if self.span:
            attributes: dict[str, str | int | float] = {
                "http.request.method": "POST",
                "http.response.status_code": status,
                "http.request.body.size": visit.received,
                "http.response.body.size": sent,
                "quantwire.op": self._op if self.is_known else UNKNOWN,
                "quantwire.request_id": self._request_id.decode(),
                "quantwire.queue_seconds": visit.queued,
                "quantwire.compute_seconds": visit.computed,
            }
            named = {"quantwire.caller": self.caller and self.caller.name, "error.type": self._code}
            self.span.end(attributes | {key: each for key, each in named.items() if each}, has_failed=status >= 500)
