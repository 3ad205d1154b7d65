"""`quantwire-server --check`: every op against the reference, and how fast it runs."""

import time

from rich.console import Console
from rich.table import Table

from quantwire_kernels.backends.choose import choose_device, reference_backend, tuned_backend
from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.pipelines import Pipeline
from quantwire_kernels.engine.sample_calls import make_call, random_array, sample_calls, weight_calls
from quantwire_kernels.engine.warmup import COMMON_DTYPES, MismatchError, compare, log
from quantwire_protocol.call import Call

ROWS, WIDTH = 512, 4096


def _gigabytes_per_second(engine: Engine, call: Call) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        (outputs,) = engine.run(call)
        times.append(time.perf_counter() - started)
    return sum(len(tensor.data) for tensor in [*call.tensors.values(), *outputs.values()]) / min(times) / 1e9


def check(wanted_device: str, pipelines: dict[str, Pipeline]) -> int:
    """Returns the exit status."""
    device, passed_over = choose_device(wanted_device)
    if passed_over:
        log.warning("checking the CPU, though this machine has a GPU: %s", passed_over)
    engine, reference = Engine(tuned_backend(device), pipelines), Engine(reference_backend(device), pipelines)
    rows: dict[str, list[str]] = {}
    mismatches = []

    def cell(label: str, call: Call) -> str:
        try:
            compare(engine, reference, label, call)
        except MismatchError as error:
            mismatches.append(str(error))
            return "MISMATCH"
        return f"ok {_gigabytes_per_second(engine, call):6.1f}"

    for dtype in COMMON_DTYPES:
        for label, call in (sample_calls(ROWS, WIDTH, dtype) | weight_calls(ROWS, WIDTH, dtype)).items():
            rows.setdefault(label, []).append(cell(label, call))
    for name, pipeline in pipelines.items():
        rows[f"pipeline {name}"] = [cell(name, make_call(name, x=random_array(*pipeline.example(32))))]
    title = f"{engine.backend.name} on {device}, [{ROWS}, {WIDTH}]: GB/s from host memory to host memory"
    table = Table("op", *COMMON_DTYPES, title=title, box=None)
    for label, cells in rows.items():
        table.add_row(label, *cells)
    Console().print(table, *mismatches or ["Every op matches the reference."], sep="\n", markup=False)
    return int(bool(mismatches))
