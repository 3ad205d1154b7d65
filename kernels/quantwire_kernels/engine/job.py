"""A call that has been planned: what it will cost, and the stages that are left."""

from collections.abc import Callable
from math import prod

from quantwire_kernels.backends.base import Backend, Program, Routine, Task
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
        working_bytes = plan.scratch_bytes + max(map(backend.working_bytes, plan.passes), default=0)
        self.verifying_bytes = sum(_BYTES_PER_VERIFIED_VALUE * (prod(rule.spec.shape) + 1) for rule in plan.rules)
        self.passing_bytes = max(working_bytes, self.verifying_bytes)
        self.nanoseconds = sum(map(backend.nanoseconds, plan.passes))
        self.program: Program | None = None if backend.must_compile(plan) else backend.load(plan)


class Job:
    def __init__(self, call: Call, backend: Backend) -> None:
        self._call, self._backend = call, backend
        self.prepared: list[Prepared] = []
        """For each item, as are its inputs."""
        self._inputs: list[list[Bytes]] = []
        self.nanoseconds = self.verifying_bytes = self._output_bytes = self._passing_bytes = 0
        self.must_compile = False

    def add(self, prepared: Prepared, inputs: list[Bytes]) -> None:
        self.prepared.append(prepared)
        self._inputs.append(inputs)
        self.nanoseconds += prepared.nanoseconds
        self.verifying_bytes += prepared.verifying_bytes
        self._output_bytes += prepared.output_bytes
        if prepared.passing_bytes > self._passing_bytes:
            self._passing_bytes = prepared.passing_bytes
        self.must_compile |= prepared.program is None

    def memory_bytes(self) -> int:
        """Beyond the call's own tensors. Items take turns with what they need only while they run."""
        size = self._output_bytes + self._passing_bytes
        if self._backend.copies_inputs:
            size += sum({id(data): len(data) for inputs in self._inputs for data in inputs}.values())
        return size

    def over_outputs(self, measure: Callable[[Spec], int]) -> int:
        return sum([measure(output.spec) for prepared in self.prepared for output in prepared.plan.outputs])

    def verify(self) -> Routine[None]:
        """Refuses values that the op cannot work with."""
        for index, (prepared, inputs) in enumerate(zip(self.prepared, self._inputs, strict=True)):
            for rule in prepared.plan.rules:
                try:
                    rule.verify(inputs[rule.position])
                except QuantwireError as error:
                    raise self._call.blame(error, index) from None
                yield None

    def compile(self) -> Routine[None]:
        for prepared in self.prepared:
            if prepared.program is None:
                prepared.program = self._backend.load(prepared.plan)
                yield None

    def execute(self, into: Tensor | None = None) -> Routine[list[Tensors]]:
        """`into` may receive a lone item's `y`, if it has that dtype and shape and the call cannot be refused now."""
        tasks = list(map(Task, [prepared.program for prepared in self.prepared], self._inputs))  # type: ignore[arg-type]
        if into is not None:
            plan = tasks[0].program.plan
            if not plan.status and plan.outputs[0].name == MAIN_OUTPUT and plan.outputs[0].spec == into.spec:
                tasks[0].main = into.data
        yield from self._backend.execute(tasks)
        results: list[Tensors] = []
        try:
            for task in tasks:
                results.append(task.results())
        except QuantwireError as error:
            raise self._call.blame(error, len(results)) from None
        return results
