"""Whether OpenTelemetry is asked for. Unless it is, none of it is imported."""

import logging
import os
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from quantwire_service.runtime.spans import Tracing

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def _has_provider() -> bool:
    """As under `opentelemetry-instrument`."""
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def start_tracing() -> "Tracing | None":
    names = os.getenv("OTEL_TRACES_EXPORTER") or ("otlp" if any(map(os.getenv, _ENDPOINTS)) else "none")
    exporters = [name for name in map(str.strip, names.lower().split(",")) if name != "none"]
    if os.getenv("OTEL_SDK_DISABLED", "").strip().lower() == "true" or not (exporters or _has_provider()):
        return None
    # A cluster may set these variables for every container, so this is no reason not to serve.
    if not (find_spec("opentelemetry") and find_spec("opentelemetry.sdk")):
        logging.getLogger("quantwire").warning("OTEL_* asks for traces, which need the extra quantwire[tracing]")
        return None
    from quantwire_service.runtime.spans import Tracing

    return Tracing(None if _has_provider() else exporters)
