"""Whole-call latency, traces, and the alerts and the dashboard."""

import asyncio
import json
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import numpy as np
import pytest
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind

from quantwire_service.http.app import App
from quantwire_service.runtime.configuration import Configuration
from quantwire_service.runtime.service import Service
from quantwire_service.runtime.tracing import start_tracing
from quantwire_service.settings import Settings
from tests.server.test_limits import read_reply
from tests.support.bodies import binary_body, http_head
from tests.support.server import ROOT, running_server, wait_until

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACED = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
MONITORING = ROOT / "deploy" / "monitoring"


def test_a_slow_upload_counts_from_its_first_byte_and_is_logged(server):
    series = 'quantwire_call_seconds_sum{op="l2_normalize"}'
    before, request = server.metric(series), http_head("/v1/ops/l2_normalize", 10, TRACED) + b'{"x": [1]}'
    with server.connect() as connection:
        for piece in (request[:9], request[9:-3]):
            connection.sendall(piece)
            time.sleep(0.7)
        connection.sendall(request[-3:])
        assert read_reply(connection)[0] == 200
    wait_until(lambda: re.search(rf"op='l2_normalize' status=200 .* seconds=[1-9].* trace_id={TRACE}", server.log))
    assert server.metric(series) - before > 1


def test_a_reply_that_its_caller_leaves_is_not_counted_as_sent(server):
    series = 'quantwire_errors_total{code="hung_up",op="rms_norm"}', 'quantwire_sent_bytes_total{op="rms_norm"}'
    (errors, sent), body = map(server.metric, series), binary_body(np.ones((2048, 4096), np.float32))
    with server.connect() as connection:
        connection.sendall(http_head("/v1/ops/rms_norm", len(body)) + body)
        assert connection.recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: server.metric(series[0]) == errors + 1)
    assert server.metric(series[1]) == sent


def test_settings_that_tracing_cannot_follow_do_not_stop_the_server():
    with running_server(OTEL_TRACES_EXPORTER="console", OTEL_PROPAGATORS="tracecontext,absent") as server:
        assert "absent" in server.log and server.http.post("/v1/ops/scale", json={"x": [1], "stacks": []}).json()["y"]


def test_a_span_reaches_an_exporter_in_memory_with_its_parent(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", lambda: provider)
    monkeypatch.setattr("gc.freeze", lambda: None)
    service = Service(settings := Settings(device="cpu"), Configuration.read(settings))
    service.warm()

    async def call():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(App(service)), base_url="http://here") as client:
            await client.get("/healthz")
            return await client.post("/v1/ops/scale", json={"x": [1]}, headers=TRACED)

    reply, (*stages, whole) = asyncio.run(call()), exporter.get_finished_spans()
    assert (whole.name, whole.kind) == ("POST /v1/ops/scale", SpanKind.SERVER)
    assert (whole.context.trace_id, whole.parent.span_id) == (int(TRACE, 16), int(PARENT, 16))
    assert whole.attributes["quantwire.request_id"] == reply.headers["x-request-id"]
    assert [(each.name, each.parent.span_id) for each in stages] == [
        (name, whole.context.span_id) for name in ("receive", "run", "send")
    ]


def test_the_standard_variables_send_spans_to_a_collector_by_the_exit():
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            received.extend(
                ExportTraceServiceRequest.FromString(
                    self.rfile.read(int(self.headers["Content-Length"]))
                ).resource_spans
            )
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        variables = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
            "OTEL_SERVICE_NAME": "mine",
        }
        with running_server(**variables, OTEL_BSP_SCHEDULE_DELAY="600000") as server:
            server.http.post("/v1/ops/no-such-op", json={}, headers=TRACED)
            server.http.post("/v1/ops/scale", json={"x": [1]}, headers={"traceparent": f"00-{'1' * 32}-{PARENT}-00"})
            server.process.terminate()
            assert server.process.wait(30) == 0 and f"trace_id={TRACE}" in server.log
        collector.shutdown()
    ((_, whole),) = [each.scope_spans[0].spans[-2:] for each in received]  # The other call was not sampled.
    assert (whole.name, whole.trace_id.hex(), whole.parent_span_id.hex()) == ("POST /v1/ops/(unknown)", TRACE, PARENT)
    assert {each.key: each.value.string_value for each in received[0].resource.attributes}["service.name"] == "mine"


@pytest.mark.parametrize(
    "variables", [{}, {"OTEL_TRACES_EXPORTER": "none"}, {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_SDK_DISABLED": "true"}]
)
def test_unless_it_is_asked_for_nothing_is_imported(monkeypatch, variables):
    monkeypatch.setitem(sys.modules, "quantwire_service.runtime.spans", None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert start_tracing() is None


def test_the_alerts_and_the_dashboard_use_metrics_and_labels_that_exist(server):
    server.http.post("/v1/ops/scale", json={})
    exposed = server.http.get("/metrics").text
    (group,) = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [each["expr"] for each in (*group["rules"], *(target for panel in panels for target in panel["targets"]))]
    selectors = [each for query in queries for each in re.findall(r"((?:quantwire|process)_\w+)(\{.*?\})?", query)]
    assert len(selectors) > 20
    for name, labels in selectors:
        for label in {"", *re.findall(r"(\w+)[!=]", labels)} - {"job"}:
            assert re.search(rf"^{name}\b.*{label}", exposed, re.M), (name, label)
