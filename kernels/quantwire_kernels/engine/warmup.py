"""Chooses the back end, and has it match the reference before it serves anyone."""

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import torch

from quantwire_kernels.backends.base import Backend
from quantwire_kernels.backends.torch_device import ReferenceBackend
from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.pipelines import Pipeline
from quantwire_kernels.engine.sample_calls import example_call, make_call, random_array, sample_calls
from quantwire_kernels.plan import NORMS
from quantwire_protocol.call import Call
from quantwire_protocol.dtypes import INTEGERS, epsilon
from quantwire_protocol.errors import QuantwireError, StartError, show
from quantwire_protocol.ops import OPS
from quantwire_protocol.tensor import Tensor

log = logging.getLogger("quantwire")

COMMON_DTYPES = ("float32", "float16", "bfloat16")
COMMON_WIDTHS = (384, 1024, 2048, 4096, 8192, 16384)
"""One for each tile: every multiple of 16 from 272 to 16,384 uses the kernels of one of these."""


class MismatchError(Exception):
    """A tuned kernel and the reference disagree."""


def resolve_device(wanted: str) -> str:
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return "cpu"
    index, count = int(wanted.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise StartError(
            f"--device {wanted} needs CUDA device {index}, but torch {torch.__version__} sees {count}; "
            "check the driver and the container's GPU access, or use --device cpu"
        )
    return f"cuda:{index}"


def tuned_backend(device: str) -> Backend:
    # Each compiler takes a second and a hundred megabytes to import, so only the one in use is.
    if device == "cpu":
        from quantwire_kernels.backends.cpu.backend import CpuBackend

        return CpuBackend()
    from quantwire_kernels.backends.gpu.backend import TritonBackend

    return TritonBackend(device)


def _agree(found: Tensor, expected: Tensor, *, exactly: bool) -> bool:
    with np.errstate(all="ignore"):
        got, want = (each.to_numpy().astype(np.float64) for each in (found, expected))
        if exactly:
            return np.array_equal(got, want, equal_nan=True)
        # A sum in another order may move a value across a rounding boundary, and later steps carry that on.
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        step = 1 if found.dtype in INTEGERS else largest * max(2 * epsilon(found.dtype), 1e-5)
        return bool(np.isclose(got, want, rtol=0, atol=step, equal_nan=True).sum() >= got.size - got.size // 200)


def compare(engine: Engine, reference: Engine, label: str, call: Call) -> None:
    """Bit for bit, unless the call has a sum in it."""
    has_sum = any(each.kind in NORMS for step in engine.job(call).prepared.plan.passes for each in step.code)
    expected = reference.run(call)
    try:
        outputs = engine.run(call)
    except QuantwireError as error:
        raise MismatchError(f"{label} is refused, though the reference takes it: {error}") from None
    for name, found in outputs.items():
        if not _agree(found, expected[name], exactly=not has_sum):
            raise MismatchError(f"{name} of {label} on {call.tensors['x'].spec} differs from the reference")


def _warm_pipelines(engine: Engine, reference: Engine) -> None:
    for name, pipeline in engine.pipelines.items():
        try:
            compare(engine, reference, name, make_call(name, x=random_array(*pipeline.example(3))))
        except QuantwireError as error:
            raise StartError(f"pipeline {show(name)}: {error}") from None


def warm_calls(widths: tuple[int, ...] = COMMON_WIDTHS) -> list[tuple[str, Call]]:
    calls = [(name, example_call(op)) for name, op in OPS.items()]
    for width, dtype in product(widths, COMMON_DTYPES):
        calls += sample_calls(3, width, dtype).items()
        # With one row, a scale for each row is one scale for the tensor, and that is another kernel.
        calls += [(label, call) for label, call in sample_calls(1, width, dtype).items() if "linear int8" in label]
    return calls


def _warm(engine: Engine, reference: Engine) -> None:
    calls = warm_calls(COMMON_WIDTHS if engine.backend.device != "cpu" else (300,))
    jobs = [[engine.job(call)] for _, call in calls]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        list(pool.map(engine.compile, jobs))
    for label, call in calls:
        compare(engine, reference, label, call)
    _warm_pipelines(engine, reference)


def start_engine(device: str, pipelines: dict[str, Pipeline]) -> tuple[Engine, str | None]:
    """A warm engine and, if it had to fall back on the reference, why."""
    started = time.monotonic()
    reference = Engine(ReferenceBackend(device), pipelines)
    try:
        engine, fallback = Engine(tuned_backend(device), pipelines), None
        _warm(engine, reference)
    except StartError:
        raise
    except Exception as error:
        log.exception("the tuned kernels cannot serve; serving from the torch reference on %s", device)
        engine, fallback = reference, f"{type(error).__name__}: {str(error)[:200]}"
        _warm(engine, reference)
    engine.backend.warming = False
    log.info("warm after %.1f s: back end %s on %s", time.monotonic() - started, engine.backend.name, device)
    return engine, fallback
