"""A plan under construction: its buffers, its outputs and its passes so far."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from quantwire_kernels.plan import (
    FIRST_INPUT,
    FURTHER,
    MAIN,
    SCRATCH,
    Buffer,
    Instruction,
    Output,
    Pass,
    Plan,
    Primitive,
    ValueRule,
    padded,
)
from quantwire_protocol.tensor import MAIN_OUTPUT, Shape, Spec


class Input(NamedTuple):
    """Stands for a tensor argument while a call is planned."""

    path: str
    position: int
    dtype: str
    shape: Shape
    is_column: bool

    @property
    def spec(self) -> Spec:
        return Spec(self.dtype, self.shape)

    @property
    def buffer(self) -> Buffer:
        return Buffer(FIRST_INPUT + self.position, 0, self.dtype, prod(self.shape))

    def __repr__(self) -> str:
        return "a tensor"


class PlanBuilder:
    def __init__(self, operand_dtypes: frozenset[str]) -> None:
        self.operand_dtypes = operand_dtypes
        self.outputs: list[Output] = []
        self.passes: list[Pass] = []
        self.status: Buffer | None = None
        self.place = ""
        """What starts a message about the step that is being lowered."""
        self._last_conversions: list[tuple[Buffer, Buffer]] = []
        self._rules: list[ValueRule] = []
        self._zeroed: list[Buffer] = []
        self._sizes = {MAIN: 0, FURTHER: 0, SCRATCH: 0}
        self._spare: list[Buffer] = []

    def allocate(self, dtype: str, length: int, space: int = SCRATCH, *, zeroed: bool = False) -> Buffer:
        buffer = Buffer(space, padded(self._sizes[space]), dtype, length)
        self._sizes[space] = buffer.stop
        if zeroed:
            self._zeroed.append(buffer)
        return buffer

    def borrow(self, dtype: str, length: int) -> Buffer:
        """Scratch for x between two passes; however long a chain is, it takes turns with a few buffers."""
        for spare in self._spare:
            if (buffer := Buffer(SCRATCH, spare.offset, dtype, length)).stop <= spare.stop:
                self._spare.remove(spare)
                return buffer
        return self.allocate(dtype, length)

    def give_back(self, buffer: Buffer) -> None:
        if buffer.space == SCRATCH:
            self._spare.append(buffer)

    def output(self, name: str, dtype: str, shape: Shape) -> Buffer:
        buffer = self.allocate(dtype, prod(shape), MAIN if name == MAIN_OUTPUT else FURTHER)
        self.outputs.append(Output(name, Spec(dtype, shape), buffer.space, slice(buffer.offset, buffer.stop)))
        return buffer

    def require(self, tensor: Input, rule: Callable[[str, Any, str], object], dtype: str) -> None:
        name = self.place + tensor.path.rpartition(".")[2]
        self._rules.append(ValueRule(tensor.position, tensor.spec, rule, dtype, name))

    def convert(self, source: Buffer, sink: Buffer, code: tuple[Instruction, ...] = ()) -> Buffer:
        if sink.length:
            self.passes.append(Pass(source, code, sink, "float32", 1, sink.length, sink.length, flat=True))
        return sink

    def convert_last(self, source: Buffer, sink: Buffer) -> None:
        """For a source that a pass yet to come will fill."""
        self._last_conversions.append((source, sink))

    def fill(self, buffer: Buffer, value: float) -> None:
        zeros = self.allocate("int8", buffer.length, zeroed=True)
        self.convert(zeros, buffer, (Instruction(Primitive.ADD, number=value),))

    def finish(self) -> Plan:
        for source, sink in self._last_conversions:
            self.convert(source, sink)
        return Plan(
            outputs=tuple(sorted(self.outputs, key=lambda output: output.space)),
            main_bytes=self._sizes[MAIN],
            further_bytes=padded(self._sizes[FURTHER]),
            scratch_bytes=padded(self._sizes[SCRATCH]),
            zeroed=tuple(self._zeroed),
            passes=tuple(self.passes),
            rules=tuple(self._rules),
            status=self.status,
        )
