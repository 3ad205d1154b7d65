"""Interleaved timing, and the record of where a result came from."""

import json
import os
import platform
import statistics
import time
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

RESULTS = Path(__file__).parent / "results"


def quantiles(times):
    return {"median": statistics.median(times), "p90": sorted(times)[len(times) * 9 // 10]}


def interleaved(contestants, rounds=5, seconds=0.03, least=2, pause=0.0):
    """Seconds for each call of each contestant. They take turns, so that a drifting machine slows all alike."""
    times = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, run in contestants.items():
            time.sleep(pause)
            run()
            deadline, done = time.perf_counter() + seconds, 0
            while done < least or time.perf_counter() < deadline:
                started = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - started)
                done += 1
    return {name: quantiles(each) for name, each in times.items()}


def machine():
    model = platform.processor()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        model = next(line.partition(": ")[2] for line in lines if line.startswith("model name"))
    versions = {"python": platform.python_version()}
    for name in ("torch", "triton", "numba", "numpy", "onnxruntime", "uvicorn", "tritonclient", "liger-kernel", "ray"):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return {"cpu": model, "cores": os.cpu_count(), "date": time.strftime("%Y-%m-%d"), "versions": versions}


def save(name, results, folder=RESULTS):
    """Four significant digits, and a line for each row."""
    rounded = json.loads(
        json.dumps({"machine": machine(), **results}), parse_float=lambda text: float(f"{float(text):.4g}")
    )
    members = [
        f"{json.dumps(key)}: "
        + ("[\n" + ",\n".join(map(json.dumps, value)) + "\n]" if isinstance(value, list) else json.dumps(value))
        for key, value in rounded.items()
    ]
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.json").write_text("{\n" + ",\n".join(members) + "\n}\n")
