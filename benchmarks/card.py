"""The host's share of a GPU call, on the simulated card with kernels and copies that do nothing.

These are no GPU figures: the simulator's Python stands in for torch's and the driver's own work.
"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.timing import interleaved, save
from quantwire import Client
from quantwire_kernels.engine.sample_calls import random_array
from tests.card.panel import Panel
from tests.support.server import SERVER, running_server

ON_CARD = (sys.executable, "-m", "tests.card", *SERVER[1:])


def p90(call, goes_on):
    times = []
    while goes_on(times):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.quantiles(times, n=10)[-1]


def main():
    x, weight = random_array("float32", (1, 4096)), random_array("float32", (4096,))
    with tempfile.TemporaryDirectory() as folder, running_server("--device", "cpu") as cpu:
        variables = {"SIMULATED_CARD": "90", "SIMULATED_PANEL": str(Path(folder, "panel"))}
        with running_server("--device", "cuda", command=ON_CARD, **variables) as card, ThreadPoolExecutor(1) as pool:
            Panel.in_file(variables["SIMULATED_PANEL"]).is_free = True
            clients = {"card": Client(card.url), "cpu": Client(cpu.url)}
            calls = {name: partial(client.layer_norm, x, weight, weight) for name, client in clients.items()}
            seconds, quiet = interleaved(calls, 15, 0.1), p90(calls["card"], lambda times: len(times) < 5000)
            chains = [[{"op": "layer_norm"}, *[{"op": "scale"}] * count] for count in range(1, 9)]
            compiling = pool.submit(lambda: [clients["card"].chain(x, steps) for steps in chains])
            beside_compiles = p90(calls["card"], lambda _: not compiling.done())
            compiling.result()
    results = {"seconds": seconds, "p90_seconds": {"quiet": quiet, "beside_compiles": beside_compiles}}
    print(results)
    save("card", results)


if __name__ == "__main__":
    main()
