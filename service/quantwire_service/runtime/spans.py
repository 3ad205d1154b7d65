"""A span for each call, with a child for each of its stages. It needs the extra `tracing`."""

import logging
import os
import threading
import time
from collections.abc import Mapping
from importlib.metadata import entry_points

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.util.types import AttributeValue

from quantwire_protocol import VERSION
from quantwire_protocol.errors import show

_FLUSH_SECONDS = 3


def _provider(exporters: list[str]) -> TracerProvider:
    """The SDK reads its other variables by itself."""
    ours = Resource.create({SERVICE_NAME: "quantwire", SERVICE_VERSION: VERSION})
    provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()))
    protocol = os.getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.getenv("OTEL_EXPORTER_OTLP_PROTOCOL")
    installed = entry_points(group="opentelemetry_traces_exporter")
    for name in exporters:
        if (
            name := f"otlp_proto_{'grpc' if protocol == 'grpc' else 'http'}" if name == "otlp" else name
        ) in installed.names:
            provider.add_span_processor(BatchSpanProcessor(installed[name].load()()))
        else:
            logging.getLogger("quantwire").warning("no traces go to the exporter %s: it is not installed", show(name))
    return provider


class CallSpan:
    def __init__(self, tracer: trace.Tracer, name: str, headers: Mapping[bytes, bytes], seconds_ago: float) -> None:
        parent = propagate.extract({key.decode("latin-1"): value.decode("latin-1") for key, value in headers.items()})
        self._tracer, self._since = tracer, time.time_ns() - int(seconds_ago * 1e9)
        self._span = tracer.start_span(name, parent, trace.SpanKind.SERVER, start_time=self._since)
        self._stage = "receive"

    @property
    def trace_id(self) -> str:
        return trace.format_trace_id(self._span.get_span_context().trace_id)

    def begin(self, stage: str) -> None:
        """It ends the one before."""
        now, context = time.time_ns(), trace.set_span_in_context(self._span)
        self._tracer.start_span(self._stage, context, start_time=self._since).end(now)
        self._stage, self._since = stage, now

    def end(self, attributes: Mapping[str, AttributeValue], *, has_failed: bool) -> None:
        self.begin("")
        self._span.set_attributes(attributes)
        if has_failed:
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


class Tracing:
    def __init__(self, exporters: list[str] | None) -> None:
        """Given None, it uses the provider that the process already has."""
        self._provider = trace.get_tracer_provider() if exporters is None else _provider(exporters)
        self._tracer = self._provider.get_tracer("quantwire", VERSION)

    def begin(self, name: str, headers: Mapping[bytes, bytes], seconds_ago: float) -> CallSpan:
        return CallSpan(self._tracer, name, headers, seconds_ago)

    def flush(self) -> None:
        if isinstance(self._provider, TracerProvider):
            # The SDK ignores a flush's own time limit, and a collector that is down must not hold up the exit.
            flushing = threading.Thread(target=self._provider.force_flush, daemon=True)
            flushing.start()
            flushing.join(_FLUSH_SECONDS)
