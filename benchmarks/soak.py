"""100,000 mixed calls at four times a server's capacity, some callers misbehaving; then how time grows with size."""

import argparse
import itertools
import multiprocessing
import random
import socket
import statistics
import time
import timeit
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import psutil
import pyarrow as pa

from benchmarks.timing import interleaved, save
from quantwire import ArgumentError, Client, UnavailableError
from quantwire_service.http.record import CallRecord
from quantwire_service.runtime.configuration import Configuration
from quantwire_service.runtime.service import Service
from quantwire_service.runtime.visit import Visit
from quantwire_service.settings import Settings
from tests.support.bodies import fixed_lists, framed, http_head
from tests.support.server import running_server, status_of

MIB = 1 << 20
BUDGET = 128 * MIB
LARGEST = 8 * MIB
CALLERS = 4 * BUDGET // (2 * LARGEST)  # A call holds its body and its result.
TIME_LIMIT_SECONDS = 600
KINDS = {"small": 80, "batch": 2, "base64": 3, "arrow": 3, "medium": 5, "large": 2, "refused": 3, "abort": 2}
RARE_KINDS = {"abandon": 0.2, "trickle": 0.02}
STALL_SECONDS = 2
ELEMENTS = {"medium": MIB // 4, "large": LARGEST // 4, "base64": MIB // 16, "arrow": MIB // 4}


def aborted(connection, data):
    connection.sendall(http_head("/v1/ops/scale", LARGEST) + data[:4096].tobytes())


def abandoned(connection, data):
    """Asks for seconds of work, and leaves."""
    x = {"dtype": "float32", "shape": [2048], "offset": 0}
    body = framed(
        {"x": x, "batch": [{}] * 400, "steps": [{"op": "layer_norm", "out_dtype": "float64"}] * 32},
        data[:2048].tobytes(),
    )
    connection.sendall(http_head("/v1/ops/chain", len(body)) + body)
    time.sleep(0.05)


def trickled(connection, _):
    connection.sendall(http_head("/v1/ops/scale", LARGEST))
    for _ in range(20 * STALL_SECONDS):
        connection.sendall(b" ")
        time.sleep(0.25)
    raise AssertionError("a trickle was never cut off")


MISBEHAVIOURS = {"abort": aborted, "abandon": abandoned, "trickle": trickled}


def caller(port, number, calls):
    chance, outcomes, deadline = random.Random(number), Counter(), time.monotonic() + TIME_LIMIT_SECONDS
    binary, text = (Client(f"http://127.0.0.1:{port}", retries=0, encoding=each) for each in ("binary", "base64"))
    data = np.random.default_rng(number).random(LARGEST // 4, np.float32)
    # Every tenth of the run opens with a burst in which all callers send their largest at once.
    for turn, kind in enumerate(
        chance.choices([*KINDS, *RARE_KINDS], [*KINDS.values(), *RARE_KINDS.values()], k=calls)
    ):
        if time.monotonic() > deadline:
            break
        kind = "large" if turn % (calls // 10) < 5 else kind
        x = data[: chance.randint(ELEMENTS.get(kind, 4096) // 2, ELEMENTS.get(kind, 4096))].reshape(1, -1)
        try:
            if kind in MISBEHAVIOURS:
                with socket.create_connection(("127.0.0.1", port)) as connection, suppress(ConnectionError):
                    MISBEHAVIOURS[kind](connection, data)
                outcomes[MISBEHAVIOURS[kind].__name__] += 1
                continue
            if kind == "arrow":
                y = binary.table("scale", pa.table({"x": fixed_lists(x)}), bias=turn % 50)["x"].chunk(0).values
            elif kind == "batch":
                y = binary.batch("scale", [{"x": x}] * 8, bias=turn % 50)[-1]["y"]
            else:
                y = (text if kind == "base64" else binary).scale(x, bias="no" if kind == "refused" else turn % 50)
            outcomes["right" if np.array_equal(np.ravel(y), x[0] + turn % 50) else "wrong"] += 1
        except UnavailableError:
            outcomes["told to retry"] += 1
        except ArgumentError:
            outcomes["refused" if kind == "refused" else "wrong"] += 1
    return outcomes


def load(port, calls):
    with ThreadPoolExecutor(CALLERS) as pool:
        return sum(pool.map(lambda number: caller(port, number, -(-calls // CALLERS)), range(CALLERS)), Counter())


def soak(calls):
    limits = "--max-inflight-bytes", BUDGET, "--stall-timeout", STALL_SECONDS
    with running_server("--device", "cpu", "--log-level", "warning", *limits) as server:
        process = psutil.Process(server.process.pid)
        idle, probes, resident, waiting = process.memory_info().rss, [], [], 0
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            outcomes = pool.apply_async(load, (server.port, calls))
            while not outcomes.ready():
                started = time.perf_counter()
                assert status_of(server.port, "/healthz") == 200
                probes.append(time.perf_counter() - started)
                resident.append(process.memory_info().rss)
                waiting = max(waiting, server.metric("quantwire_waiting_calls") if len(probes) % 5 == 0 else 0)
                time.sleep(0.02)
            outcomes = dict(outcomes.get())
        quarters = [int(each.max()) / MIB for each in np.array_split(resident, 4)]
        assert "wrong" not in outcomes and "Traceback" not in server.log, (outcomes, server.log)
        return {
            "outcomes": outcomes,
            "most_waiting": waiting,
            "budget_mib": BUDGET / MIB,
            "idle_mib": idle / MIB,
            "peak_mib_by_quarter": quarters,
            "healthz_p99_seconds": statistics.quantiles(probes, n=100)[-1],
        }


def small_beside_large(client, large):
    """The p99 of a 16 KiB call while another caller sends 16 MiB calls back to back."""
    small, times = np.ones((1, 4096), np.float32), []
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(lambda: all(client.layer_norm(large) is not None for _ in range(300)))
        while not busy.done():
            started = time.perf_counter()
            client.layer_norm(small)
            times.append(time.perf_counter() - started)
    return {"median": statistics.median(times), "p99": statistics.quantiles(times, n=100)[-1]}


def bookkeeping_share(server, client):
    """What a call does to be counted, named and logged, over the server's CPU time for a 16 KiB call."""
    process, x, calls = psutil.Process(server.process.pid), np.ones((1, 4096), np.float32), 20_000
    before = sum(process.cpu_times()[:2])
    for _ in range(calls):
        client.layer_norm(x)
    per_call = (sum(process.cpu_times()[:2]) - before) / calls
    settings, ids = Settings(device="cpu"), itertools.count()
    service = Service(settings, Configuration.read(settings))
    visit = Visit(service.budget, service.helpers)

    def bookkeeping():
        CallRecord(service, "layer_norm", "", {}, b"0123abcd-%x" % next(ids), time.perf_counter()).end(200, visit, 1)

    return timeit.timeit(bookkeeping, number=calls) / calls / per_call


def growth():
    started = time.monotonic()
    with running_server("--device", "cpu") as server, Client(server.url) as client:
        ready = time.monotonic() - started
        x = np.ones((32_767, 4096), np.float32)  # With its header, just inside the 512 MiB limit.
        runs = {"512 MiB": lambda: client.layer_norm(x), "a tenth": lambda: client.layer_norm(x[:3277])}
        return {
            "ready_seconds": ready,
            "bookkeeping_share": bookkeeping_share(server, client),
            "seconds": interleaved(runs),
            "small_beside_large": small_beside_large(client, x[:1024]),
        }


def main(flags=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    results = {"soak": soak(parser.parse_args(flags).calls), **growth()}
    print(results)
    save("soak", results)


if __name__ == "__main__":
    main()
