"""From a call to work that is ready to start. A kind of call is planned once and then looked up."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from quantwire_kernels.backends.base import Backend, Program
from quantwire_kernels.engine.pipelines import Pipeline
from quantwire_kernels.plan import Check, Pass, Plan
from quantwire_kernels.planning.planner import make_plan
from quantwire_protocol.call import Call
from quantwire_protocol.tensor import Bytes, Shape, Spec, Tensor, Tensors

MAX_PLANS = 1024
_NO_DATA = np.empty(0, np.uint8)

Signature = tuple[tuple[str, str, Shape], ...]


def _effort(step: Pass) -> int:
    """Roughly, in tenths of a nanosecond on one core."""
    return step.rows * (step.width + 64) * (1 + len(step.code) // 2) * (1 if step.work == "float32" else 30)


class Prepared:
    """A plan, what it costs, and once it is loaded, its program."""

    def __init__(self, plan: Plan, backend: Backend, resident: list[Bytes]) -> None:
        self.plan = plan
        self.resident = resident
        self.footprint = backend.footprint(plan)
        self.effort = sum(map(_effort, plan.passes))
        self.program: Program | None = None if backend.must_compile(plan) else backend.load(plan)
        self.checks: list[tuple[int, Check]] = [(plan.inputs.index(check.path), check) for check in plan.checks]
        self.checked_bytes = sum(32 * (prod(check.spec.shape) + 1) for check in plan.checks)


class Job(NamedTuple):
    prepared: Prepared
    inputs: list[Bytes]

    def verify(self) -> None:
        for position, check in self.prepared.checks:
            check.verify(self.inputs[position])

    def start(self) -> Bytes:
        program = self.prepared.program
        assert program is not None
        return program(self.inputs)


class Engine:
    def __init__(self, backend: Backend, pipelines: dict[str, Pipeline] | None = None) -> None:
        self.backend = backend
        self.pipelines = pipelines or {}
        self._prepare = lru_cache(MAX_PLANS)(self._plan)
        for pipeline in self.pipelines.values():
            for tensor in pipeline.tensors.values():
                backend.keep(tensor.data)

    def job(self, call: Call) -> Job:
        tensors = call.tensors
        signature = tuple([(path, tensor[0], tensor[1]) for path, tensor in tensors.items()])
        prepared = self._prepare(call.op, call.arguments, signature, call.columns)
        return Job(prepared, [tensor[2] for tensor in tensors.values()] + prepared.resident)

    def compile(self, jobs: list[Job]) -> None:
        for prepared, _ in jobs:
            if prepared.program is None:
                prepared.program = self.backend.load(prepared.plan)

    def run(self, call: Call) -> Tensors:
        """Does a call on this thread. It is for warm-up and tools: a served call goes through admission."""
        job = self.job(call)
        job.verify()
        self.compile([job])
        block = job.start()
        self.backend.synchronize()
        return job.prepared.plan.results(block)

    def _plan(self, op: str, arguments: str, signature: Signature, columns: frozenset[str] | None) -> Prepared:
        call = Call(op, arguments, {path: Tensor(dtype, shape, _NO_DATA) for path, dtype, shape in signature}, columns)
        if op in self.pipelines:
            call = self.pipelines[op].expand(call)
        specs = {path: Spec(tensor.dtype, tensor.shape) for path, tensor in call.tensors.items()}
        plan = make_plan(call.op, call.arguments, specs, self.backend.operand_dtypes, columns)
        return Prepared(plan, self.backend, [tensor.data for tensor in call.tensors.values()][len(signature) :])
