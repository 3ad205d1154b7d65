"""Whether OpenTelemetry is asked for. Unless it is, none of it is imported."""

import logging
import os
import sys
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from quantwire_protocol.errors import show

if TYPE_CHECKING:
    from quantwire_service.runtime.spans import Tracing

log = logging.getLogger("quantwire")

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def _has_provider() -> bool:
    """As under `opentelemetry-instrument`."""
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def drop_missing_propagators() -> None:
    """Importing FastAPI fails if OTEL_PROPAGATORS names one that is not installed."""
    if names := [name for name in map(str.strip, os.getenv("OTEL_PROPAGATORS", "").split(",")) if name]:
        known = {*entry_points(group="opentelemetry_propagator").names, "none"}
        if missing := [name for name in names if name not in known]:
            log.warning("OTEL_PROPAGATORS names %s, which are not installed", show(missing))
            os.environ["OTEL_PROPAGATORS"] = ",".join(name for name in names if name in known) or "tracecontext"


def start_tracing() -> "Tracing | None":
    names = os.getenv("OTEL_TRACES_EXPORTER") or ("otlp" if any(map(os.getenv, _ENDPOINTS)) else "none")
    exporters = [name for name in map(str.strip, names.lower().split(",")) if name != "none"]
    if os.getenv("OTEL_SDK_DISABLED", "").strip().lower() == "true" or not (exporters or _has_provider()):
        return None
    try:
        from quantwire_service.runtime.spans import Tracing

        return Tracing(None if _has_provider() else exporters)
    except (ImportError, ValueError) as error:
        # A cluster may set these variables for every container, so this is no reason not to serve.
        log.warning("OTEL_* asks for traces, but they need the extra quantwire[tracing] and valid settings: %s", error)
        return None
