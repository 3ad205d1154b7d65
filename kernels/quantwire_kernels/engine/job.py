"""A call that has been planned: what it will cost, and the stages that are left."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from quantwire_kernels.backends.base import Backend, Program, Task, Work
from quantwire_kernels.plan import Plan
from quantwire_protocol.call import Call
from quantwire_protocol.errors import QuantwireError
from quantwire_protocol.tensor import MAIN_OUTPUT, Bytes, Spec, Tensor, Tensors

_BYTES_PER_VERIFIED_VALUE = 32


class Prepared:
    """What calls of one kind share: a plan, its costs and, once it is loaded, its program."""

    def __init__(self, plan: Plan, backend: Backend, resident: list[Bytes]) -> None:
        self.plan = plan
        self.resident = resident
        self.output_bytes = plan.main_bytes + plan.further_bytes
        self.working_bytes = plan.scratch_bytes + max(map(backend.working_bytes, plan.passes), default=0)
        self.verifying_bytes = sum(_BYTES_PER_VERIFIED_VALUE * (prod(rule.spec.shape) + 1) for rule in plan.rules)
        self.nanoseconds = sum(map(backend.nanoseconds, plan.passes))
        self.program: Program | None = None if backend.must_compile(plan) else backend.load(plan)


class _Item(NamedTuple):
    prepared: Prepared
    inputs: list[Bytes]


class Job:
    __slots__ = ("_backend", "_call", "items", "must_compile", "nanoseconds", "verifying_bytes")

    def __init__(self, call: Call, backend: Backend) -> None:
        self._call, self._backend = call, backend
        self.items: list[_Item] = []
        self.nanoseconds = self.verifying_bytes = 0
        self.must_compile = False

    def add(self, prepared: Prepared, inputs: list[Bytes]) -> None:
        self.items.append(_Item(prepared, inputs))
        self.nanoseconds += prepared.nanoseconds
        self.verifying_bytes += prepared.verifying_bytes
        self.must_compile |= prepared.program is None

    def memory_bytes(self) -> int:
        """Beyond the call's own tensors. Items take turns with what they need only while they run."""
        lasting = passing = 0
        for prepared, _ in self.items:
            lasting += prepared.output_bytes
            passing = max(passing, prepared.working_bytes, prepared.verifying_bytes)
        if self._backend.copies_inputs:
            lasting += sum({id(data): len(data) for item in self.items for data in item.inputs}.values())
        return lasting + passing

    def over_outputs(self, measure: Callable[[Spec], int]) -> int:
        return sum([measure(output.spec) for item in self.items for output in item.prepared.plan.outputs])

    def verify(self) -> Work[None]:
        """Refuses values that the op cannot work with."""
        for index, (prepared, inputs) in enumerate(self.items):
            for rule in prepared.plan.rules:
                try:
                    rule.verify(inputs[rule.position])
                except QuantwireError as error:
                    raise self._call.blame(error, index) from None
                yield None

    def compile(self) -> Work[None]:
        for prepared, _ in self.items:
            if prepared.program is None:
                prepared.program = self._backend.load(prepared.plan)
                yield None

    def execute(self, into: Tensor | None = None) -> Work[list[Tensors]]:
        """`into` may receive a lone item's `y`, if it has that dtype and shape and the call cannot be refused now."""
        tasks = [Task(prepared.program, inputs) for prepared, inputs in self.items]  # type: ignore[arg-type]
        if into is not None:
            plan = tasks[0].program.plan
            if not plan.status and plan.outputs[0][:2] == (MAIN_OUTPUT, into.spec):
                tasks = [Task(tasks[0].program, tasks[0].inputs, into.data)]
        results: list[Tensors] = []
        filled = yield from self._backend.execute(tasks)
        try:
            for task, (main, further) in zip(tasks, filled, strict=True):
                results.append(task.program.plan.results(main, further))
        except QuantwireError as error:
            raise self._call.blame(error, len(results)) from None
        return results
