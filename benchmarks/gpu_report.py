"""Everything that needs a GPU, in one command: the tests, each kernel's bandwidth, and whole calls.

    python benchmarks/gpu_report.py         writes benchmarks/results/gpu-<card>.json
    python benchmarks/gpu_report.py --toy   takes the same steps at toy sizes, in Triton's interpreter

It needs the server's dependencies and pytest's, but not this project installed.
"""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from itertools import product
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:1] = [str(ROOT / folder) for folder in ("", "clients", "kernels", "protocol", "service")]
TOY = "--toy" in sys.argv
if TOY:
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The processes here already use every core.

import torch

from benchmarks import peers
from benchmarks.gpu_kernels import LABELS, OnDevice, sample, seconds
from benchmarks.timing import RESULTS, interleaved, save
from quantwire import Client
from quantwire_kernels.backends.gpu.backend import TritonBackend
from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.sample_calls import make_call, sample_arguments
from quantwire_kernels.engine.warmup import COMMON_DTYPES
from tests.support.server import environment, running_server

DEVICE = "cpu" if TOY else "cuda:0"
WIDTHS = (384,) if TOY else (384, 1024, 4096, 5120, 16_384, 65_536)
X_BYTES = 1 if TOY else 256 << 20
PROCESSES = 1 if TOY else max(1, min(os.cpu_count() - 1, 15))
COMPILE_SECONDS = 0 if TOY else 120
"""`torch.compile` is left out of the cases that it has not reached by then, which bounds the run on any host."""


def run_tests():
    """The compile-only tests and those of the CPU back end prove nothing more on a card."""
    chosen = "test_nibbles" if TOY else "not test_every_warm_variant and not (kernels and cpu)"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-k",
        chosen,
        "--tb=short",
        f"-n{min(PROCESSES, 8)}",
        "tests/kernels",
    ]
    command += [] if TOY else ["tests/server", "tests/sdk/test_client.py"]
    if not all(map(find_spec, ("duckdb", "polars"))):
        command.append("--ignore=tests/server/test_arrow.py")
    finished = subprocess.run(command, cwd=ROOT, env=environment(OMP_NUM_THREADS="2"), capture_output=True, text=True)
    print(finished.stdout[-6000 if finished.returncode else -80 :], flush=True)
    return {"passed": finished.returncode == 0, "summary": finished.stdout.splitlines()[-1]}


def liger_layer_norm(x, weight, bias):
    from liger_kernel.ops.layer_norm import layer_norm_forward

    return layer_norm_forward(x, weight, bias, 1e-5)[0]


def measure_share(cases, deadline, compiled_all, card):
    """Processes compile side by side, then take turns with the card to themselves."""
    backend, rivals, rows = TritonBackend(DEVICE), {}, []
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = len(cases) + 1
    try:
        for case in cases:
            label, call = case[0], sample(*case, X_BYTES)
            rivals[case] = {"eager": peers.EAGER[label]}
            if time.time() < deadline:
                rivals[case]["compiled"] = torch.compile(peers.EAGER[label], dynamic=False, fullgraph=True)
            if label == "layer_norm" and not TOY and find_spec("liger_kernel"):
                rivals[case]["liger"] = liger_layer_norm
            buffers = OnDevice(backend, call, sets=1)
            backend.load(buffers.plan).compile()
            for name, function in list(rivals[case].items())[1:]:
                try:
                    buffers.peer(function)(0)
                except Exception as error:
                    print(f"{name} cannot run {case}: {str(error)[:100]!r}")
                    del rivals[case][name]
            del buffers
            torch.cuda.empty_cache()
    finally:
        compiled_all.wait()
    with card:
        for case in cases:
            buffers = OnDevice(backend, sample(*case, X_BYTES))
            program = backend.load(buffers.plan)
            program.compile()
            ours = buffers.ours(dict(enumerate(program.kernels)))
            times = {"copy": seconds(buffers.copy()), "quantwire": seconds(ours)}
            ours(0)
            for name, function in rivals[case].items():
                peers.require_agreement(f"{name} on {case}", buffers.peer(function)(0), buffers.y())
                times[name] = seconds(buffers.peer(function), *((3, 2) if name == "eager" else ()))
            rates = {name: buffers.moved / each / 1e9 for name, each in times.items()}
            rows.append(dict(zip(("label", "dtype", "width"), case, strict=True)) | {"gb_per_second": rates})
        del buffers, ours
        torch.cuda.empty_cache()
    return rows


def kernels():
    dtypes = COMMON_DTYPES[:1] if TOY else ("bfloat16", "float32", "float16")
    cases = [(label, dtype, width) for dtype, width, label in product(dtypes, WIDTHS, LABELS)]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(PROCESSES) as pool:
        shared = time.time() + COMPILE_SECONDS, manager.Barrier(PROCESSES), manager.Lock()
        shares = pool.starmap(measure_share, [(cases[index::PROCESSES], *shared) for index in range(PROCESSES)], 1)
    return sorted(
        (row for share in shares for row in share),
        key=lambda row: (LABELS.index(row["label"]), row["dtype"], row["width"]),
    )


def round_trips():
    """From a decoded 16 KiB call to its result in host memory."""
    engine, runs = Engine(TritonBackend(DEVICE)), {}
    for label, op, arguments in sample_arguments(1, 4096, "float32"):
        if label in ("scale", "layer_norm", "dynamic_quantize int8 rows"):
            call = make_call(op, **arguments)
            runs[label] = lambda call=call: engine.run(call)
    return interleaved(runs, 1 if TOY else 5, 0.1)


def whole_calls():
    """Through the SDK, beside the CPU back end on the same host; and the time to be ready, cold and warm."""
    ready, rows = {}, []
    with tempfile.TemporaryDirectory() as cache, running_server("--device", "cpu") as cpu:
        for start in ("cold", "warm"):
            started = time.monotonic()
            with running_server("--device", DEVICE, TRITON_CACHE_DIR=cache) as gpu:
                ready[start] = time.monotonic() - started
                backend = gpu.http.get("/readyz").json()["backend"]
                clients = {"gpu": Client(gpu.url), "cpu": Client(cpu.url)}
                for count in () if start == "cold" else (1,) if TOY else (1, 64, 1024, 16_384):
                    for label, op, arguments in sample_arguments(count, 4096, "float32"):
                        if label in ("layer_norm", "fused chain"):
                            runs = {
                                name: lambda each=each, op=op, given=arguments: each.run(op, **given)
                                for name, each in clients.items()
                            }
                            rows.append({"label": label, "rows": count, "seconds": interleaved(runs, 3, 0.1)})
    return {"backend": backend, "ready_seconds": ready, "calls": rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the JSON")
    folder, started = parser.parse_args().out, time.monotonic()
    if not TOY and not torch.cuda.is_available():
        sys.exit("torch sees no GPU; --toy tries this script without one")
    card = "interpreter" if TOY else torch.cuda.get_device_name()
    report = {"card": card}
    stages = {"tests": run_tests, "kernels": kernels, "round_trip_seconds": round_trips, "server": whole_calls}
    for name, stage in stages.items():
        report[name], report["seconds"] = stage(), time.monotonic() - started
        print(f"{name} done after {report['seconds']:.0f} s", flush=True)
        save(f"gpu-{re.sub(r'[^a-z0-9]+', '-', card.lower())}", report, folder)
    for label in LABELS:
        rates = [row["gb_per_second"] for row in report["kernels"] if row["label"] == label]
        shares = sorted(each["quantwire"] / each["copy"] for each in rates)
        print(f"{label:31} {shares[0]:4.0%} to {shares[-1]:4.0%} of a copy")
    sys.exit(not report["tests"]["passed"])


if __name__ == "__main__":
    main()
