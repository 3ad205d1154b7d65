"""Prometheus metrics. A call only adds to plain numbers, on the event loop; they are dressed up when scraped."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from quantwire_kernels.engine.engine import Engine
from quantwire_protocol.ops import OPS
from quantwire_service.runtime.admission import Budget

UNKNOWN = "(unknown)"
_BUCKETS = (1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)


class _Times:
    def __init__(self) -> None:
        self.counts = [0] * (len(_BUCKETS) + 1)
        self.total = 0.0


class OpMetrics:
    def __init__(self) -> None:
        self.calls = self.received = self.sent = 0
        self.errors: Counter[str] = Counter()
        self.queue, self.compute = _Times(), _Times()

    def record(self, received: int, sent: int, queued: float, computed: float) -> None:
        self.received += received
        self.sent += sent
        queue, compute = self.queue, self.compute
        queue.counts[bisect_left(_BUCKETS, queued)] += 1
        queue.total += queued
        compute.counts[bisect_left(_BUCKETS, computed)] += 1
        compute.total += computed


class Metrics(Collector):
    def __init__(self, pipelines: Iterable[str], gauges: Callable[[], tuple[Budget, Engine | None]]) -> None:
        # Every label is known now, so no caller can add a series.
        self.by_op = {name: OpMetrics() for name in (*OPS, *pipelines)}
        self.unknown = OpMetrics()
        self._gauges = gauges
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    @property
    def calls(self) -> int:
        return sum(each.calls for each in self.by_op.values())

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        ops = {**self.by_op, UNKNOWN: self.unknown}
        for name, field, meaning in (
            ("calls", "calls", "Calls, refused ones included"),
            ("received_bytes", "received", "Bytes of the bodies of answered calls"),
            ("sent_bytes", "sent", "Bytes of results"),
        ):
            counter = CounterMetricFamily(f"quantwire_{name}", meaning, labels=["op"])
            for op, each in ops.items():
                counter.add_metric([op], getattr(each, field))
            yield counter
        errors = CounterMetricFamily("quantwire_errors", "Calls refused, failed or abandoned", labels=["op", "code"])
        for op, each in ops.items():
            for code, count in each.errors.items():
                errors.add_metric([op, code], count)
        yield errors
        for field, meaning in (("queue", "Waiting for memory, a compile or the device"), ("compute", "On the device")):
            histogram = HistogramMetricFamily(f"quantwire_{field}_seconds", meaning, labels=["op"])
            for op, each in self.by_op.items():
                times = getattr(each, field)
                buckets = zip([*map(str, _BUCKETS), "+Inf"], accumulate(times.counts), strict=True)
                histogram.add_metric([op], list(buckets), times.total)
            yield histogram
        budget, engine = self._gauges()
        yield GaugeMetricFamily("quantwire_inflight_bytes", "Memory that calls hold", budget.held)
        yield GaugeMetricFamily("quantwire_inflight_limit_bytes", "Memory that calls may hold", budget.limit)
        yield GaugeMetricFamily("quantwire_waiting_calls", "Calls that wait for memory", len(budget.waiting))
        if engine:
            yield CounterMetricFamily(
                "quantwire_compiles", "Kernels compiled or read from disk", engine.backend.compiles
            )
            backend = GaugeMetricFamily("quantwire_backend", "The back end in use", labels=["backend", "device"])
            backend.add_metric([engine.backend.name, engine.backend.device], 1)
            yield backend
