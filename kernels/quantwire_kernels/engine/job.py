"""A call that has been planned: what it will cost, and the stages that are left."""

from collections.abc import Callable, Sequence
from math import prod

from quantwire_kernels.backends.base import Backend, Program, Routine, Task
from quantwire_kernels.binding import Binding, spec_at
from quantwire_kernels.plan import Given, ValueRule
from quantwire_protocol.call import Call
from quantwire_protocol.errors import QuantwireError
from quantwire_protocol.tensor import MAIN_OUTPUT, Bytes, Spec, Tensor, Tensors

_BYTES_PER_VERIFIED_VALUE = 32


class Prepared:
    """What calls with the same arguments, dtypes and shapes share: a program, its binding and its costs."""

    __slots__ = ("binding", "nanoseconds", "output_bytes", "passing_bytes", "program", "resident", "verifying_bytes")

    def __init__(self, program: Program, binding: Binding, resident: list[Bytes]) -> None:
        self.program, self.binding, self.resident = program, binding, resident
        self.output_bytes = binding.main_bytes + binding.further_bytes
        self.nanoseconds = self.verifying_bytes = working_bytes = 0
        for kernel, grid in zip(program.kernels, binding.grids, strict=False):
            self.nanoseconds += kernel.nanoseconds(grid)
            working_bytes = max(working_bytes, kernel.working_bytes(grid))
        for rule in program.plan.rules:
            specs = [spec_at(each.spec, binding.rows) for each in rule.given if not isinstance(each, int)]
            self.verifying_bytes += _BYTES_PER_VERIFIED_VALUE * (sum(prod(spec.shape) for spec in specs) + 1)
        self.passing_bytes = max(binding.scratch_bytes + working_bytes, self.verifying_bytes)


def _value(given: Given | int, binding: Binding, inputs: Sequence[Bytes]) -> object:
    if isinstance(given, int):
        return binding.numbers[given]
    return Tensor(*spec_at(given.spec, binding.rows), inputs[given.position]).on_host().to_numpy()


def enforce(rule: ValueRule, binding: Binding, inputs: Sequence[Bytes]) -> None:
    rule.require(*[_value(each, binding, inputs) for each in rule.given])


class Job:
    def __init__(self, call: Call, backend: Backend) -> None:
        self._call, self._backend = call, backend
        self.tasks: list[Task] = []
        """One for each item."""
        self.nanoseconds = self.verifying_bytes = self._output_bytes = self._passing_bytes = 0
        self.must_compile = False

    def add(self, prepared: Prepared, inputs: list[Bytes]) -> None:
        self.tasks.append(Task(prepared.program, prepared.binding, inputs))
        self.nanoseconds += prepared.nanoseconds
        self.verifying_bytes += prepared.verifying_bytes
        self._output_bytes += prepared.output_bytes
        if prepared.passing_bytes > self._passing_bytes:
            self._passing_bytes = prepared.passing_bytes
        self.must_compile |= not prepared.program.is_ready

    def memory_bytes(self) -> int:
        """Beyond the call's own tensors. Items take turns with what they need only while they run."""
        size = self._output_bytes + self._passing_bytes
        if self._backend.copies_inputs:
            size += sum({id(data): len(data) for task in self.tasks for data in task.inputs}.values())
        return size

    def over_outputs(self, measure: Callable[[Spec], int]) -> int:
        return sum([measure(spec) for task in self.tasks for spec in task.binding.outputs.values()])

    def verify(self) -> Routine[None]:
        """Refuses values that the op cannot work with."""
        for index, task in enumerate(self.tasks):
            for rule in task.program.plan.rules:
                try:
                    enforce(rule, task.binding, task.inputs)
                except QuantwireError as error:
                    raise self._call.blame(error, index) from None
                yield None

    def compile(self) -> Routine[None]:
        for task in self.tasks:
            if not task.program.is_ready:
                task.program.compile()
                yield None

    def execute(self, into: Tensor | None = None) -> Routine[list[Tensors]]:
        """`into` may receive a lone item's `y`, if it has that dtype and shape and the call cannot be refused now."""
        tasks = self.tasks
        if into is not None:
            binding = tasks[0].binding
            if not binding.plan.status and binding.outputs.get(MAIN_OUTPUT) == into.spec:
                tasks[0].main = into.data
        yield from self._backend.execute(tasks)
        results: list[Tensors] = []
        try:
            for task in tasks:
                results.append(task.results())
        except QuantwireError as error:
            raise self._call.blame(error, len(results)) from None
        return results
