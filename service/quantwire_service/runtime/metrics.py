"""Prometheus metrics. A call only adds to numbers on the board; they are summed and dressed up when scraped."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from quantwire_protocol.errors import QuantwireError
from quantwire_protocol.ops import OPS
from quantwire_service.runtime.board import METRICS_BYTES, Board
from quantwire_service.runtime.keys import MAX_NAME_LENGTH
from quantwire_service.runtime.visit import HungUpError

UNKNOWN, OVERFLOW = "(unknown)", "(other)"
_BUCKETS = (1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
_CODES = sorted({QuantwireError.code, HungUpError.code, *(kind.code for kind in QuantwireError.__subclasses__())})
_HISTOGRAM = len(_BUCKETS) + 2
# A row's numbers. A histogram is its total, then a count for each bucket and one for the rest.
_CALLS, _RECEIVED, _SENT, _QUEUE, _COMPUTE, _WHOLE, _ERRORS, _PER_ROW = accumulate(
    (1, 1, 1, _HISTOGRAM, _HISTOGRAM, _HISTOGRAM, len(_CODES)), initial=0
)
_ROW = np.dtype([("op", "S64"), ("caller", f"S{MAX_NAME_LENGTH}"), ("numbers", np.float64, _PER_ROW)])
_ROWS = METRICS_BYTES // _ROW.itemsize
_SUMMED_OVER_PROCESSES = ("process_virtual_memory", "process_resident_memory", "process_cpu", "process_open_fds")


class Labels(NamedTuple):
    op: str
    caller: str = ""

    def as_dict(self) -> dict[str, str]:
        return self._asdict() if self.caller else {"op": self.op}


class Row:
    """What one worker has counted for one op and one caller."""

    def __init__(self, numbers: np.ndarray) -> None:
        self._numbers: Any = numbers.data  # Quicker to add to.

    def count_call(self) -> None:
        self._numbers[_CALLS] += 1

    def count_error(self, code: str) -> None:
        self._numbers[_ERRORS + _CODES.index(code)] += 1

    def record_whole(self, seconds: float) -> None:
        numbers = self._numbers
        numbers[_WHOLE] += seconds
        numbers[_WHOLE + 1 + bisect_left(_BUCKETS, seconds)] += 1

    def record_answer(self, received: int, sent: int, queued: float, computed: float) -> None:
        numbers = self._numbers
        numbers[_RECEIVED] += received
        numbers[_SENT] += sent
        numbers[_QUEUE] += queued
        numbers[_QUEUE + 1 + bisect_left(_BUCKETS, queued)] += 1
        numbers[_COMPUTE] += computed
        numbers[_COMPUTE + 1 + bisect_left(_BUCKETS, computed)] += 1


def _labelled(rows: np.ndarray) -> Iterator[tuple[Labels, np.ndarray]]:
    """Those in use, which come first."""
    for row in rows[: np.count_nonzero(rows["op"])]:
        yield Labels(row["op"].decode(), row["caller"].decode()), row["numbers"]


def _counters(totals: dict[Labels, np.ndarray]) -> Iterator[Metric]:
    for name, place, meaning in (
        ("calls", _CALLS, "Calls, refused ones included"),
        ("received_bytes", _RECEIVED, "Bytes of the bodies of answered calls"),
        ("sent_bytes", _SENT, "Bytes of results"),
    ):
        counter = CounterMetricFamily(f"quantwire_{name}", meaning)
        for labels, numbers in totals.items():
            counter.add_sample(f"{counter.name}_total", labels.as_dict(), numbers[place])
        yield counter
    errors = CounterMetricFamily("quantwire_errors", "Calls refused, failed or abandoned")
    for labels, numbers in totals.items():
        for code, count in zip(_CODES, numbers[_ERRORS:], strict=True):
            if count:
                errors.add_sample(f"{errors.name}_total", labels.as_dict() | {"code": code}, count)
    yield errors


def _histograms(totals: dict[Labels, np.ndarray]) -> Iterator[Metric]:
    """By op alone, since each has many series."""
    by_op: dict[str, np.ndarray] = {}
    for (op, _), numbers in totals.items():
        by_op[op] = by_op.get(op, 0) + numbers
    del by_op[UNKNOWN]
    for name, place, meaning in (
        ("call", _WHOLE, "Whole calls, from the first byte in to the last byte out"),
        ("queue", _QUEUE, "Waiting for memory, a compile or the device"),
        ("compute", _COMPUTE, "On the device"),
    ):
        histogram = HistogramMetricFamily(f"quantwire_{name}_seconds", meaning, labels=["op"])
        for op, numbers in by_op.items():
            buckets = zip([*map(str, _BUCKETS), "+Inf"], numbers[place + 1 :].cumsum().tolist(), strict=False)
            histogram.add_metric([op], list(buckets), numbers[place])
        yield histogram


class Metrics(Collector):
    """Each row holds its own labels, so workers need not agree on their order, and a reload can add to them."""

    def __init__(self, board: Board, worker: int, first_process: int) -> None:
        self._board, self._first_process = board, first_process
        self._tables = [
            np.frombuffer(board.metrics, _ROW, _ROWS, each * METRICS_BYTES) for each in range(board.workers)
        ]
        self._own = self._tables[worker]
        self._rows: dict[tuple[str, str], Row] = {labels: Row(numbers) for labels, numbers in _labelled(self._own)}
        self._others: list[Metric] = []
        self._offered: Collection[str] = ()

    def row(self, op: str, caller: str) -> Row:
        """Both must be names that the server knows, so that no caller can add a series."""
        return self._rows.get((op, caller)) or self._add_row(op, caller)

    def _add_row(self, op: str, caller: str) -> Row:
        if len(self._rows) >= _ROWS - 1 and op != OVERFLOW:
            return self.row(OVERFLOW, "")
        row = self._own[len(self._rows)]
        row["caller"], row["op"] = caller, op  # In this order, since the op marks it as in use.
        return self._rows.setdefault((op, caller), Row(row["numbers"]))

    @property
    def calls(self) -> int:
        """This worker's."""
        return int(self._own["numbers"][: len(self._rows), _CALLS].sum())

    def render(self, pipelines: Collection[str], others: list[Metric]) -> bytes:
        registry, self._offered, self._others = CollectorRegistry(), [*OPS, *pipelines], others
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        totals: dict[Labels, np.ndarray] = {Labels(op): np.zeros(_PER_ROW) for op in (*self._offered, UNKNOWN)}
        for labels, numbers in chain.from_iterable(map(_labelled, self._tables)):
            totals[labels] = totals.get(labels, 0) + numbers
        yield from _counters(totals)
        yield from _histograms(totals)
        yield from self._others
        board = self._board
        yield GaugeMetricFamily("quantwire_inflight_bytes", "Memory that calls hold", sum(board.held))
        yield GaugeMetricFamily("quantwire_waiting_calls", "Calls that wait for memory", sum(board.waiting))
        yield CounterMetricFamily("quantwire_compiles", "Kernels compiled or read from disk", sum(board.compiles))
        yield GaugeMetricFamily("quantwire_warm_workers", "Processes that can serve", sum(board.is_warm))
        yield CounterMetricFamily("quantwire_replaced_workers", "Workers that died", board.replacements[0])
        yield GaugeMetricFamily("quantwire_reload_failed", "1 if the last reload did", board.has_reload_failed[0])
        yield from self._of_processes()

    def _of_processes(self) -> Iterator[Metric]:
        def of(process: int) -> list[Metric]:
            return list(ProcessCollector(pid=lambda: process, registry=None).collect())

        workers: Counter[str] = Counter()
        for process in set(self._board.pids) - {0, self._first_process}:
            workers.update({metric.name: metric.samples[0].value for metric in of(process)})
        for metric in of(self._first_process):
            if metric.name.startswith(_SUMMED_OVER_PROCESSES):
                metric.samples = [each._replace(value=each.value + workers[metric.name]) for each in metric.samples]
            yield metric
