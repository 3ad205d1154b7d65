"""Prometheus metrics. A call only adds to numbers on the board; they are summed and dressed up when scraped."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from quantwire_protocol.errors import QuantwireError
from quantwire_protocol.ops import OPS
from quantwire_service.runtime.board import Board
from quantwire_service.runtime.visit import HungUpError

UNKNOWN = "(unknown)"
_BUCKETS = (1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_CODES = sorted({QuantwireError.code, HungUpError.code, *(kind.code for kind in QuantwireError.__subclasses__())})
# An op's numbers. A histogram is its total, then a count for each bucket and one for the rest.
_CALLS, _RECEIVED, _SENT, _QUEUE, _COMPUTE, _ERRORS, _PER_OP = accumulate(
    (1, 1, 1, len(_BUCKETS) + 2, len(_BUCKETS) + 2, len(_CODES)), initial=0
)
_SUMMED_OVER_PROCESSES = ("process_virtual_memory", "process_resident_memory", "process_cpu", "process_open_fds")


def counters_for(pipelines: Collection[str]) -> int:
    return _PER_OP * (len(OPS) + len(pipelines) + 1)


class OpMetrics:
    def __init__(self, numbers: Any) -> None:
        self._numbers = numbers

    def count_call(self) -> None:
        self._numbers[_CALLS] += 1

    def count_error(self, code: str) -> None:
        self._numbers[_ERRORS + _CODES.index(code)] += 1

    def record(self, received: int, sent: int, queued: float, computed: float) -> None:
        numbers = self._numbers
        numbers[_RECEIVED] += received
        numbers[_SENT] += sent
        numbers[_QUEUE] += queued
        numbers[_QUEUE + 1 + bisect_left(_BUCKETS, queued)] += 1
        numbers[_COMPUTE] += computed
        numbers[_COMPUTE + 1 + bisect_left(_BUCKETS, computed)] += 1


class Metrics(Collector):
    def __init__(self, pipelines: Collection[str], board: Board, worker: int, first_process: int) -> None:
        # Every label is known now, so no caller can add a series.
        self._names, self._board, self._first_process = [*OPS, *pipelines, UNKNOWN], board, first_process
        own = board.counters[worker * counters_for(pipelines) :]
        self.by_op = {name: OpMetrics(own[index * _PER_OP :]) for index, name in enumerate(self._names)}
        self.unknown = self.by_op.pop(UNKNOWN)
        self._table = np.frombuffer(board.counters).reshape(board.workers, len(self._names), _PER_OP)
        self._own_calls, self._others = self._table[worker, :, _CALLS], list[Metric]()

    @property
    def calls(self) -> int:
        """This worker's."""
        return int(self._own_calls.sum())

    def render(self, others: list[Metric]) -> bytes:
        registry, self._others = CollectorRegistry(), others
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_ops()
        yield from self._others
        board = self._board
        yield GaugeMetricFamily("quantwire_inflight_bytes", "Memory that calls hold", sum(board.held))
        yield GaugeMetricFamily("quantwire_waiting_calls", "Calls that wait for memory", sum(board.waiting))
        yield CounterMetricFamily("quantwire_compiles", "Kernels compiled or read from disk", sum(board.compiles))
        yield GaugeMetricFamily("quantwire_warm_workers", "Processes that can serve", sum(board.is_warm))
        yield CounterMetricFamily("quantwire_replaced_workers", "Workers that died", board.replacements[0])
        yield from self._of_processes()

    def _of_ops(self) -> Iterator[Metric]:
        ops = dict(zip(self._names, self._table.sum(0).tolist(), strict=True))
        for name, place, meaning in (
            ("calls", _CALLS, "Calls, refused ones included"),
            ("received_bytes", _RECEIVED, "Bytes of the bodies of answered calls"),
            ("sent_bytes", _SENT, "Bytes of results"),
        ):
            counter = CounterMetricFamily(f"quantwire_{name}", meaning, labels=["op"])
            for op, numbers in ops.items():
                counter.add_metric([op], numbers[place])
            yield counter
        errors = CounterMetricFamily("quantwire_errors", "Calls refused, failed or abandoned", labels=["op", "code"])
        for op, numbers in ops.items():
            for code, count in zip(_CODES, numbers[_ERRORS:], strict=True):
                if count:
                    errors.add_metric([op, code], count)
        yield errors
        for name, place, meaning in (
            ("queue", _QUEUE, "Waiting for memory, a compile or the device"),
            ("compute", _COMPUTE, "On the device"),
        ):
            histogram = HistogramMetricFamily(f"quantwire_{name}_seconds", meaning, labels=["op"])
            for op in self.by_op:
                buckets = zip([*map(str, _BUCKETS), "+Inf"], accumulate(ops[op][place + 1 :]), strict=False)
                histogram.add_metric([op], list(buckets), ops[op][place])
            yield histogram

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
