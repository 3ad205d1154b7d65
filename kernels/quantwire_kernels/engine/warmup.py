"""Starts an engine, and has its kernels match the reference before they serve anyone."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import NamedTuple

import numpy as np

from quantwire_kernels import container
from quantwire_kernels.backends.base import finish
from quantwire_kernels.backends.choose import reference_backend, tuned_backend
from quantwire_kernels.engine.engine import Engine
from quantwire_kernels.engine.pipelines import Pipeline
from quantwire_kernels.engine.sample_calls import example_call, make_call, random_array, sample_calls, weight_calls
from quantwire_kernels.plan import NORMS, Plan, Primitive
from quantwire_protocol.call import Call
from quantwire_protocol.dtypes import INTEGERS, epsilon
from quantwire_protocol.errors import QuantwireError, StartError, show
from quantwire_protocol.ops import OPS
from quantwire_protocol.tensor import Tensor

log = logging.getLogger("quantwire")

COMMON_DTYPES = ("float32", "float16", "bfloat16")
COMMON_WIDTHS = (384, 1024, 2048, 4096, 8192, 16384)
"""One for each tile: every multiple of 16 from 272 to 16,384 uses the kernels of one of these."""
_COMPILING_THREADS = 4
_ONE_FLIP_IN = 200


class MismatchError(Exception):
    """A tuned kernel and the reference disagree."""


def _rounds_after_a_sum(plan: Plan) -> bool:
    """Whether a value that a sum in another order moved across a rounding boundary is then worked on further."""
    has_summed, scratch = False, {own.buffer.space for own in plan.own if own.is_scratch}
    for pass_ in plan.passes:
        for primitive, _, _, dtype in pass_.code:
            has_summed |= primitive in NORMS
            if has_summed and primitive in (Primitive.CAST, Primitive.PACK_SIGNS) and dtype != "float64":
                return True
        if has_summed and pass_.sink and pass_.sink.space in scratch and pass_.sink.dtype != pass_.work:
            return True
    return False


def _agree(found: Tensor, expected: Tensor, plan: Plan) -> bool:
    with np.errstate(all="ignore"):
        got, want = (each.to_numpy().astype(np.float64) for each in (found, expected))
        if not any(pass_.primitives & {*NORMS, Primitive.SUMMARIZE} for pass_ in plan.passes):
            return np.array_equal(got, want, equal_nan=True)
        if plan.passes[-1].packs:
            flips = np.bitwise_count(found.data ^ expected.data).sum()
            return bool(flips <= 1 + got.size // _ONE_FLIP_IN)
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        rounding = 1 if found.dtype in INTEGERS else largest * max(2 * epsilon(found.dtype), 1e-5)
        far = int(np.count_nonzero(~np.isclose(got, want, rtol=0, atol=rounding, equal_nan=True)))
        if not far or not _rounds_after_a_sum(plan):
            return not far
        return far <= got.size // _ONE_FLIP_IN and np.allclose(got, want, rtol=0, atol=largest / 2, equal_nan=True)


def compare(engine: Engine, reference: Engine, label: str, call: Call) -> None:
    """Bit for bit or, if the call has a sum in it, every value within a rounding."""
    plan = engine.plan(call).tasks[0].program.plan
    (expected,) = reference.run(call)
    try:
        (outputs,) = engine.run(call)
    except QuantwireError as error:
        raise MismatchError(f"{label} is refused, though the reference takes it: {error}") from None
    for name, found in outputs.items():
        if not _agree(found, expected[name], plan):
            raise MismatchError(f"{name} of {label} on {call.tensors['x'].spec} differs from the reference")


def warm_calls(widths: tuple[int, ...] = COMMON_WIDTHS) -> list[tuple[str, Call]]:
    calls = [(name, example_call(op)) for name, op in OPS.items()] + list(weight_calls(8, 128, "bfloat16").items())
    for width, dtype in product(widths, COMMON_DTYPES):
        calls += sample_calls(3, width, dtype).items()
        # With one row, a scale for each row is one scale for the tensor, and that is another kernel.
        calls += [(label, call) for label, call in sample_calls(1, width, dtype).items() if "linear int8" in label]
    return calls


def prove(engine: Engine, widths: tuple[int, ...]) -> None:
    """Compiles each op's example, its main forms at these widths and the pipelines, and compares them."""
    calls, reference = warm_calls(widths), Engine(reference_backend(engine.backend.device))
    with ThreadPoolExecutor(min(container.cores(), _COMPILING_THREADS)) as pool:
        list(pool.map(finish, [engine.plan(call).compile() for _, call in calls]))
    for label, call in calls:
        compare(engine, reference, label, call)
    prove_pipelines(engine)


def prove_pipelines(engine: Engine) -> None:
    reference = Engine(reference_backend(engine.backend.device), engine.pipelines)
    for name, pipeline in engine.pipelines.items():
        try:
            compare(engine, reference, name, make_call(name, x=random_array(*pipeline.example(3))))
        except QuantwireError as error:
            raise StartError(f"pipeline {show(name)}: {error}") from None


class Started(NamedTuple):
    engine: Engine
    fallback: str | None
    """Why it runs on the reference, if it does."""


def _start(device: str, pipelines: dict[str, Pipeline], test: Callable[[Engine], None]) -> Started:
    try:
        engine, fallback = Engine(tuned_backend(device), pipelines), None
        test(engine)
    except StartError:
        raise
    except Exception as error:
        log.exception("the tuned kernels cannot serve; serving from the torch reference on %s", device)
        engine, fallback = Engine(reference_backend(device), pipelines), f"{type(error).__name__}: {str(error)[:200]}"
        test(engine)
    return Started(engine, fallback)


def start_for_serving(device: str, pipelines: dict[str, Pipeline]) -> Started:
    began = time.monotonic()
    started = _start(device, pipelines, lambda engine: prove(engine, (300,) if device == "cpu" else COMMON_WIDTHS))
    backend = started.engine.backend
    backend.keeps_every_kernel = False  # From here on, strangers choose what is compiled.
    log.info("warm after %.1f s: back end %s on %s", time.monotonic() - began, backend.name, device)
    return started


def start_in_process(device: str, pipelines: dict[str, Pipeline]) -> Engine:
    """Nothing is warmed ahead. The CPU's kernels are not compared either, which would mean importing torch."""
    return _start(device, pipelines, lambda engine: None if device == "cpu" else prove(engine, ())).engine
